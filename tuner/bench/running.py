"""Racing what dispatch would choose, problem by problem. Nothing is searched, and the store is only read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.kernels.config import Config
from tilewright.kernels.errors import CompileError, TilewrightError, UnsupportedError
from tilewright.kernels.family import GENERATED, family, fingerprint
from tilewright.kernels.gpu import Gpu
from tilewright.operators import dispatch
from tilewright.results.record import Key
from tilewright.results.runs import Measurement, Run
from tilewright.tuner.bench.lineup import USUAL_LINEUP, Contest, Lineup, choices
from tilewright.tuner.measure.ahead import Ahead
from tilewright.tuner.measure.errors import excuse, one_line
from tilewright.tuner.measure.methods import RACE, Method, Standings
from tilewright.tuner.measure.timer import Timer
from tilewright.tuner.workloads import Entry


@dataclass(frozen=True, slots=True)
class _Pick:
    entry: Entry
    key: Key
    config: Config | None = None
    reason: str = ""  # why there is no config


def bench_each(
    timer: Timer, entries: Iterable[Entry], lineup: Lineup = USUAL_LINEUP, method: Method = RACE
) -> Iterator[Contest]:
    """One contest for each entry, in order. Where no kernel of ours runs, the peers still do."""
    gpu = timer.gpu
    upcoming = Ahead(_pick(entry, gpu) for entry in entries)
    for pick in upcoming:
        try:
            timer.load(pick.key)
            entrants = lineup.entrants(pick.key, gpu, [pick.config] if pick.config else [])
            standings, reason = timer.race(entrants, method, upcoming.fetch), pick.reason
        except TilewrightError as error:
            standings, reason = Standings({}, {}), pick.reason or excuse(error)
        yield Contest.of(pick.entry, pick.key, gpu, pick.config, standings, reason)


def run_of(timer: Timer, label: str, rows: Iterable[Measurement], method: Method = RACE) -> Run:
    fingerprints = {name.value: fingerprint(name) for name in GENERATED}
    return Run(label, timer.gpu, tuple(rows), str(method), timer.versions, fingerprints)


def _pick(entry: Entry, gpu: Gpu) -> _Pick:
    """As dispatch does, it passes over a kernel that does not build."""
    key, reason = dispatch.key_of(entry.problem, gpu), ""
    try:
        for config in filter(None, (choice.config for choice in choices(key, gpu, fallback=False))):
            try:
                for kernel in family(config.family).kernels(config, key.problem, gpu):
                    dispatch.cubins().get(kernel)
                return _Pick(entry, key, config)
            except CompileError as error:
                reason = reason or one_line(error)
    except UnsupportedError as error:
        reason = str(error)
    return _Pick(entry, key, reason=reason)
