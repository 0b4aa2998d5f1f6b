"""The complement: where further copies of a layout can start."""

from tilewright.layouts.axes import Run, sorted_runs
from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, Leaf, Shape, flat_layout, make_layout, modes, to_text
from tilewright.layouts.merging import coalesced, merged
from tilewright.layouts.scalars import Scalar, exact_quotient, is_at_least
from tilewright.layouts.shapes import coprofile
from tilewright.layouts.strides import Axis, only_term
from tilewright.layouts.tilers import moved_to_axis


def complement(layout: Layout, extend: Shape = None) -> Layout:
    """The rising layout whose values, after 0, are none of `layout`'s. With `extend`, it covers that shape."""
    return _complement(layout, extend, must_tile=False)


def tiling_complement(layout: Layout, extend: Shape) -> Layout:
    """The complement, provided that the two together leave no hole."""
    return _complement(layout, extend, must_tile=True)


def _complement(layout: Layout, extend: Shape, must_tile: bool) -> Layout:
    profile = coprofile(layout)
    runs = sorted_runs(layout.leaves, lambda stride: only_term(stride, "A complement"))

    def build(profile: Shape, extend: Shape, axis: Axis) -> Layout:
        if isinstance(profile, tuple):
            wanted = dict(enumerate(modes(extend)))
            parts = [build(entry, wanted.pop(index, None), (*axis, index)) for index, entry in enumerate(profile)]
            return make_layout(
                parts + [moved_to_axis(Layout(whole), (*axis, index)) for index, whole in wanted.items()]
            )
        gaps, span = _gaps(layout, runs.get(axis, []), must_tile)
        leaves = merged([*gaps, (1, span)]) if extend is None else coalesced(gaps + _copies(span, extend))
        return moved_to_axis(flat_layout(leaves), axis)

    return build(profile, extend, ())


def _gaps(layout: Layout, runs: list[Run], must_tile: bool) -> tuple[list[Leaf], Scalar]:
    """The leaves that fill the room below each run, and the span of it all."""
    gaps, span = [], 1
    for extent, step, _ in runs:
        room = exact_quotient(step, span)
        if room is None:
            if is_at_least(span, step):
                raise LayoutError(f"{layout} has no complement: the stride {step} lies inside a span of {span}.")
            if must_tile:
                raise LayoutError(f"{layout} does not tile: expected a multiple of {span}, got the stride {step}.")
            room = step // span
        gaps.append((room, span))
        span = extent * step
    return gaps, span


def _copies(span: Scalar, extend: Shape) -> list[Leaf]:
    """The leaves that repeat `span` until `extend` is covered."""
    extents = [extent for extent, _ in Layout(extend).leaves]
    numeric = 1
    while extents and type(extents[0]) is int:
        numeric *= extents.pop(0)
    if not extents:
        return [((numeric + span - 1) // span, span)]
    count = exact_quotient(numeric, span)
    if count is None:
        raise LayoutError(f"Expected {span} to divide the extents before the first symbol, got {to_text(extend)}.")
    return list(Layout((count, *extents), span).leaves)
