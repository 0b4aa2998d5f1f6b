"""A workload: problems, each with how often it runs and, where a recording says so, how long it took."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path

from tilewright.kernels.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from tilewright.kernels.operands import operands
from tilewright.kernels.problem import Problem
from tilewright.tuner.workloads.calls import Call, problem_of
from tilewright.tuner.workloads.entry import Entry
from tilewright.tuner.workloads.rows import row_of_entry

MAX_PROBLEMS = 100_000
MAX_OPERAND_BYTES = 1 << 40  # more than any card holds
_MAX_NOTES = 20


class Workload:
    """Entries in the order in which they first came. Calls of one problem in one group are merged."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries: dict[tuple[str, Problem], Entry] = {}
        self.name = ""  # the arguments that it was read from
        self.notes: list[str] = []  # sentences on what the source held that is not here
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        key = entry.group, entry.problem
        if known := self._entries.get(key):
            entry = replace(known, count=known.count + entry.count, time_us=_mean_time_us(known, entry))
        elif len(self) == MAX_PROBLEMS:
            raise ArgumentError(f"Expected at most {MAX_PROBLEMS:,} different problems in a workload, but got more.")
        elif (size_bytes := _largest_operand_bytes(entry.problem)) > MAX_OPERAND_BYTES:
            raise ShapeError(
                f"Expected operands of at most 1 TiB, but {entry.problem} has one of {size_bytes:,} bytes."
            )
        self._entries[key] = entry

    def add_call(self, call: Call, count: int = 1, group: str = "", time_us: float | None = None) -> None:
        """A call that no kernel could take leaves a note."""
        try:
            self.add(Entry(problem_of(call), count, group, time_us))
        except (UnsupportedError, ArgumentTypeError) as error:
            self.leave_out(error)

    def leave_out(self, reason: Exception) -> None:
        self.note(f"Some calls were left out: {reason}")

    def note(self, sentence: str) -> None:
        if sentence not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(sentence)

    def extend(self, other: "Workload") -> None:
        self.name = f"{self.name} {other.name}".strip()
        for entry in other:
            self.add(entry)
        for sentence in other.notes:
            self.note(sentence)

    def only(self, groups: Collection[str]) -> "Workload":
        known = dict.fromkeys(entry.group for entry in self)
        if unknown := [group for group in groups if group not in known]:
            raise ArgumentError(f"Expected one of the groups ({', '.join(known)[:400]}), but got {unknown[0]!r}.")
        return self.with_entries(entry for entry in self if entry.group in groups)

    def with_entries(self, entries: Iterable[Entry]) -> "Workload":
        changed = Workload(entries)
        changed.name, changed.notes = self.name, list(self.notes)
        return changed

    def merged(self) -> "Workload":
        """One entry for each problem, under the first group that held it."""
        groups: dict[Problem, str] = {}
        return self.with_entries(replace(entry, group=groups.setdefault(entry.problem, entry.group)) for entry in self)

    def by_cost(self, estimate_us: Callable[[Problem], float]) -> list[Entry]:
        """One entry for each problem, the costliest first. `estimate_us` stands in where no time was recorded."""
        return sorted(self.merged(), key=lambda entry: -entry.count * (entry.time_us or estimate_us(entry.problem)))

    @property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(entry.problem for entry in self))

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a JSON table, which every command reads back to the same entries."""
        rows = ",\n".join(json.dumps(row_of_entry(entry)) for entry in self)
        Path(path).write_text(f"[\n{rows}\n]\n")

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


def _largest_operand_bytes(problem: Problem) -> int:
    return max(operand.bytes for operand in operands(problem).values() if operand)
