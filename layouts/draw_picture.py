"""A picture is a few grids of labelled, coloured cells. It prints in a terminal and saves as SVG."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree

from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from tilewright.layouts.errors import LayoutError

MAX_CELLS = 64 * 256  # the largest wgmma accumulator
PALETTE = ("#aecbfa", "#a7e3e8", "#b7e4b0", "#e4eda1", "#fde293", "#fdc69c", "#f6aea9", "#dcb8f5")
PLAIN_TEXT_COLUMNS = 120

_CHARACTER_PX, _LINE_PX, _MARGIN_PX = 7.3, 22, 12  # for a 12 px monospace font
_INK, _FAINT_INK = "#1f2328", "#656d76"


class Cell(NamedTuple):
    label: str
    group: int | None  # picks the colour; None leaves the cell blank


@dataclass(frozen=True)
class Panel:
    caption: str
    rows: tuple[tuple[Cell, ...], ...]

    @classmethod
    def of(cls, caption: str, rows: int, columns: int, cell_at: Callable[[int, int], Cell]) -> "Panel":
        check_cell_count(rows * columns, caption)
        return cls(caption, tuple(tuple(cell_at(row, column) for column in range(columns)) for row in range(rows)))

    @property
    def cell_characters(self) -> int:
        return max(len(str(len(self.rows[0]) - 1)), *(len(cell.label) for row in self.rows for cell in row))

    @property
    def gutter_characters(self) -> int:
        return len(str(len(self.rows) - 1))


@dataclass(frozen=True)
class Picture:
    """`str()` gives plain text, `rich.print` colours it, and `svg()` gives a document."""

    title: str
    panels: tuple[Panel, ...]

    def __str__(self) -> str:
        return "".join(segment.text for segment in self._segments(PLAIN_TEXT_COLUMNS)).rstrip()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        return self._segments(options.max_width)

    def svg(self) -> str:
        document = ElementTree.Element(
            "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"}
        )
        ElementTree.SubElement(document, "title").text = self.title
        _add(document, "rect", width="100%", height="100%", fill="white")
        _add(document, "text", self.title, x=_MARGIN_PX, y=_LINE_PX, fill=_INK, font_weight="bold")
        width, top = len(self.title) * _CHARACTER_PX, _LINE_PX
        for panel in self.panels:
            width = max(width, _add_panel(document, panel, top))
            top += (len(panel.rows) + 2) * _LINE_PX + _MARGIN_PX
        width, height = round(width) + 2 * _MARGIN_PX, top + _MARGIN_PX
        document.attrib.update(width=str(width), height=str(height), viewBox=f"0 0 {width} {height}")
        return ElementTree.tostring(document, encoding="unicode") + "\n"

    def _segments(self, terminal_columns: int) -> Iterator[Segment]:
        yield from _prose(self.title, terminal_columns, Style(bold=True))
        for panel in self.panels:
            yield Segment.line()
            yield from _prose(panel.caption, terminal_columns)
            yield from _grid(panel, terminal_columns)


def check_cell_count(count: int, subject: object) -> None:
    if count > MAX_CELLS:
        raise LayoutError(f"Expected at most {MAX_CELLS} cells to draw, got {count} in {subject}.")


def _prose(text: str, terminal_columns: int, style: Style | None = None) -> Iterator[Segment]:
    for line in textwrap.wrap(text, terminal_columns):
        yield from (Segment(line, style), Segment.line())


def _grid(panel: Panel, terminal_columns: int) -> Iterator[Segment]:
    """A grid too wide for the terminal continues below, in bands of whole columns."""
    width, gutter, faint = panel.cell_characters, panel.gutter_characters, Style(dim=True)
    styles = [Style(color=_INK, bgcolor=colour) for colour in PALETTE]
    columns = range(len(panel.rows[0]))
    fitting = max(1, (terminal_columns - gutter - 1) // (width + 1))
    per_band = fitting if fitting >= len(columns) else 1 << fitting.bit_length() - 1  # tiles repeat in powers of two
    for first in columns[::per_band]:
        band = slice(first, first + per_band)
        yield Segment(" " * (gutter + 1) + "".join(f" {column:>{width}}" for column in columns[band]), faint)
        yield Segment.line()
        for number, row in enumerate(panel.rows):
            yield Segment(f"{number:>{gutter}}│", faint)
            for label, group in row[band]:
                yield Segment(f" {label:>{width}}", None if group is None else styles[group % len(styles)])
            yield Segment.line()


def _add_panel(document: ElementTree.Element, panel: Panel, top: float) -> float:
    """Draws the panel below `top`, and returns its width."""
    _add(document, "text", panel.caption, x=_MARGIN_PX, y=top + _LINE_PX + 4, fill=_INK)
    grid = _add(document, "g", text_anchor="middle", fill=_INK)
    gutter = round((panel.gutter_characters + 1) * _CHARACTER_PX)
    width = max(_LINE_PX, round((panel.cell_characters + 1.5) * _CHARACTER_PX))
    left, top, baseline = _MARGIN_PX + gutter, top + 2 * _LINE_PX + 8, 15
    for column in range(len(panel.rows[0])):
        _add(grid, "text", str(column), x=left + (column + 0.5) * width, y=top - 5, fill=_FAINT_INK)
    for number, row in enumerate(panel.rows):
        y = top + number * _LINE_PX
        _add(grid, "text", str(number), x=left - 5, y=y + baseline, fill=_FAINT_INK, text_anchor="end")
        for column, (label, group) in enumerate(row):
            x, colour = left + column * width, "#f3f4f6" if group is None else PALETTE[group % len(PALETTE)]
            _add(grid, "rect", x=x, y=y, width=width - 1, height=_LINE_PX - 1, fill=colour)
            _add(grid, "text", label, x=x + width / 2, y=y + baseline)
    return max(gutter + len(panel.rows[0]) * width, len(panel.caption) * _CHARACTER_PX)


def _add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(
        parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    )
    element.text = text
    return element
