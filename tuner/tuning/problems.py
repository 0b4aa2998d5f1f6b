"""Tuning problems one after another: search, heat, a race with torch, and the record."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from uuid import uuid4

from optuna.storages import BaseStorage

from tilewright.kernels.config import Config
from tilewright.kernels.errors import TilewrightError
from tilewright.kernels.gpu import Gpu
from tilewright.operators import dispatch
from tilewright.results.home import SHIPPED
from tilewright.results.record import Key, Record
from tilewright.results.searches import Trace, Trial
from tilewright.tuner.bench.lineup import TORCH_ALONE, Lineup
from tilewright.tuner.measure.ahead import Ahead
from tilewright.tuner.measure.errors import excuse
from tilewright.tuner.measure.methods import Peer, Standings
from tilewright.tuner.measure.timer import Chore, Timer
from tilewright.tuner.search.space import Keep, Space
from tilewright.tuner.search.study import Search, fastest
from tilewright.tuner.tuning.effort import USUAL_EFFORT, Effort


@dataclass(frozen=True, slots=True)
class Task:
    key: Key
    effort: Effort = USUAL_EFFORT
    lineup: Lineup = TORCH_ALONE  # with more peers, the final race is a benchmark's too
    hints: Sequence[Config] = ()  # tried first, before the stored winners at this and neighbouring M
    keep: Keep | None = None  # which configs may be tried


@dataclass(frozen=True, slots=True)
class Tuned:
    key: Key
    record: Record | None = None
    standings: Standings | None = None  # of the final race
    reason: str = ""  # why there is no record


def tune_each(timer: Timer, tasks: Iterable[Task], studies: BaseStorage | None = None) -> Iterator[Tuned]:
    """Each record is in the store before it is yielded. A task is taken during the previous one's final race."""
    dispatch.home().store.check_writable()
    upcoming = Ahead((task, _prepare(timer, task)) for task in tasks)
    for task, search in upcoming:
        try:
            if isinstance(search, TilewrightError):
                raise search
            tuned = _tune(timer, task, search, studies, upcoming.fetch)
        except TilewrightError as error:
            tuned = Tuned(task.key, reason=excuse(error))
        yield tuned


def save_record(record: Record, gpu: Gpu) -> None:
    """It displaces what the store held for its key, and this process's next call uses it."""
    store = dispatch.home().store
    held = store.find(record.key, gpu, replayed=record.replayed)
    if held != record:
        (store.replace if held else store.add)(record)
    dispatch.forget_choices()


def _prepare(timer: Timer, task: Task) -> Search | TilewrightError:
    key, effort = task.key, task.effort
    try:
        known = timer.known_configs(key)
        keep = task.keep if known is None else known.__contains__
        hints = [*task.hints, *([] if timer.replayed else _winners_nearby(key, timer.gpu))]
        space = Space.of(key, timer.gpu, keep, effort.pool, name=effort.family, hints=hints)
        search = Search(space, effort.sampler, effort.trials, hints)
        timer.expect(key, search.opening)
    except TilewrightError as error:
        return error
    return search


def _winners_nearby(key: Key, gpu: Gpu) -> list[Config]:
    stores = dispatch.home().store, SHIPPED.store
    records = [
        *(store.find(key, gpu) for store in stores),
        *(it for store in stores for it in store.neighbours(key, gpu)),
    ]
    return [record.config for record in records if record]


def _tune(timer: Timer, task: Task, search: Search, studies: BaseStorage | None, prepare_next: Chore) -> Tuned:
    key, effort, started_at = task.key, task.effort, time.monotonic()

    def final(configs: list[Config]) -> Standings:
        return timer.race(task.lineup.entrants(key, timer.gpu, configs), effort.race, prepare_next)

    timer.load(key)
    search.run(timer.screen)
    ranking = fastest(search.trials)
    if min(effort.leaders, len(ranking)) > effort.finalists:
        ranking, _ = _rerank(ranking, effort.leaders, lambda configs: timer.race(configs, effort.heat))
    ranking, standings = _rerank(ranking, effort.finalists, final)

    best, torch_us = standings.timings[ranking[0]], standings.time_us(Peer.TORCH)
    record = Record(
        key, ranking[0], best.time_us, torch_us, best.noise, versions=timer.versions, replayed=timer.replayed
    )
    save_record(record, timer.gpu)
    duration_s = time.monotonic() - started_at
    trace = Trace(key, tuple(search.trials), torch_us, effort.sampler, len(search.space), duration_s, timer.replayed)
    trace.save(dispatch.home().traces)
    if studies:
        search.save(studies, f"{key.slug}{'-replayed' * timer.replayed}-{uuid4().hex[:6]}")
    return Tuned(key, record, standings)


def _rerank(
    ranking: list[Config], size: int, race: Callable[[list[Config]], Standings]
) -> tuple[list[Config], Standings]:
    """Races the first `size`, and drops those that fail. If all do, the next ones step up."""
    trials: list[Trial] = []
    for start in range(0, len(ranking), size):
        standings = race(ranking[start : start + size])
        trials += standings.trials()
        if any(trial.time_us for trial in trials):
            break
    return [*fastest(trials), *ranking[start + size :]], standings
