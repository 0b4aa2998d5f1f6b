"""Expressions: the notation, with calls to the algebra's operations and to the atoms. Nothing else can be named."""

import inspect
from collections.abc import Callable
from typing import Any

from tilewright import layouts
from tilewright.layouts import atoms
from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Coordinate, Layout, expect_layout, to_text
from tilewright.layouts.notation import Reader


def evaluate(text: str) -> Any:
    """The value of an expression such as `composition((4,8):(8,1), 8:2)`."""
    return Reader(text, _FUNCTIONS).read()


def _at(layout: Layout, coordinate: Coordinate) -> Any:
    return expect_layout(layout)(coordinate)


def _make_layout(*modes: Layout) -> Layout:
    return layouts.make_layout(modes)


def _wgmma(cols: int, element_bytes: int = 2) -> atoms.MmaAtom:
    _expect_choice(cols, range(8, atoms.WGMMA_MAX_COLS + 1, 8), f"a multiple of 8 columns up to {atoms.WGMMA_MAX_COLS}")
    _expect_choice(element_bytes, (1, 2, 4), "elements of 1, 2 or 4 bytes")
    return atoms.wgmma(cols, element_bytes)


def _mma_sync(element_bytes: int = 2) -> atoms.MmaAtom:
    _expect_choice(element_bytes, (1, 2, 4, 8), "elements of 1, 2, 4 or 8 bytes")
    return atoms.mma_sync(element_bytes)


def _expect_choice(value: object, choices: range | tuple[int, ...], expected: str) -> None:
    if type(value) is not int or value not in choices:
        raise LayoutError(f"Expected {expected}, got {to_text(value)}.")


def _callable_from_text(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with a wrong count of arguments as a `LayoutError`, and an atom standing for its accumulator."""

    def call(*arguments: Any) -> Any:
        signature = inspect.signature(function)
        try:
            signature.bind(*arguments)
        except TypeError:
            raise LayoutError(
                f"Expected {name}({', '.join(signature.parameters)}), got {len(arguments)} arguments."
            ) from None
        return function(*(value.accumulator if isinstance(value, atoms.MmaAtom) else value for value in arguments))

    return call


_NOT_OPERATIONS = {"E", "F2", "LayoutError", "parse"}
_OPERATIONS = {
    **{name: getattr(layouts, name) for name in {*layouts.__all__, "filter"} - _NOT_OPERATIONS},
    "at": _at,
    "make_layout": _make_layout,
    "fma": atoms.fma,
    "mma_sync": _mma_sync,
    "wgmma": _wgmma,
    "wide_dmma": atoms.wide_dmma,
}
_FUNCTIONS = {name: _callable_from_text(name, _OPERATIONS[name]) for name in sorted(_OPERATIONS)}
