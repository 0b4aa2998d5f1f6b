"""The inverses: from an offset back to an index."""

import itertools

from tilewright.layouts.axes import Run, for_each_axis, sorted_runs
from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, flat_layout
from tilewright.layouts.merging import coalesced, merged
from tilewright.layouts.scalars import Scalar, exact_quotient, is_at_least, is_power_of_two
from tilewright.layouts.shapes import coprofile
from tilewright.layouts.strides import F2, Axis, Stride, only_term, terms


def right_inverse(layout: Layout) -> Layout:
    """The layout `R` with `layout(R(i)) == i`, over the offsets that `layout` reaches densely from 0."""
    profile = coprofile(layout)
    runs = sorted_runs(merged(layout.leaves), _plain_term)
    return for_each_axis(profile, lambda axis: _dense_prefix(runs.get(axis, [])))


def left_inverse(layout: Layout) -> Layout:
    """The layout `R` with `layout(R(layout(i))) == layout(i)`; if `layout` is one-to-one, `R(layout(i)) == i`."""
    profile = coprofile(layout)
    runs = sorted_runs(merged(layout.leaves), lambda stride: only_term(stride, "A left inverse"))
    return for_each_axis(profile, lambda axis: _digit_reader(layout, runs.get(axis, [])))


def _plain_term(stride: Stride) -> tuple[Axis, Scalar] | None:
    """The stride's one term, if it scales as an integer does. A right inverse keeps the other leaves at digit 0."""
    if isinstance(stride, F2):
        return ((), int(stride)) if is_power_of_two(stride) else None
    first, *others = terms(stride)
    return None if others else first


def _dense_prefix(runs: list[Run]) -> Layout:
    leaves, span = [], 1
    for extent, step, weight in runs:
        if step == span:
            leaves.append((extent, weight))
            span = extent * step
    return flat_layout(coalesced(leaves))


def _digit_reader(layout: Layout, runs: list[Run]) -> Layout:
    if not runs:
        return Layout(1, 0)
    leaves = [(runs[0].step, 0)]
    for run, following in itertools.pairwise(runs):
        radix = exact_quotient(following.step, run.step)
        if radix is None or not is_at_least(radix, run.extent):
            raise LayoutError(
                f"{layout} has no left inverse: expected the stride after {run.step} to be a multiple of it "
                f"and at least {run.extent * run.step}, got {following.step}."
            )
        leaves.append((radix, run.weight))
    return flat_layout(coalesced([*leaves, (runs[-1].extent, runs[-1].weight)]))
