"""A whole store at once: which records serve and why the others do not, as a table, exported or pruned."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.kernels.errors import SetupError, StoreError
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime import driver
from tilewright.results.files import publish, reporting
from tilewright.results.record import Key, Record
from tilewright.results.store import Line, Store, intact

if TYPE_CHECKING:
    import pandas as pd


class Status(StrEnum):
    SERVING = "serving"
    STALE = "stale"  # serving, but measured on other kernels
    REPLAYED = "replayed"
    SUPERSEDED = "superseded"  # its key has a better record
    UNUSABLE = "unusable"  # its config is illegal, or of another release
    DAMAGED = "damaged"


IN_USE = frozenset({Status.SERVING, Status.STALE})


@dataclass(frozen=True, slots=True)
class Finding:
    line: Line
    status: Status
    reason: str = ""


@cache
def known_cards() -> dict[str, Gpu]:
    """Those on which legality can be judged here. Records of any other card get the benefit of the doubt."""
    cards = [H100]
    with suppress(SetupError):
        cards += [driver.describe(index) for index in range(driver.device_count())]
    return {card.name: card for card in cards}


def examine(lines: list[Line]) -> list[Finding]:
    """A finding for each line, in order."""
    findings = []
    rivals: dict[tuple[Key, bool], list[tuple[Record, Line]]] = defaultdict(list)
    for line in lines:
        if not (record := line.record):
            findings.append(Finding(line, Status.DAMAGED, line.damage or ""))
        elif reason := record.why_unusable(known_cards().get(record.key.gpu)):
            findings.append(Finding(line, Status.UNUSABLE, reason))
        else:
            rivals[record.key, record.replayed].append((record, line))
    for group in rivals.values():
        (best, best_line), *others = sorted(group, key=lambda rival: rival[0].preference()) if group[1:] else group
        if best.replayed:
            findings.append(Finding(best_line, Status.REPLAYED, "it comes from a recorded sweep"))
        elif best.stale:
            findings.append(Finding(best_line, Status.STALE, "the kernels have changed since it was measured"))
        else:
            findings.append(Finding(best_line, Status.SERVING))
        findings += (Finding(line, Status.SUPERSEDED, f"line {best_line.number} is preferred") for _, line in others)
    return sorted(findings, key=lambda finding: finding.line.number)


def survey(store: Store) -> list[tuple[Record, Status]]:
    """Every record with its status, those of one weight together by rising M."""
    lines = store.lines()
    intact(store.path, lines)
    found = [(finding.line.record, finding.status) for finding in examine(lines) if finding.line.record]
    return sorted(found, key=lambda pair: _place(pair[0]))


def _place(record: Record) -> tuple[Any, ...]:
    key, problem = record.key, record.key.problem
    return key.gpu, problem.dtype, problem.n, problem.k, problem.m, record.to_line()


def to_row(record: Record, status: Status) -> dict[str, Any]:
    key = {name: str(value) if isinstance(value, StrEnum) else value for name, value in record.key.to_json().items()}
    return key | {
        "config": str(record.config),
        "time_us": record.time_us,
        "torch_us": record.torch_us,
        "speedup": record.speedup,
        "winner": "torch" if record.torch_won else "tilewright",
        "noise": record.noise,
        "status": str(status),
        "fingerprint": record.fingerprint,
        "measured_at": record.measured_at,
    }


_OUTCOME = ("config", "time_us", "torch_us", "speedup", "winner", "noise", "status", "fingerprint", "measured_at")
COLUMNS = (*Key("", Problem.of(1, 1, 1)).to_json(), *_OUTCOME)


def to_dataframe(store: Store) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame([to_row(*pair) for pair in survey(store)], columns=list(COLUMNS))
    return frame.astype({"sm_limit": "Int64", "torch_us": float, "speedup": float})


def export_text(records: Iterable[Record]) -> str:
    """Sorted and without repeats, so that equal sets of records give equal files."""
    return "".join(f"{line}\n" for line in dict.fromkeys(place[-1] for place in sorted(map(_place, records))))


def export(records: list[Record], path: Path, *, overwrite: bool = False) -> None:
    """Refuses a file that holds anything that would be lost, unless `overwrite`, and always one of a newer format."""
    text = export_text(records)
    kept = set(text.splitlines())
    lost = [line for line in Store(path).lines() if not line.record or line.record.to_line() not in kept]
    if lost and not overwrite:
        raise StoreError(
            f"{path} holds lines that the export lacks ({len(lost)}, from line {lost[0].number}). "
            "Add to it with `tilewright store merge --store`, or replace it with --force."
        )
    publish(path, text.encode())


def removed_path(store: Store) -> Path:
    return store.path.with_name(f"{store.path.name}.pruned")


def prune(store: Store, unwanted: set[Status]) -> list[Finding]:
    """Moves the lines with these statuses to the end of `removed_path`, and returns them."""
    removed: list[Finding] = []

    def edit(lines: list[Line]) -> list[bytes]:
        findings = examine(lines)
        removed.extend(finding for finding in findings if finding.status in unwanted)
        if removed:
            with reporting("write", removed_path(store)), removed_path(store).open("ab") as file:
                file.writelines(finding.line.text + b"\n" for finding in removed)
        return [finding.line.text for finding in findings if finding.status not in unwanted]

    if store.path.exists():
        store.rewrite(edit)
    return removed
