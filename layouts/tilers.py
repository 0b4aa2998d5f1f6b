"""Tilers: a layout, an integer `n` that stands for `n:1`, or a tuple of tilers that acts mode by mode."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, expect_layout, make_layout, to_text
from tilewright.layouts.strides import Axis, Stride, on_axis

Tiler: TypeAlias = Any  # Layout | Scalar | None, or a tuple of tilers


def tiler_to_layout(tiler: Tiler) -> Layout:
    """The tiler as one layout, with entry `i` on axis `i`."""
    if isinstance(tiler, tuple):
        return make_layout(moved_to_axis(tiler_to_layout(entry), (index,)) for index, entry in enumerate(tiler))
    if tiler is None:
        raise LayoutError("Expected a layout or an integer for each entry of this tiler, got _.")
    return tiler if isinstance(tiler, Layout) else Layout(tiler)


def by_mode(operation: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Tiler) -> Layout:
    """`operation` on each part of `layout` that faces an entry of `tiler`. The other modes stay as they are."""
    expect_layout(layout)
    if tiler is None:
        return layout
    if not isinstance(tiler, tuple):
        return operation(layout, tiler_to_layout(tiler))
    if len(tiler) > len(layout):
        raise LayoutError(f"Expected at most {len(layout)} entries for the modes of {layout}, got {to_text(tiler)}.")
    return make_layout(by_mode(operation, mode, entry) for mode, entry in itertools.zip_longest(layout, tiler))


def moved_to_axis(layout: Layout, axis: Axis) -> Layout:
    """`layout` with its strides multiplied by `E(*axis)`."""

    def moved(stride: Stride) -> Stride:
        return tuple(map(moved, stride)) if isinstance(stride, tuple) else on_axis(stride, axis)

    return Layout(layout.shape, moved(layout.stride)) if axis else layout
