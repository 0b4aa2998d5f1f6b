"""What the complement and the inverses share: they take one axis at a time, with its leaves sorted by stride."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tilewright.layouts.layout import Layout, Leaf, Shape, make_layout
from tilewright.layouts.merging import weighted
from tilewright.layouts.scalars import Scalar
from tilewright.layouts.strides import Axis, Stride


class Run(NamedTuple):
    """A leaf as one axis sees it."""

    extent: Scalar
    step: Scalar
    weight: Scalar


def sorted_runs(
    leaves: Iterable[Leaf], locate: Callable[[Stride], tuple[Axis, Scalar] | None]
) -> dict[Axis, list[Run]]:
    """Each axis's moving leaves, by rising step, symbolic steps last. `locate` places a stride, or skips it."""
    runs: dict[Axis, list[Run]] = {}
    for extent, stride, weight in weighted(leaves):
        if extent != 1 and stride != 0 and (term := locate(stride)):
            runs.setdefault(term[0], []).append(Run(extent, term[1], weight))
    for along_axis in runs.values():
        along_axis.sort(key=lambda run: (0, run.step) if isinstance(run.step, int) else (1, 0))
    return runs


def for_each_axis(profile: Shape, build: Callable[[Axis], Layout], axis: Axis = ()) -> Layout:
    """One layout for each leaf of `profile`, nested like it."""
    if not isinstance(profile, tuple):
        return build(axis)
    return make_layout(for_each_axis(entry, build, (*axis, index)) for index, entry in enumerate(profile))
