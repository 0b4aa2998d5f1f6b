"""The one printer of tables. Results go to standard output, and remarks and progress to standard error."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

_FORMULA_STARTS = ("=", "+", "-", "@")
_MAX_FOLDED_ROWS = 1000  # rich takes over a millisecond to lay out each row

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
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def _print_for_people(names: list[str], cells: list[list[Any]], title: str) -> None:
    console = Console()
    if title:
        console.print(Text(printable(title), style="bold"), soft_wrap=not console.is_terminal)
    lines = [[*map(printable, names)], *([*map(_shown, line)] for line in cells)]
    numeric = [any(isinstance(line[index], int | float) for line in cells) for index in range(len(names))]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if sys.stdout.isatty() and len(_padded(names, widths, numeric)) > console.width and len(cells) <= _MAX_FOLDED_ROWS:
        console.print(_folding_table(lines, numeric))
    else:
        header, *rows = (_padded(line, widths, numeric).rstrip() for line in lines)
        console.print(Text(header, style="bold"), soft_wrap=True)
        sys.stdout.writelines(f"{row}\n" for row in rows)


def _padded(line: list[str], widths: list[int], numeric: list[bool]) -> str:
    gaps = (" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
    return "  ".join(gap + text if right else text + gap for text, gap, right in zip(line, gaps, numeric, strict=True))


def _folding_table(lines: list[list[str]], numeric: list[bool]) -> Table:
    """A table that folds its long cells to fit the terminal."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name, right in zip(lines[0], numeric, strict=True):
        table.add_column(Text(name), justify="right" if right else "left", overflow="fold")
    for line in lines[1:]:
        table.add_row(*map(Text, line))
    return table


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
