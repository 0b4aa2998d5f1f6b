"""The one printer of tables. Results go to standard output, and remarks and progress to standard error."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

_FORMULA_STARTS = ("=", "+", "-", "@")
_UNLIMITED_COLUMNS = 10_000

Row = Mapping[str, Any]  # values are text, numbers, booleans or None


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the table.")]


def print_table(
    rows: Iterable[Row], style: Format = Format.TABLE, *, columns: Sequence[str] | None = None, title: str = ""
) -> None:
    """Prints `columns`, or else every key that a row has. A title is shown to people only, never in CSV or JSON."""
    listed = list(rows)
    names = list(columns or dict.fromkeys(name for row in listed for name in row))
    cells = [[_finite(row.get(name)) for name in names] for row in listed]
    if style is Format.JSON:
        print(json.dumps([dict(zip(names, line, strict=True)) for line in cells], indent=1, default=str))
    elif style is Format.CSV:
        csv.writer(sys.stdout, lineterminator="\n").writerows([*map(_inert, line)] for line in [names, *cells])
    else:
        _print_for_people(names, cells, title)


def remark(message: str) -> None:
    """A line for the person at the terminal, which stays out of a redirected table."""
    print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def _print_for_people(names: list[str], cells: list[list[Any]], title: str) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, name in enumerate(names):
        numeric = any(isinstance(line[index], int | float) for line in cells)
        table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for line in cells:
        table.add_row(*(Text(_shown(value)) for value in line))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_COLUMNS)
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}" if value else "0"
    return "" if value is None else printable(str(value))


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _inert(value: Any) -> Any:
    """A leading apostrophe makes a spreadsheet show text that it would otherwise run."""
    value = value.replace("\r", "\n") if isinstance(value, str) else value  # csv quotes only the line end it writes
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
