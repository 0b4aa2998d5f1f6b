"""Simplifying a layout: fusing its leaves, and parting those that move from those that do not."""

from collections.abc import Iterable, Iterator, Sequence

from tilewright.layouts.layout import Layout, Leaf, expect_layout, flat_layout
from tilewright.layouts.scalars import Scalar, is_power_of_two
from tilewright.layouts.strides import F2, Stride
from tilewright.layouts.tilers import Tiler, by_mode


def coalesce(layout: Layout, profile: Tiler = 1) -> Layout:
    """The flattest layout with the same size and the same values below it. A tuple profile works mode by mode."""
    if isinstance(profile, tuple) or profile is None:
        return by_mode(lambda mode, _: coalesce(mode), layout, _ones_like(profile))
    return flat_layout(coalesced(expect_layout(layout).leaves))


def filter(layout: Layout) -> Layout:
    """`layout` coalesced, without its stride-0 leaves."""
    return flat_layout(coalesced([leaf for leaf in expect_layout(layout).leaves if leaf[1] != 0]))


def nullspace(layout: Layout) -> Layout:
    """The indices that `layout` sends to 0 through its stride-0 leaves."""
    leaves = weighted(expect_layout(layout).leaves)
    return flat_layout([(extent, weight) for extent, stride, weight in leaves if stride == 0])


def merged(leaves: Sequence[Leaf]) -> list[Leaf]:
    """The fewest leaves with the same value at every index, past the size too; so a last extent of 1 stays."""
    result: list[Leaf] = []
    last = len(leaves) - 1
    for position, (extent, stride) in enumerate(leaves):
        if extent == 1 and position != last:
            continue
        if result and _continues(result[-1], extent, stride):
            result[-1] = (result[-1][0] * extent, result[-1][1])
        else:
            result.append((extent, stride))
    return result or [(1, 0)]


def coalesced(leaves: Sequence[Leaf]) -> list[Leaf]:
    result = merged(leaves)
    return result[:-1] if len(result) > 1 and result[-1][0] == 1 else result


def weighted(leaves: Iterable[Leaf]) -> Iterator[tuple[Scalar, Stride, Scalar]]:
    """Each leaf's extent, stride and weight: the product of the extents before it."""
    weight = 1
    for extent, stride in leaves:
        yield extent, stride, weight
        weight *= extent


def _continues(left: Leaf, extent: Scalar, stride: Stride) -> bool:
    left_extent, left_stride = left
    if type(left_stride) is F2 and not is_power_of_two(left_extent):
        return False
    # A numeric extent inside a symbolic one could no longer be divided by.
    return left_stride * left_extent == stride and (type(left_extent) is int) == (type(extent) is int)


def _ones_like(profile: Tiler) -> Tiler:
    """Only a profile's nesting counts, so its leaves need not be valid extents."""
    if isinstance(profile, tuple):
        return tuple(map(_ones_like, profile))
    return None if profile is None else 1
