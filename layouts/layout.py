"""`Layout`: a function from coordinates to offsets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilewright.layouts.errors import LayoutError, ModeError
from tilewright.layouts.scalars import Scalar, as_scalar
from tilewright.layouts.strides import F2, Stride, Vector, as_stride

Shape: TypeAlias = Any  # a positive Scalar, or a tuple of shapes
Coordinate: TypeAlias = Any  # a Scalar, a Vector, or a tuple of coordinates
Leaf: TypeAlias = tuple[Scalar, Stride]  # an extent and its stride


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Layout:
    """The function `shape:stride`. One stride given for a tuple of extents starts a dense run."""

    shape: Shape
    stride: Stride
    leaves: tuple[Leaf, ...] = field(compare=False)

    def __init__(self, shape: Shape, stride: Stride = 1) -> None:
        leaves: list[Leaf] = []
        shape, stride = _checked(shape, stride, leaves)
        kinds = {type(step) for _, step in leaves if step != 0}
        if F2 in kinds and len(kinds) > 1:
            raise LayoutError(f"Expected all strides to be XOR strides or none of them, got {to_text(stride)}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)
        object.__setattr__(self, "leaves", tuple(leaves))

    def __call__(self, *coordinate: Coordinate) -> Any:
        """The offset of an index, of a vector, or of one entry for each mode."""
        point = coordinate[0] if len(coordinate) == 1 else coordinate
        if isinstance(point, tuple | Vector):
            offset = sum(mode(entry) for mode, entry in zip(self, entries(point, self.shape), strict=True))
        else:
            offset = _offset(as_scalar(point, "a coordinate", least=0), self.leaves)
        return offset if type(offset) is int else as_stride(offset)

    def __len__(self) -> int:
        return len(modes(self.shape))

    def __iter__(self) -> Iterator["Layout"]:
        return map(Layout, self.shape, self.stride) if isinstance(self.shape, tuple) else iter((self,))

    def __getitem__(self, index: int) -> "Layout":
        try:
            return Layout(modes(self.shape)[index], modes(self.stride)[index])
        except (IndexError, TypeError):
            raise ModeError(f"Expected a mode of {self}, from 0 to {len(self) - 1}, got {index!r}.") from None

    def __repr__(self) -> str:
        return f"{to_text(self.shape)}:{to_text(self.stride)}"

    def _complement(self, extend: Shape = None) -> "Layout":
        from tilewright.layouts.complements import complement  # which imports this module

        return complement(self, extend)


def make_layout(layouts: Iterable[Layout]) -> Layout:
    """The layout that has each of `layouts` as one mode."""
    parts = [expect_layout(part) for part in layouts]
    return Layout(tuple([part.shape for part in parts]), tuple([part.stride for part in parts]))


def expect_layout(value: object) -> Layout:
    if not isinstance(value, Layout):
        raise LayoutError(f"Expected a layout, got {to_text(value)}.")
    return value


def flat_parts(leaves: Sequence[Leaf]) -> tuple[Shape, Stride]:
    """The shape and stride of a row of leaves: a lone leaf is bare, and no leaves is `1:0`."""
    if len(leaves) > 1:
        extents, strides = zip(*leaves, strict=True)
        return extents, strides
    return leaves[0] if leaves else (1, 0)


def flat_layout(leaves: Sequence[Leaf]) -> Layout:
    return Layout(*flat_parts(leaves))


def modes(value: Any) -> tuple[Any, ...]:
    """The top-level entries of a nested value. A bare leaf has one, itself."""
    return value if isinstance(value, tuple) else (value,)


def entries(point: tuple[Coordinate, ...] | Vector, shape: Shape) -> tuple[Coordinate, ...]:
    """What a tuple or a vector hands to each mode of `shape`."""
    count = len(modes(shape))
    given = point if isinstance(point, tuple) else point.components + (0,) * (count - len(point.components))
    if len(given) != count:
        raise LayoutError(f"Expected a coordinate for the {count} modes of {to_text(shape)}, got {to_text(point)}.")
    return given


def to_text(value: object) -> str:
    """Any value of the algebra, in its notation."""
    if not isinstance(value, tuple):
        return "_" if value is None else str(value).replace(" ", "")
    inside = ",".join(map(to_text, value))
    return f"<{inside}>" if any(entry is None or isinstance(entry, Layout) for entry in value) else f"({inside})"


def _checked(shape: Shape, stride: Stride, leaves: list[Leaf]) -> tuple[Shape, Stride]:
    """The shape and stride in canonical form, with dense runs spelled out. Appends their leaves to `leaves`."""
    if not isinstance(shape, tuple):
        if type(shape) is not int or shape < 1:
            shape = as_scalar(shape, "an extent", least=1)
        if type(stride) is not int or stride < 0:
            if isinstance(stride, tuple):
                raise LayoutError(f"Expected one stride for the extent {shape}, got {to_text(stride)}.")
            stride = as_stride(stride)
        leaves.append((shape, stride))
        return shape, stride
    if not isinstance(stride, tuple):
        parts = _dense_run(shape, as_stride(stride), leaves)
    elif len(shape) == len(stride):
        parts = [_checked(mode, step, leaves) for mode, step in zip(shape, stride, strict=True)]
    else:
        raise LayoutError(f"Expected a stride nested like the shape {to_text(shape)}, got {to_text(stride)}.")
    shapes, strides = zip(*parts, strict=True) if parts else ((), ())
    return shapes, strides


def _dense_run(shape: tuple[Shape, ...], stride: Stride, leaves: list[Leaf]) -> list[tuple[Shape, Stride]]:
    parts = []
    for mode in shape:
        first = len(leaves)
        parts.append(_checked(mode, stride, leaves))
        for extent, _ in leaves[first:]:
            stride = stride * extent
    return parts


def _offset(index: Scalar, leaves: Sequence[Leaf]) -> Stride:
    offset = 0
    for extent, stride in leaves[:-1]:
        offset += stride * (index % extent)
        index //= extent
    return offset + leaves[-1][1] * index if leaves else 0
