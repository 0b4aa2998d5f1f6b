"""Questions about shapes and their nesting. Each takes a layout as readily as a shape."""

import math
from typing import Any

from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Coordinate, Layout, Shape, entries, expect_layout, modes
from tilewright.layouts.scalars import Scalar, as_scalar
from tilewright.layouts.strides import F2, Axis, Stride, Vector, terms


def shape(value: Any) -> Shape:
    """The shape of a layout, of a tiler, or of a shape."""
    if isinstance(value, Layout):
        return value.shape
    return tuple(map(shape, value)) if isinstance(value, tuple) else value


def stride(layout: Layout) -> Stride:
    return expect_layout(layout).stride


def size(value: Any) -> Scalar:
    """The product of the extents."""
    if isinstance(value, Layout):
        return math.prod([extent for extent, _ in value.leaves])
    return math.prod(map(size, value)) if isinstance(value, tuple) else as_scalar(value, "an extent", least=1)


def rank(value: Any) -> int:
    """The number of modes."""
    return len(modes(shape(value)))


def depth(value: Any) -> int:
    """How deep the tuples nest: 0 for a leaf."""
    value = shape(value)
    return 1 + max(map(depth, value), default=0) if isinstance(value, tuple) else 0


def cosize(layout: Layout) -> Scalar:
    """The largest offset plus 1; with basis strides, the product of that over the axes."""
    if any(isinstance(step, F2) for _, step in expect_layout(layout).leaves):
        raise LayoutError(f"cosize needs strides that add as integers, got {layout}.")
    largest = sum(step * (extent - 1) for extent, step in layout.leaves)
    return as_scalar(math.prod(reach + 1 for _, reach in terms(largest)))


def coprofile(layout: Layout) -> Shape:
    """The nesting of the layout's values. Its leaves carry no meaning."""

    def nest(axes: set[Axis]) -> Shape:
        if axes <= {()}:
            return 1
        if () in axes:
            raise LayoutError(f"Expected strides that can be added, got integers and vectors on one axis of {layout}.")
        return tuple(nest({axis[1:] for axis in axes if axis[0] == index}) for index in range(max(axes)[0] + 1))

    if not any(type(step) is Vector for _, step in expect_layout(layout).leaves):
        return 1
    return nest({axis for _, step in layout.leaves for axis, _ in terms(step)})


def congruent(a: Any, b: Any) -> bool:
    """Whether `a` and `b` nest alike."""
    return weakly_congruent(a, b) and weakly_congruent(b, a)


def weakly_congruent(a: Any, b: Any) -> bool:
    """Whether `b` nests like `a`, except that it may split the leaves of `a` further."""
    a, b = shape(a), shape(b)
    return not isinstance(a, tuple) or (_same_length(a, b) and all(map(weakly_congruent, a, b)))


def compatible(a: Any, b: Any) -> bool:
    """Whether `b` is `a` with its extents split further, so that each coordinate of `a` is one of `b`."""
    a, b = shape(a), shape(b)
    return _same_length(a, b) and all(map(compatible, a, b)) if isinstance(a, tuple) else bool(a == size(b))


def idx2crd(index: Coordinate, shape: Shape) -> Coordinate:
    """The digits of `index`, nested like `shape`. The first is fastest, and the last never wraps."""
    if isinstance(shape, Layout):
        shape = shape.shape
    if isinstance(index, tuple | Vector):
        digits = tuple(map(idx2crd, entries(index, shape), modes(shape)))
        return digits if isinstance(shape, tuple) else digits[0]
    index = as_scalar(index, "a coordinate", least=0)
    if not isinstance(shape, tuple):
        return index
    per_mode = []
    for extent in map(size, shape[:-1]):
        per_mode.append(index % extent)
        index //= extent
    return tuple(map(idx2crd, [*per_mode, index], shape))


def crd2idx(coordinate: Coordinate, shape: Shape) -> Scalar:
    """The index that `idx2crd` turns into `coordinate`."""
    return Layout(shape.shape if isinstance(shape, Layout) else shape)(coordinate)


def _same_length(a: tuple[Any, ...], b: Any) -> bool:
    return isinstance(b, tuple) and len(a) == len(b)
