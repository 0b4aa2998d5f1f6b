"""Divides: cutting a layout into tiles."""

from tilewright.layouts.complements import tiling_complement
from tilewright.layouts.compose import composition
from tilewright.layouts.layout import Layout, make_layout
from tilewright.layouts.tilers import Tiler, by_mode, tiler_to_layout


def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`(tile, which tile)`, for each mode that a tuple tiler names. A ragged edge rounds up, so callers must mask."""
    return by_mode(_divide, layout, tiler)


def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`((tile modes), (which-tile modes))`. A ragged edge rounds up, so callers must mask."""
    return logical_divide(layout, tiler_to_layout(tiler))


def _divide(layout: Layout, tile: Layout) -> Layout:
    return composition(layout, make_layout([tile, tiling_complement(tile, layout.shape)]))
