"""What tuning did for each problem of a workload, and for the whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tilewright.kernels.config import FamilyName
from tilewright.results.record import Record
from tilewright.tuner.workloads import Entry

COLUMNS = (
    *("problem", "m", "n", "k", "batch", "dtype", "group", "count", "status"),
    *("time_us", "torch_us", "speedup", "saved_us", "noise", "winner", "config", "replayed", "reason"),
)


class Status(StrEnum):
    TUNED = "tuned"
    KEPT = "kept"  # the store held it already
    FAILED = "failed"
    NOT_REACHED = "not reached"  # within the budget


@dataclass(frozen=True, slots=True)
class Result:
    entry: Entry
    status: Status
    record: Record | None = None
    reason: str = ""

    @property
    def saved_us(self) -> float | None:
        """Over all its calls. Where torch won, torch runs."""
        record = self.record
        return self.entry.count * max(record.torch_us - record.time_us, 0.0) if record and record.torch_us else None

    def row(self) -> dict[str, Any]:
        entry, problem, record = self.entry, self.entry.problem, self.record
        row = dict.fromkeys(COLUMNS) | {name: getattr(problem, name) for name in ("m", "n", "k", "batch")}
        row |= {"problem": str(problem), "dtype": problem.dtype.value, "group": entry.group, "count": entry.count}
        row |= {"status": self.status.value, "saved_us": self.saved_us, "reason": self.reason}
        if record:
            row |= {name: getattr(record, name) for name in ("time_us", "torch_us", "speedup", "noise", "replayed")}
            winner = FamilyName.TORCH if record.torch_won else record.config.family
            row |= {"winner": winner.value, "config": str(record.config)}
        return row

    def __str__(self) -> str:
        if not self.record:
            return f"{self.entry.problem}: skipped. {self.reason}"
        over_torch = f", {self.record.speedup:.2f}x torch's speed" if self.record.speedup else ""
        return f"{self.entry.problem}: {self.record.time_us:.1f} us{over_torch}"


def summary(results: Sequence[Result]) -> str:
    counts = {status: sum(result.status is status for result in results) for status in Status}
    sentences = [f"Problems: {', '.join(f'{count} {status}' for status, count in counts.items() if count)}."]
    torch_us = sum(it.entry.count * (it.record.torch_us or 0) for it in results if it.record)
    if torch_us:
        saved_us = sum(result.saved_us or 0 for result in results)
        subject = "the workload" if all(result.saved_us is not None for result in results) else "those that were raced"
        sentences.append(
            f"One pass of {subject} takes {torch_us - saved_us:,.1f} us instead of torch's {torch_us:,.1f} us, "
            f"which saves {saved_us:,.1f} us ({saved_us / torch_us:.1%})."
        )
    if counts[Status.NOT_REACHED]:
        sentences.append("The budget ran out; running it again carries on.")
    return " ".join(sentences)
