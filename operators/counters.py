"""What has run in this process: the counts behind `stats`, and the hook by which the tuner records a workload."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int64
from dataclasses import dataclass, field

from tilewright.kernels.config import FamilyName
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime import cache
from tilewright.operators.dispatch import Choice, Origin


@dataclass(frozen=True, slots=True)
class Stats:
    """Since the process began. Replays of a CUDA graph are not calls."""

    calls: dict[str, int]  # by origin
    families: dict[str, int]  # the same calls, by what ran them
    compiles: int


@dataclass(slots=True)
class Tally:
    calls: int = 0
    native_calls: c_int64 = field(default_factory=c_int64)  # the native launch cache counts here


_tallies: dict[tuple[Origin, FamilyName], Tally] = defaultdict(Tally)
observers: list[Callable[[Problem], None]] = []


def tally_for(choice: Choice) -> Tally:
    return _tallies[choice.origin, choice.family]


def stats() -> Stats:
    """How many calls each origin and each family has served, and for how many kernels' compiles a call waited."""
    calls, families = Counter(dict.fromkeys(map(str, Origin), 0)), Counter(dict.fromkeys(map(str, FamilyName), 0))
    for (origin, family), tally in list(_tallies.items()):
        count = tally.calls + tally.native_calls.value
        calls[origin] += count
        families[family] += count
    return Stats(dict(calls), dict(families), len(cache.compiled))


@contextmanager
def observing(observer: Callable[[Problem], None]) -> Iterator[None]:
    """Shows it the problem of each launch by the custom op, which every call under a dispatch mode takes."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
