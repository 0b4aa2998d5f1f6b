"""Measuring in another process, so that a trap or a hang costs one trial. This one never touches CUDA."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import cached_property
from typing import Any, Self

from loky import cpu_count

from tilewright.kernels.config import Config
from tilewright.kernels.errors import SetupError
from tilewright.kernels.gpu import Gpu
from tilewright.results.record import Key
from tilewright.results.searches import Trial
from tilewright.tuner.measure.compiling import Build, Compiler, first_flaw
from tilewright.tuner.measure.errors import CrashError, MeasurementError
from tilewright.tuner.measure.job import Job
from tilewright.tuner.measure.methods import RACE, SCREEN, Elsewhere, Entrant, Method, Peer, Standings
from tilewright.tuner.measure.process import Opener, Process
from tilewright.tuner.measure.timer import IN_FLIGHT, Chore

SETUP_PATIENCE_S = 300.0  # for importing torch from a slow disk, or cuBLAS's first call
_SLOWEST = 1000  # a trial that takes this many of torch's calls, on top of `hang_s`, is as good as hung


class Worker:
    """A `Timer` on a GPU. It serves any number of problems, each under the options in force when it is loaded.

    Starting a process takes seconds, so `spares` of them can stand by. A problem's screening ends at `most_crashes`.
    """

    replayed = False

    def __init__(
        self,
        index: int = 0,
        *,
        hang_s: float = 3.0,
        spares: int = 0,
        most_crashes: int = 8,
        opener: Opener | None = None,
    ) -> None:
        self._index, self._opener, self._hang_s, self._most_crashes = index, opener, hang_s, most_crashes
        self._processes = deque(Process(index, opener) for _ in range(1 + spares))  # the first is at work
        self._patience_s: float | None = None  # for one trial; None until the process holds the problem
        self._crashes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()
        self._patience_s = None

    @property
    def gpu(self) -> Gpu:
        return self._facts[0]

    @property
    def versions(self) -> dict[str, str]:
        return self._facts[1]

    def known_configs(self, key: Key) -> None:
        return None

    def expect(self, key: Key, configs: Iterable[Config]) -> None:
        cubins = Job.of(key).cubins
        for config in configs:
            self._compiler.start(config, key.problem, cubins)

    def load(self, key: Key) -> None:
        _ = self._facts  # a missing driver is no fault of the problem's
        self._job, self._crashes, self._patience_s = Job.of(key), 0, None
        self._ready()

    def screen(self, configs: Iterable[Config]) -> Generator[Trial, None, None]:
        upcoming, cores = iter(configs), cpu_count()
        unsent: dict[Config, list[Build]] = {}
        sent: deque[Config] = deque()
        try:
            while self._crashes < self._most_crashes:
                has_room = len(sent) < IN_FLIGHT
                built = next((config for config in unsent if all(build.done() for build in unsent[config])), None)
                if has_room and built:
                    if flaw := first_flaw(unsent.pop(built)):
                        yield Trial(built, failure=flaw)
                    else:
                        self._ready().send("screen", built)
                        sent.append(built)
                elif has_room and len(unsent) < cores and (config := next(upcoming, None)):
                    unsent[config] = self._compiler.start(config, self._job.problem, self._job.cubins)
                elif sent:
                    trial = self._next_trial(sent.popleft())
                    while sent and self._patience_s is None:  # those behind a crash never ran
                        unsent[sent.popleft()] = []
                    yield trial
                elif unsent:
                    pending = [build for builds in unsent.values() for build in builds if not build.done()]
                    wait(pending, timeout=0.1, return_when=FIRST_COMPLETED)
                else:
                    return
        finally:
            if sent:  # an answer left in the pipe would be taken for the next question's
                self.close()

    def race(self, entrants: Sequence[Entrant], method: Method = RACE, meanwhile: Chore | None = None) -> Standings:
        """After a crash, each entrant runs alone, and those that survive race again."""
        try:
            return self._race(entrants, method, meanwhile)
        except CrashError as error:
            failures = {entrants[0]: str(error)} if len(entrants) == 1 else self._crashers(entrants)
        survivors = [entrant for entrant in entrants if entrant not in failures]
        standings = self._race(survivors, method) if survivors else Standings({}, {})
        return Standings(standings.timings, standings.failures | failures)

    def _crashers(self, entrants: Sequence[Entrant]) -> dict[Entrant, str]:
        return {one: why for entrant in entrants for one, why in self.race([entrant], SCREEN).failures.items()}

    def _race(self, entrants: Sequence[Entrant], method: Method, meanwhile: Chore | None = None) -> Standings:
        wait([build for entrant in entrants for build in self._builds(entrant)])  # or a compile could pass for a hang
        self._ready().send("race", entrants, method)
        assert self._patience_s
        turns_s = 2 * len(entrants) * method.rounds * (method.block_s + (method.rest_s or 0))
        patience_s = 3 * self._patience_s + turns_s + SETUP_PATIENCE_S * (Peer.COMPILED in entrants)
        try:
            if meanwhile:
                meanwhile()
        except BaseException:
            self.close()  # an answer left in the pipe would be taken for the next question's
            raise
        return self._receive(patience_s)

    def _builds(self, entrant: Entrant) -> list[Build]:
        if isinstance(entrant, Peer):
            return []
        config = entrant if isinstance(entrant, Config) else entrant.config
        problem = entrant.problem if isinstance(entrant, Elsewhere) else self._job.problem
        return self._compiler.start(config, problem, self._job.cubins)

    @cached_property
    def _facts(self) -> tuple[Gpu, dict[str, str]]:
        self._running().send("describe")
        try:
            return self._receive(SETUP_PATIENCE_S)
        except MeasurementError as error:
            raise SetupError(f"The measuring process did not start. {error}") from error

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self.gpu)

    def _running(self) -> Process:
        if not self._processes:
            self._processes.append(Process(self._index, self._opener))
        return self._processes[0]

    def _ready(self) -> Process:
        if self._patience_s is None:
            self._running().send("load", self._job)
            self._patience_s = self._hang_s + _SLOWEST * self._receive(SETUP_PATIENCE_S) / 1e6
        return self._running()

    def _next_trial(self, config: Config) -> Trial:
        assert self._patience_s
        try:
            return Trial(config, time_us=self._receive(self._patience_s))
        except MeasurementError as error:
            return Trial(config, failure=str(error))

    def _receive(self, patience_s: float) -> Any:
        try:
            return self._running().receive(patience_s)
        except CrashError:
            self._processes.popleft().kill()
            while len(self._processes) < 2:  # crashes come in bunches, so from now on a successor stands by
                self._processes.append(Process(self._index, self._opener))
            self._crashes, self._patience_s = self._crashes + 1, None
            raise
        except KeyboardInterrupt:
            self.close()
            raise
