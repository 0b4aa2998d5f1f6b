"""Where a product's elements lie in the tensors that are computed from it, through any reshapes and permutations."""

from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, Self

from torch.fx import Node

from tilewright.operators.compiler.nodes import aten, same, same_shape, source, value


class Frame(NamedTuple):
    """Walking this shape's `axes`, outermost first, meets the product's elements row by row."""

    shape: tuple[Any, ...]
    axes: tuple[int, ...]  # those of extent 1 are left out

    @classmethod
    def plain(cls, shape: Any) -> Self:
        return cls(tuple(shape), tuple(axis for axis, extent in enumerate(shape) if not same(extent, 1)))

    @property
    def is_plain(self) -> bool:
        return list(self.axes) == sorted(self.axes)

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple(map(str, self.shape)), self.axes

    def extents(self, axes: tuple[int, ...]) -> list[Any]:
        return [self.shape[axis] for axis in axes]

    def is_filled_by(self, node: Node) -> bool:
        return same(value(node).numel(), prod(self.shape))

    def with_rank(self, rank: int) -> "Frame":
        """With leading axes of extent 1 added or dropped."""
        added = rank - len(self.shape)
        return Frame((1,) * added + self.shape[max(-added, 0) :], tuple(axis + added for axis in self.axes))

    def after(self, view: Node) -> "Frame | None":
        """The frame of a view, if this is its source's."""
        if view.target is aten.permute.default:
            return Frame(tuple(value(view).shape), tuple(map(_permutation(view).index, self.axes)))
        return self._reshaped(value(view).shape)

    def before(self, view: Node) -> "Frame | None":
        """The inverse of `after`."""
        shape = value(source(view)).shape
        if view.target is aten.permute.default:
            return Frame(tuple(shape), tuple(_permutation(view)[axis] for axis in self.axes))
        return self._reshaped(shape)

    def _reshaped(self, shape: Any) -> "Frame | None":
        plain, in_order = Frame.plain(shape), tuple(sorted(self.axes))
        if self.is_plain:
            return plain
        if not same_shape(self.extents(in_order), plain.extents(plain.axes)):
            return None
        return Frame(plain.shape, tuple(plain.axes[in_order.index(axis)] for axis in self.axes))

    def split(self, n: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The axes of the rows and those of the `n` columns. None if one axis spans both."""
        for place in reversed(range(len(self.axes))):
            if same(prod(self.extents(self.axes[place:])), n):
                return self.axes[:place], self.axes[place:]
        return None

    def is_dense(self, node: Node, axes: tuple[int, ...], innermost: bool = True) -> bool:
        """Whether one stride walks these axes of a tensor of this shape. If they are the innermost, it must be 1."""
        strides = value(node).stride()
        nested = all(same(strides[outer], strides[inner] * self.shape[inner]) for outer, inner in pairwise(axes))
        return nested and (not innermost or not axes or same(strides[axes[-1]], 1))


def _permutation(view: Node) -> list[int]:
    dims: Any = view.args[1]
    return [dim % len(dims) for dim in dims]
