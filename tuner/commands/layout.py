"""`tilewright layout`: evaluate an expression of the layout algebra, and draw it."""

from pathlib import Path
from typing import Annotated, Any

import rich
import typer

from tilewright.kernels.errors import ArgumentError
from tilewright.layouts import Layout, LayoutError, Swizzle
from tilewright.layouts.atoms import MmaAtom
from tilewright.layouts.draw import Picture, draw_atom, draw_banks, draw_layout, draw_swizzle, draw_threads, is_numeric
from tilewright.layouts.expressions import evaluate
from tilewright.layouts.layout import to_text


def layout(
    expression: Annotated[
        str,
        typer.Argument(
            metavar="EXPR",
            help="Such as '(4,8):(8,1)', 'composition((4,8):(8,1), 8:2)', 'Swizzle(3,4,3)', 'mma_sync' or 'wgmma(16)'.",
        ),
    ],
    swizzle: Annotated[
        str | None,
        typer.Option(metavar="BITS,BASE,SHIFT", help="Read EXPR as bytes and draw its banks; 0,0,0 is no swizzle."),
    ] = None,
    tile: Annotated[
        str | None, typer.Option(metavar="ROWS,COLS", help="Read EXPR as (thread, value) and draw this tile's owners.")
    ] = None,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the picture here instead of printing it.")
    ] = None,
    draw: Annotated[bool, typer.Option(help="With --no-draw, print only the result, which may be of any size.")] = True,
) -> None:
    """Evaluate a layout expression and draw it: its offsets, a swizzle's banks or an atom's threads."""
    if swizzle is not None and tile is not None:
        raise ArgumentError("Expected --swizzle or --tile, got both.")
    try:
        value = evaluate(expression)
        picture = _picture(value, swizzle, tile) if draw else None
    except LayoutError as error:
        raise ArgumentError(str(error)) from error
    result = to_text(value.accumulator if isinstance(value, MmaAtom) else value)
    if svg is not None:
        if picture is None:
            raise ArgumentError(f"Expected a picture for --svg, but {result} is not drawn.")
        _save(picture, svg)
    if picture is None or svg is not None:
        print(result)
    else:
        rich.print(picture)


def _picture(value: Any, swizzle: str | None, tile: str | None) -> Picture | None:
    if swizzle is not None:
        return draw_banks(value, evaluate(f"Swizzle({swizzle})"))
    if tile is not None:
        return draw_threads(value, evaluate(f"({tile})"))
    if isinstance(value, MmaAtom):
        return draw_atom(value)
    if isinstance(value, Swizzle):
        return draw_swizzle(value)
    return draw_layout(value) if isinstance(value, Layout) and is_numeric(value) else None


def _save(picture: Picture, path: Path) -> None:
    try:
        path.write_text(picture.svg(), encoding="utf-8")
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}.") from error
