"""Cases compile side by side, each side in a process with empty caches, and are then timed one at a time."""

import os
import random
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from loky import cpu_count
from loky.backend import get_context

from tilewright.kernels.gpu import Gpu
from tilewright.results.model_runs import SideFigures, StepMeasurement
from tilewright.tuner.bench.models.cases import Case
from tilewright.tuner.bench.models.kernel_names import Kernels, our_share
from tilewright.tuner.bench.models.ways import Setup
from tilewright.tuner.measure.candidates import Timing
from tilewright.tuner.measure.errors import MeasurementError
from tilewright.tuner.measure.methods import FINAL
from tilewright.tuner.measure.subprocess.process import Process, _follow

if TYPE_CHECKING:
    from tilewright.tuner.bench.models.context import StepContext

EAGER_ROUNDS = 25  # the host's time varies more than the card's
MOST_WAITING = 12  # cases. Each process holds about 2 GB of the host's memory, and a context on the card
ANSWER_S = 1800

Opener = Callable[[], "StepContext"]

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore",
    # Each side compiles one kernel at a time, and none that the step does not run.
    **dict.fromkeys(("TORCHINDUCTOR_COMPILE_THREADS", "LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS"), "1"),
    "TILEWRIGHT_PRECOMPILE": "0",
}


def describe_method(setup: Setup) -> str:
    how = "as Python launches it" if setup.is_eager else "in a CUDA graph"
    rest = f"after a rest of {(FINAL.rest_s or 0) * 1000:g} ms and one other step"
    return f"one step {how}, {rest}; the median of {_rounds(setup)} rounds in random order"


def _rounds(setup: Setup) -> int:
    return EAGER_ROUNDS if setup.is_eager else FINAL.rounds


class Race:
    """One case on both sides. After a failure it has no processes, and `failure` says why."""

    def __init__(self, case: Case, setup: Setup, tuned: bool = False, opener: Opener | None = None) -> None:
        self.case, self._tuned, self._opener = case, tuned, opener
        self._setups = setup.baseline, setup
        self.kernels: dict[str, Kernels] = {}  # of each side, after `measure`
        self.failure: str | None = None
        self.card: tuple[Gpu, dict[str, str]] | None = None  # with the versions
        self._sides: dict[Setup, Process] = {}
        self._resources, self._lock, self._is_closed = ExitStack(), threading.Lock(), False

    def prepare(self) -> None:
        """Compiles. Other races may do the same meanwhile."""
        self.failure = None
        try:
            self._start()
            self.card, _ = self._ask_both(self.case, with_setup=True)
            self._compiled = self._ask_both("compile")
        except MeasurementError as error:
            self._fail(error)

    def measure(self) -> StepMeasurement:
        """It needs the card to itself."""
        if self.failure and "out of memory" in self.failure:  # the others may have taken it
            self.prepare()
        names = self.case.model, self.case.step, self.case.group
        if not self.failure:
            try:
                baseline, ours = self._figures()
                # Last, since the profiler may leave a process slower.
                self.kernels = {str(setup): self._ask(setup, "profile") for setup in self._setups}
                return StepMeasurement(*names, baseline, ours, our_share(self.kernels[str(self._setups[1])]))
            except MeasurementError as error:
                self._fail(error)
        return StepMeasurement(*names, failure=self.failure)

    def close(self) -> None:
        """Another thread may be in `prepare`, which then fails."""
        self._is_closed = True
        self._stop()

    def _start(self) -> None:
        with self._lock:
            if self._is_closed:
                raise MeasurementError("It was interrupted.")
            for setup in self._setups:
                folder = Path(self._resources.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
                caches = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", *["TILEWRIGHT_HOME"] * (not self._tuned)]
                environment = _ENVIRONMENT | {name: str(folder / name.lower()) for name in caches}
                self._sides[setup] = process = _SideProcess(environment, self._opener)
                self._resources.callback(process.kill)

    def _stop(self) -> None:
        with self._lock:
            self._resources.close()

    def _fail(self, error: MeasurementError) -> None:
        self.failure = str(error)
        self._stop()
        self._sides = {}

    def _figures(self) -> list[SideFigures]:
        errors = [self._ask(setup, "check") for setup in self._setups]  # in turn, since fp32 takes much memory
        self._ask_both("load")
        order, samples_us = random.Random(0), {setup: list[float]() for setup in self._setups}
        for _ in range(_rounds(self._setups[0])):
            for setup in order.sample(self._setups, len(self._setups)):
                samples_us[setup].append(self._ask(setup, "turn_us"))
        timings = map(Timing.of, samples_us.values())
        return [
            SideFigures(timing.time_us, timing.noise, compile_s, error, extra_bytes)
            for timing, (compile_s, extra_bytes), error in zip(timings, self._compiled, errors, strict=True)
        ]

    def _ask(self, setup: Setup, request: str) -> Any:
        self._sides[setup].send(request)
        return self._answer(setup)

    def _ask_both(self, request: Any, with_setup: bool = False) -> list[Any]:
        for setup, process in self._sides.items():
            process.send(request, *[setup] * with_setup)
        return [self._answer(setup) for setup in self._setups]

    def _answer(self, setup: Setup) -> Any:
        try:
            return self._sides[setup].receive(ANSWER_S)
        except MeasurementError as error:
            raise MeasurementError(f"Under {setup}: {error}") from None


def prepared_races(
    cases: Sequence[Case], setup: Setup, tuned: bool = False, opener: Opener | None = None
) -> Iterator[Race]:
    """In order, each when nothing else is at work on the card. A race is closed when the next is asked for."""
    for start in range(0, len(cases), MOST_WAITING):
        waiting = cases[start : start + MOST_WAITING]
        with ThreadPoolExecutor(max(1, cpu_count() // 2)) as pool, ExitStack() as stack:
            races = [stack.enter_context(closing(Race(it, setup, tuned, opener))) for it in waiting]
            list(pool.map(Race.prepare, reversed(races)))  # training comes last, and takes longest to compile
            for race in races:
                yield race
                race.close()


class _SideProcess(Process):
    def __init__(self, environment: dict[str, str], opener: Opener | None) -> None:
        context = get_context("loky")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, os.getpid(), opener), env=environment)
        self._process.start()
        far_end.close()


def _serve(pipe: Any, parent: int, opener: Opener | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    os.dup2(2, 1)  # some models print, and standard output is for results
    from tilewright.tuner.bench.models.side import serve

    serve(pipe, opener)
