"""Tuning a workload: the costliest problems first, less those that the store holds, on one GPU or a fleet."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from optuna.storages import BaseStorage

from tilewright.kernels.errors import SetupError
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.runtime import driver
from tilewright.operators import dispatch, settings
from tilewright.results.home import SHIPPED
from tilewright.results.record import Key, Record
from tilewright.tuner.fleet import Fleet, open_storage
from tilewright.tuner.measure.errors import MeasurementError
from tilewright.tuner.measure.methods import rough_us
from tilewright.tuner.measure.replay import Replay
from tilewright.tuner.measure.timer import Timer
from tilewright.tuner.measure.worker import Worker
from tilewright.tuner.progress import Progress
from tilewright.tuner.tuning.effort import USUAL_EFFORT, Effort
from tilewright.tuner.tuning.problems import Task, Tuned, save_record, tune_each
from tilewright.tuner.tuning.summary import Result, Status
from tilewright.tuner.workloads import Workload

Outcomes = Generator[Tuned, None, None]


@dataclass(frozen=True)
class Campaign:
    effort: Effort = USUAL_EFFORT
    budget_s: float | None = None  # once it is spent, only the problems in hand are finished
    retune: bool = False
    replay: bool = False
    gpus: Sequence[int] | None = None  # these, or a storage, make it a fleet
    storage: str | None = field(default=None, repr=False)

    def run(self, workload: Workload, show_progress: bool = True) -> list[Result]:
        """One result a problem, the costliest first."""
        dispatch.home().store.check_writable()
        if self.gpus is None and self.storage is None:
            with open_timer(0, self.replay) as timer:
                return self._run(workload, timer.gpu, partial(self._here, timer), show_progress)
        gpus = [0] if self.gpus is None else self.gpus
        gpu = recorded_sweeps().gpu if self.replay else driver.describe(gpus[0])
        return self._run(workload, gpu, partial(self._on_fleet, gpus, gpu), show_progress)

    def _run(
        self, workload: Workload, gpu: Gpu, tune: Callable[[list[Key]], Outcomes], show_progress: bool
    ) -> list[Result]:
        entries = {dispatch.key_of(entry.problem, gpu): entry for entry in workload.by_cost(rough_us)}
        results = {}
        for key, entry in entries.items():
            record = self._stored(key, gpu)
            results[key] = Result(entry, Status.KEPT if record else Status.NOT_REACHED, record)
        keys = [key for key, result in results.items() if not result.record]
        progress = Progress(len(keys), show_progress)
        if kept := len(results) - len(keys):
            progress.remark(
                f"The store already holds {kept} of the {len(results)} problems; retune searches them again."
            )
        if keys:
            with closing(tune(keys)) as outcomes:
                for tuned in outcomes:
                    status = Status.TUNED if tuned.record else Status.FAILED
                    results[tuned.key] = Result(entries[tuned.key], status, tuned.record, tuned.reason)
                    progress.advance(str(results[tuned.key]))
        return list(results.values())

    def _stored(self, key: Key, gpu: Gpu) -> Record | None:
        record = None if self.retune else dispatch.home().store.find(key, gpu, replayed=self.replay)
        return record if record and not record.stale and self.effort.family in (None, record.config.family) else None

    def _here(self, timer: Timer, keys: list[Key]) -> Outcomes:
        deadline = time.monotonic() + (self.budget_s or float("inf"))
        for tuned in tune_each(timer, (Task(key, self.effort) for key in keys), open_storage(_new_journal())):
            yield tuned
            if time.monotonic() > deadline:
                return

    def _on_fleet(self, gpus: Sequence[int], gpu: Gpu, keys: list[Key]) -> Outcomes:
        start = partial(_fleet_worker, asdict(settings.current()), self.effort, self.replay)
        fleet = Fleet(_new_journal() if self.storage is None else self.storage, gpus, start, self.replay)
        for outcome in fleet.tune(keys, self.budget_s, self.retune):
            if outcome.record:
                save_record(outcome.record, gpu)  # it may come from another host
            yield Tuned(outcome.key, outcome.record, reason=outcome.reason)


def open_timer(index: int, replay: bool) -> AbstractContextManager[Timer]:
    return nullcontext(recorded_sweeps()) if replay else Worker(index)


def recorded_sweeps() -> Replay:
    return Replay(dispatch.home().sweeps, SHIPPED.sweeps)


def _new_journal() -> Path:
    """One for each run, since opening a journal reads all of it."""
    return dispatch.home().studies / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}.log"


@contextmanager
def _fleet_worker(
    options: dict[str, Any], effort: Effort, replay: bool, index: int, studies: BaseStorage
) -> Iterator[Callable[[Key], Record]]:
    settings.GlobalOptions().restore(options)

    def tune_one(key: Key) -> Record:
        if key.gpu != timer.gpu.name:
            raise SetupError(f"Expected every GPU to be a {key.gpu}, but GPU {index} is a {timer.gpu.name}.")
        (tuned,) = tune_each(timer, [Task(key, effort)], studies)
        if not tuned.record:
            raise MeasurementError(tuned.reason)
        return tuned.record

    with open_timer(index, replay) as timer:
        yield tune_one
