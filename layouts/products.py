"""Products: repeating a layout in a pattern."""

from collections.abc import Iterator

from tilewright.layouts.complements import complement
from tilewright.layouts.compose import composition
from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, Shape, expect_layout, make_layout
from tilewright.layouts.shapes import coprofile
from tilewright.layouts.tilers import Tiler, by_mode


def logical_product(layout: Layout, tiler: Tiler) -> Layout:
    """`(layout, which copy)`, for each mode that a tuple tiler names. Distinct tiler values give disjoint copies."""
    return by_mode(lambda block, pattern: make_layout([block, _origins(block, pattern)]), layout, tiler)


def blocked_product(block: Layout, pattern: Layout) -> Layout:
    """Copies of `block` side by side: mode `i` is `(block[i], which copy)`."""
    return make_layout(make_layout([inside, copy]) for inside, copy in _paired_modes(block, pattern))


def raked_product(block: Layout, pattern: Layout) -> Layout:
    """Copies of `block` interleaved: mode `i` is `(which copy, block[i])`."""
    return make_layout(make_layout([copy, inside]) for inside, copy in _paired_modes(block, pattern))


def _origins(block: Layout, pattern: Layout) -> Layout:
    """Where each copy of `block` starts."""
    # On an axis that the block lacks, the pattern would index one leaf of the complement and run past its gap.
    if not _has_axes(coprofile(block), coprofile(pattern)):
        raise LayoutError(f"Expected a pattern on the axes of {block}, got {pattern}.")
    return composition(complement(block), pattern)


def _has_axes(profile: Shape, wanted: Shape) -> bool:
    if not isinstance(wanted, tuple):
        return True
    return isinstance(profile, tuple) and len(wanted) <= len(profile) and all(map(_has_axes, profile, wanted))


def _paired_modes(block: Layout, pattern: Layout) -> Iterator[tuple[Layout, Layout]]:
    if len(expect_layout(block)) != len(expect_layout(pattern)):
        raise LayoutError(f"Expected two layouts of one rank, got {block} and {pattern}.")
    origins = _origins(block, pattern)
    return zip(block, origins if isinstance(pattern.shape, tuple) else [origins], strict=True)
