"""Recording sweeps: far more of a problem's configs than a search would time, so that searches can be replayed."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.errors import StoreError, TilewrightError
from tilewright.kernels.family import fingerprint
from tilewright.kernels.gpu import Gpu
from tilewright.results.files import NewerFormatError
from tilewright.results.record import Key
from tilewright.results.searches import Sweep
from tilewright.tuner.measure.ahead import Ahead
from tilewright.tuner.measure.errors import excuse
from tilewright.tuner.measure.methods import RACE, Method, Peer
from tilewright.tuner.measure.timer import Chore, Timer
from tilewright.tuner.search.space import Keep, Space
from tilewright.tuner.search.study import fastest

SAVE_EVERY_S = 10.0


@dataclass(frozen=True, slots=True)
class SweepTask:
    key: Key
    group: str = ""
    best: int = 800  # by the cost model
    at_random: int = 400  # from the rest
    leaders: int = 20  # raced again, with torch
    race: Method = RACE
    keep: Keep | None = None  # which configs may be tried
    family: FamilyName | None = None

    def candidates(self, gpu: Gpu) -> dict[Config, float]:
        """With their predicted microseconds. They are the same every time, so they can be compiled elsewhere."""
        space = Space.of(self.key, gpu, self.keep, name=self.family)
        rest = np.random.default_rng(0).permutation(np.arange(self.best, len(space)))
        places = [*range(min(self.best, len(space))), *rest[: self.at_random]]
        return {space.configs[place]: float(space.predicted_us[place]) for place in places}


@dataclass(frozen=True, slots=True)
class Swept:
    key: Key
    sweep: Sweep | None = None
    reason: str = ""  # why there is no finished sweep


@dataclass(frozen=True, slots=True)
class _Start:
    sweep: Sweep  # as far as an earlier run got
    untried: dict[Config, float]


def sweep_each(timer: Timer, tasks: Iterable[SweepTask], folder: Path) -> Iterator[Swept]:
    """A sweep in `folder` is resumed, or left as it is if finished, unless the kernels have changed since."""
    upcoming = Ahead((task, _prepare(timer, task, folder)) for task in tasks)
    for task, start in upcoming:
        try:
            if isinstance(start, TilewrightError):
                raise start
            sweep = start.sweep if start.sweep.finished else _record(timer, task, start, folder, upcoming.fetch)
            swept = Swept(task.key, sweep)
        except TilewrightError as error:
            swept = Swept(task.key, reason=excuse(error))
        yield swept


def _prepare(timer: Timer, task: SweepTask, folder: Path) -> _Start | TilewrightError:
    try:
        candidates = task.candidates(timer.gpu)
        kernels = fingerprint(next(iter(candidates)).family)
        sweep = _resumed(Sweep(task.key, timer.gpu, kernels, group=task.group, versions=timer.versions), folder)
        tried = sweep.outcomes()
        untried = {config: us for config, us in candidates.items() if config not in tried and not sweep.finished}
        timer.expect(task.key, untried)
    except TilewrightError as error:
        return error
    return _Start(sweep, untried)


def _resumed(blank: Sweep, folder: Path) -> Sweep:
    try:
        earlier = Sweep.read(folder / blank.file_name)
    except NewerFormatError:
        raise
    except StoreError:  # there is none, or it is damaged
        return blank
    return earlier if earlier.fingerprint == blank.fingerprint else blank


def _record(timer: Timer, task: SweepTask, start: _Start, folder: Path, prepare_next: Chore) -> Sweep:
    trials = list(start.sweep.trials)

    def save() -> float:
        replace(start.sweep, trials=tuple(trials)).save(folder)
        return time.monotonic()

    timer.load(task.key)
    saved_at = time.monotonic()
    try:
        with closing(timer.screen(start.untried)) as screened:
            for trial in screened:
                trials.append(replace(trial, predicted_us=start.untried[trial.config]))
                if time.monotonic() - saved_at > SAVE_EVERY_S:
                    saved_at = save()
        leaders = fastest(trials)[: task.leaders]
        standings = timer.race([*leaders, Peer.TORCH], task.race, lambda: (save(), prepare_next()))
        fastest(standings.trials())  # it raises if none passed
    except BaseException:
        save()
        raise
    sweep = replace(
        start.sweep,
        trials=tuple(trials),
        raced=tuple(standings.trials()),
        torch_us=standings.time_us(Peer.TORCH),
        noise=median(timing.noise for timing in standings.timings.values()),
    )
    sweep.save(folder)
    return sweep
