"""Compiles that run ahead of the measurements that need them."""

from concurrent.futures import Future

from tilewright.kernels.config import Config
from tilewright.kernels.errors import CompileError
from tilewright.kernels.family import family, why_illegal
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.plan import Kernel
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.tuner.measure.errors import one_line

Build = Future[str | None]  # why the kernel cannot be used, if it cannot


class Compiler:
    """Starts each kernel once, however many configs and problems share it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._builds: dict[tuple[Kernel, CubinCache], Build] = {}

    def start(self, config: Config, problem: Problem, cubins: CubinCache) -> list[Build]:
        if reason := why_illegal(config, problem, self._gpu):
            refusal: Build = Future()
            refusal.set_result(f"It cannot run this problem: {reason}.")
            return [refusal]
        return [self._build(kernel, cubins) for kernel in family(config.family).kernels(config, problem, self._gpu)]

    def _build(self, kernel: Kernel, cubins: CubinCache) -> Build:
        if (kernel, cubins) not in self._builds:
            job = cubins.start(kernel)
            build = self._builds[kernel, cubins] = Future()  # the job itself would keep its cubin in memory
            job.add_done_callback(lambda job: _finish(build, job.exception()))
        return self._builds[kernel, cubins]


def _finish(build: Build, error: BaseException | None) -> None:
    if error is None or isinstance(error, CompileError):
        build.set_result(one_line(error) if error else None)
    else:
        build.set_exception(error)


def first_flaw(builds: list[Build]) -> str | None:
    """Waits for the builds."""
    return next(filter(None, (build.result() for build in builds)), None)
