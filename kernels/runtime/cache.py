"""Cubins on disk, keyed by source, flags and compiler. A damaged file is a miss."""

import os
import zlib
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from threading import Lock

from tilewright.kernels.atomic_write import publish
from tilewright.kernels.errors import CompileError, NotCompiledError, RejectedError
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime import nvrtc
from tilewright.kernels.runtime.nvrtc import Cubin
from tilewright.kernels.runtime.pool import Compile, Pool, Priority, WorkerLostError

compiled: set[Path] = set()  # the kernels whose compile a call has waited for


@dataclass(slots=True)
class _Process:
    """What a forked child must not inherit."""

    pool: Pool = field(default_factory=Pool)
    lock: Lock = field(default_factory=Lock)
    # Compiles under way, and those whose outcome is not on disk: failures, and cubins of a read-only home.
    compiles: dict[Path, "Future[Cubin]"] = field(default_factory=dict)


_process = _Process()


def _after_fork() -> None:
    global _process
    _process.pool.abandon()
    _process = _Process()


os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True, slots=True)
class CubinCache:
    folder: Path
    frozen: bool = False  # never compile
    lenient: bool = False  # give out flawed cubins too, which are right but slow

    def get(self, kernel: Kernel) -> Cubin:
        """The kernel's cubin, compiled here unless that is under way. One that spills or was serialised raises."""
        if not (cubin := self._read(kernel)):
            try:
                cubin = self._compile(kernel, nvrtc.compile_kernel)
            except WorkerLostError:
                cubin = self._compile(kernel, nvrtc.compile_kernel)
            compiled.add(self.path(kernel))
        return self._accepted(kernel, cubin)

    def __contains__(self, kernel: Kernel) -> bool:
        return self._read(kernel) is not None

    def start(self, kernel: Kernel, priority: Priority = Priority.NOW) -> "Future[Cubin]":
        """`get`, with any compile in another process."""
        result: Future[Cubin] = Future()

        def job(compile_kernel: Compile) -> None:
            try:
                result.set_result(self._accepted(kernel, self._read(kernel) or self._compile(kernel, compile_kernel)))
            except Exception as error:
                result.set_exception(error)

        if self.path(kernel).exists():
            job(nvrtc.compile_kernel)
        else:
            _process.pool.submit(job, priority)
        return result

    def prefetch(self, kernel: Kernel, priority: Priority) -> None:
        """`start`, for a kernel that nobody has asked for yet."""
        if not self.path(kernel).exists():
            self.start(kernel, priority)

    def build(self, kernels: Iterable[Kernel]) -> dict[Kernel, str]:
        """Compiles in parallel, and returns the reason for each kernel that failed."""
        jobs = {kernel: self.start(kernel) for kernel in dict.fromkeys(kernels)}
        failures = {}
        for kernel, job in jobs.items():
            try:
                job.result()
            except CompileError as error:
                failures[kernel] = str(error)
        return failures

    def path(self, kernel: Kernel) -> Path:
        key = "\0".join([str(nvrtc.version()), *nvrtc.flags(kernel), kernel.source])
        return self.folder / f"{sha256(key.encode()).hexdigest()[:32]}.cubin.z"

    def _accepted(self, kernel: Kernel, cubin: Cubin) -> Cubin:
        if cubin.flaw and not self.lenient:
            raise RejectedError(f"{kernel.name} was rejected because {cubin.flaw}.")
        return cubin

    def _read(self, kernel: Kernel) -> Cubin | None:
        try:
            report, _, image = zlib.decompress(self.path(kernel).read_bytes()).partition(b"\0")
        except (OSError, zlib.error):  # zlib's checksum finds a cut or altered file
            return None
        return Cubin(image, report.decode())

    def _compile(self, kernel: Kernel, compile_kernel: Compile) -> Cubin:
        if self.frozen:
            raise NotCompiledError(f"{kernel.name} is not in {self.folder}, and the option `frozen` forbids compiling.")
        path, process, own = self.path(kernel), _process, Future[Cubin]()
        with process.lock:
            outcome = process.compiles.setdefault(path, own)
        if outcome is own:
            try:
                cubin = self._read(kernel) or compile_kernel(kernel)
                with suppress(OSError):  # a read-only home costs the next process a compile, nothing more
                    publish(path, zlib.compress(cubin.report.encode() + b"\0" + cubin.image))
                    del process.compiles[path]
                own.set_result(cubin)
            except BaseException as error:
                if type(error) is CompileError:  # a new error each time, since a traceback would keep its tensors alive
                    own.set_exception(CompileError(str(error)))
                else:
                    process.compiles.pop(path, None)
                    own.set_exception(WorkerLostError(f"The compile of {kernel.name} was cut short: {error!r}."))
                raise
        if failure := outcome.exception():
            raise type(failure)(str(failure))
        return outcome.result()
