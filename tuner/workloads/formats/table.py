"""Tables of shapes as people and tools save them: CSV, TSV, Markdown or JSON."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tilewright.kernels.errors import ArgumentError, UnsupportedError
from tilewright.kernels.problem import Problem
from tilewright.tuner.workloads.entry import Entry
from tilewright.tuner.workloads.formats.columns import cells_of, column_names, has_shape, is_report, translated
from tilewright.tuner.workloads.formats.error_context import error_context
from tilewright.tuner.workloads.rows import entry_of_row
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.spelling import settle_thousands
from tilewright.tuner.workloads.workload import MAX_PROBLEMS, Workload

MAX_ROWS = MAX_PROBLEMS  # so that a table with too many problems is refused unread
_MAX_TITLE_LINES = 100
_CUTLASS_RESULTS = "CSV Results:\n"  # the profiler prints its table after this line, below a report of any length
_DELIMITERS = ",;\t|"
_WHOLE_COLUMNS = ("m", "n", "k", "batch", "groups", "count", "bias")
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
# A spreadsheet's errors, such as #REF!, are no comments.
_REMARK = re.compile(rf"#(?!n/a|[\w/]+[!?]$)|```|[-=:+ ]+$|({_TOTAL.pattern}|sum|average)\b", re.IGNORECASE)


def read_text_table(text: str, settings: ReadSettings) -> Workload | None:
    """None if no line near the top names the columns m, n and k."""
    lines = io.StringIO(text, newline=None).readlines()
    top = lines.index(_CUTLASS_RESULTS) if _CUTLASS_RESULTS in lines else 0
    for number, line in enumerate(lines[top : top + _MAX_TITLE_LINES], top + 1):
        for delimiter in _DELIMITERS:
            header = tuple(next(_rows([line[: csv.field_size_limit()].lstrip("# ")], delimiter), []))
            if has_shape(header):
                _check_length(lines[number:])
                records = list(_records(header, lines[number:], delimiter, number))
                _settle_thousands([record for _, record in records], header)
                return _read(records, settings)
    return None


def read_json_table(document: Any, settings: ReadSettings) -> Workload:
    """A list of objects, columns as pandas writes them, or the one object of a single line of JSON Lines."""
    if isinstance(document, dict) and has_shape(tuple(document)):
        values = list(document.values())
        if all(isinstance(value, dict) for value in values):
            document = [{name: column.get(row) for name, column in document.items()} for row in values[0]]
        elif all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            document = [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        else:
            document = [document]
    if not isinstance(document, list):
        raise ArgumentError("Expected a list of objects with m, n and k, or a model's config, but got other JSON.")
    _check_length(document)
    return _read(((f"item {number}", item) for number, item in enumerate(document, 1)), settings)


def _check_length(rows: list[Any]) -> None:
    if len(rows) > MAX_ROWS:
        raise ArgumentError(
            f"Expected at most {MAX_ROWS:,} rows, but got {len(rows):,}. Put repeats in a column count."
        )


def _rows(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _records(
    header: tuple[str, ...], lines: list[str], delimiter: str, skipped: int
) -> Iterator[tuple[str, dict[str, str]]]:
    names = column_names(header)
    if twice := sorted(name for name in {*names} if name and names.count(name) > 1):
        raise ArgumentError(f"line {skipped}: Expected one column for {twice[0]}, but got {names.count(twice[0])}.")
    shape_columns = [index for index, name in enumerate(names) if name in ("m", "n", "k") or name.startswith("(")]
    rows = _rows(("\n" if line.lstrip().startswith("# ") else line.rstrip(" \n") + "\n" for line in lines), delimiter)
    while True:
        place = f"line {skipped + rows.line_num + 1}"
        with error_context(place):
            if (row := next(rows, None)) is None:
                return
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise ArgumentError(
                    f"Expected {len(names)} cells, but got {len(cells)}. Quote a cell with {delimiter!r}."
                )
        cells += [""] * (len(names) - len(cells))
        first = next(filter(None, cells), "")
        has_numbers = all(cells[index].lstrip("(")[:1].isdigit() for index in shape_columns)
        if has_numbers or (first and not _REMARK.match(first) and not has_shape(tuple(cells))):
            yield place, dict(zip(header, cells, strict=False))


def _settle_thousands(records: list[dict[str, str]], header: tuple[str, ...]) -> None:
    headings = [heading for heading, name in zip(header, column_names(header), strict=True) if name in _WHOLE_COLUMNS]
    settled = iter(settle_thousands([record[heading] for record in records for heading in headings]))
    for record in records:
        record.update({heading: next(settled) for heading in headings})


def _read(records: Iterable[tuple[str, Any]], settings: ReadSettings) -> Workload:
    workload = Workload()
    unread: dict[str, None] = {}
    fastest: dict[Problem, Entry] = {}  # the CUTLASS profiler writes a row for each kernel, not for each call
    for place, record in records:
        with error_context(place):
            if not isinstance(record, dict):
                raise ArgumentError(f"Expected an object with m, n and k, but got {str(record)[:40]}.")
            if _TOTAL.fullmatch(str(next(filter(None, record.values()), ""))):
                workload.note(f"The total ({place}) was left out.")
                continue
            unread |= dict.fromkeys(_unread_headings(record))
            cells = cells_of(record)
            try:
                entry = entry_of_row(translated(cells, workload.note), settings)
            except UnsupportedError as error:
                workload.leave_out(error)
                continue
            if "operand_a" in cells and "count" not in cells:
                known = fastest.get(entry.problem, entry)
                fastest[entry.problem] = min(known, entry, key=lambda each: each.time_us or math.inf)
            else:
                workload.add(entry)
    for entry in fastest.values():
        workload.add(entry)
    if unread:
        listed = ", ".join(map(repr, unread))[:400]
        workload.note(
            f"The columns {listed} were not read." if len(unread) > 1 else f"The column {listed} was not read."
        )
    return workload


def _unread_headings(record: dict[str, Any]) -> Iterator[str]:
    headings = tuple(record)
    if not is_report(headings):
        for heading, name in zip(headings, column_names(headings), strict=True):
            if not name and heading.strip() and record[heading] not in ("", None):
                yield heading.strip()[:40]
