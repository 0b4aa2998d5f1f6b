"""Tables of shapes as people save them: CSV with any delimiter, aligned text, or JSON."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.formats.located import located
from tilewright.tuner.workloads.formats.rows import COLUMNS, column_name, entry_of_row
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.spelling import settle_thousands
from tilewright.tuner.workloads.workload import MAX_PROBLEMS, Workload

MAX_ROWS = MAX_PROBLEMS  # so that a table with too many problems is refused unread
_MAX_TITLE_LINES = 100
_DELIMITERS = ",;\t| "
_WHOLE_COLUMNS = ("m", "n", "k", "batch", "groups", "count")
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_REMARK = re.compile(rf"#|```|[-=:+ ]+$|({_TOTAL.pattern}|sum)\b", re.IGNORECASE)


def read_text_table(text: str, settings: ReadSettings) -> Workload | None:
    """None if no line near the top names the columns m, n and k."""
    lines = io.StringIO(text, newline=None).readlines()
    for index, line in enumerate(islice(lines, _MAX_TITLE_LINES)):
        for delimiter in _DELIMITERS:
            header: list[str] = next(_rows([line[: csv.field_size_limit()].lstrip("# ")], delimiter), [])
            if _is_header(header, delimiter):
                _check_length(lines[index + 1 :])
                records = list(_records(header, lines[index + 1 :], delimiter, index + 1))
                _settle_thousands([record for _, record in records], header)
                return _read(records, settings)
    return None


def read_json_table(document: Any, settings: ReadSettings) -> Workload:
    """A list of objects, perhaps as the one list in an object; one object; or columns, as pandas writes them."""
    if isinstance(document, dict):
        values = list(document.values())
        if not _is_header(list(document)):
            lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
            document = lists[0] if len(lists) == 1 else None
        elif all(isinstance(value, dict) for value in values):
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


def _is_header(cells: list[str], delimiter: str = ",") -> bool:
    names = {column_name(cell) for cell in cells if cell}
    if delimiter == " ":  # a title may well mention M, N and K, but has other words and punctuation too
        return {"m", "n", "k"} <= {cell.lower() for cell in cells} and len(names - COLUMNS) <= len(names) // 4
    return {"m", "n", "k"} <= names


def _records(header: list[str], lines: list[str], delimiter: str, skipped: int) -> Iterator[tuple[str, dict[str, str]]]:
    names = [column_name(cell) for cell in header]
    if twice := sorted(name for name in COLUMNS if names.count(name) > 1):
        raise ArgumentError(f"line {skipped}: Expected one column for {twice[0]}, but got {names.count(twice[0])}.")
    rows = _rows(("\n" if line.lstrip().startswith("# ") else line.rstrip(" \n") + "\n" for line in lines), delimiter)
    while True:
        place = f"line {skipped + rows.line_num + 1}"
        with located(place):
            if (row := next(rows, None)) is None:
                return
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise ArgumentError(
                    f"Expected {len(names)} cells, but got {len(cells)}. Quote a cell with {delimiter!r}."
                )
        cells += [""] * (len(names) - len(cells))
        first = next(filter(None, cells), "")
        has_shape = all(cells[names.index(name)][:1].isdigit() for name in "mnk")
        if first and (has_shape or not _REMARK.match(first)) and not _is_header(cells):
            yield place, dict(zip(header, cells, strict=False))


def _settle_thousands(records: list[dict[str, str]], header: list[str]) -> None:
    headings = [heading for heading in header if column_name(heading) in _WHOLE_COLUMNS]
    settled = iter(settle_thousands([record[heading] for record in records for heading in headings]))
    for record in records:
        record.update({heading: next(settled) for heading in headings})


def _read(records: Iterable[tuple[str, Any]], settings: ReadSettings) -> Workload:
    workload = Workload()
    for place, record in records:
        with located(place):
            if not isinstance(record, dict):
                raise ArgumentError(f"Expected an object with m, n and k, but got {str(record)[:40]}.")
            if _TOTAL.fullmatch(str(next(filter(None, record.values()), ""))):
                workload.note(f"The total ({place}) was left out.")
                continue
            workload.add(entry_of_row({column_name(name): value for name, value in record.items()}, settings))
            for name, value in record.items():
                if name.strip() and value not in ("", None) and column_name(name) not in COLUMNS:
                    workload.note(f"The column {name.strip()[:40]!r} was not read.")
    return workload
