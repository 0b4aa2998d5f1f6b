"""One problem of a workload."""

from dataclasses import dataclass

from tilewright.kernels.problem import Problem


@dataclass(frozen=True, slots=True)
class Entry:
    problem: Problem
    count: int = 1
    group: str = ""
    time_us: float | None = None  # of one call, as recorded
