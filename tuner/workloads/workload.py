"""A workload: problems, each with how often it runs and, where a recording says so, how long it took."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Problem

MAX_PROBLEMS = 100_000


@dataclass(frozen=True, slots=True)
class Entry:
    problem: Problem
    count: int = 1
    group: str = ""
    time_us: float | None = None  # of one call, as recorded


class Workload:
    """Entries in the order in which they first came. Calls of one problem in one group are merged."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries: dict[tuple[str, Problem], Entry] = {}
        self.skipped: dict[str, int] = {}  # calls that no kernel could take, by reason
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        key = entry.group, entry.problem
        if known := self._entries.get(key):
            entry = replace(known, count=known.count + entry.count, time_us=_mean_time_us(known, entry))
        elif len(self) == MAX_PROBLEMS:
            raise ArgumentError(f"Expected at most {MAX_PROBLEMS:,} different problems in a workload, but got more.")
        self._entries[key] = entry

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count

    def extend(self, other: "Workload") -> None:
        for entry in other:
            self.add(entry)
        for reason, count in other.skipped.items():
            self.skip(reason, count)

    def merged(self) -> "Workload":
        """One entry for each problem, under the first group that held it."""
        groups: dict[Problem, str] = {}
        return Workload(replace(entry, group=groups.setdefault(entry.problem, entry.group)) for entry in self)

    def by_cost(self, estimate_us: Callable[[Problem], float]) -> list[Entry]:
        """One entry for each problem, the costliest first. `estimate_us` stands in where no time was recorded."""
        return sorted(self.merged(), key=lambda entry: -entry.count * (entry.time_us or estimate_us(entry.problem)))

    @property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(entry.problem for entry in self))

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Workload: {len(self.problems)} problems, {sum(entry.count for entry in self)} calls>"


def _mean_time_us(first: Entry, second: Entry) -> float | None:
    if first.time_us is None or second.time_us is None:
        return first.time_us or second.time_us
    return (first.time_us * first.count + second.time_us * second.count) / (first.count + second.count)
