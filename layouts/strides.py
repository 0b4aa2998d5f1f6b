"""The strides that are not scalars: basis vectors, and integers that add by XOR."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.layouts.errors import LayoutError
from tilewright.layouts.scalars import Scalar, as_scalar

Stride: TypeAlias = Any  # Scalar | Vector | F2, or a tuple of strides
Axis: TypeAlias = tuple[int, ...]  # outermost first; () is the one axis of an integer stride

MAX_AXES = 256  # a vector stores every component up to its highest


@functools.total_ordering
@dataclass(frozen=True, slots=True)
class Vector:
    """A sum of scaled basis vectors, made with `E`. It is never zero: the zero vector is the integer 0."""

    components: tuple[Stride, ...]

    def __add__(self, other: Stride) -> Stride:
        return _vector([mine + theirs for mine, theirs in self._paired_with(other)])

    def __mul__(self, factor: Scalar) -> Stride:
        if type(factor) is not int:
            factor = as_scalar(factor, "the factor of a vector")
        return _vector([component * factor for component in self.components])

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Stride) -> bool:
        for mine, theirs in reversed(self._paired_with(other)):
            if mine != theirs:
                return bool(mine < theirs)
        return False

    def __repr__(self) -> str:
        return "+".join(_term_text(axis, factor) for axis, factor in terms(self))

    def _paired_with(self, other: Stride) -> list[tuple[Stride, Stride]]:
        if not isinstance(other, Vector) and other != 0:
            raise LayoutError(f"Expected a vector or 0 to add to or compare with the vector {self}, got {other!r}.")
        theirs = other.components if isinstance(other, Vector) else ()
        return list(itertools.zip_longest(self.components, theirs, fillvalue=0))


class F2(int):
    """A stride that adds by XOR and scales without carries. It equals the integer that it was made from."""

    __slots__ = ()

    def __new__(cls, bits: int) -> "F2":
        if not isinstance(bits, int) or bits < 0:
            raise LayoutError(f"Expected an F2 stride to be an integer of at least 0, got {bits!r}.")
        return super().__new__(cls, bits)

    def __add__(self, other: int) -> "F2":
        return F2(self ^ F2(other))

    def __mul__(self, factor: int) -> "F2":
        factor, product = F2(factor), 0
        for bit in range(factor.bit_length()):
            if factor >> bit & 1:
                product ^= self << bit
        return F2(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"F{int(self)}" if self else "0"


def E(*axis: int) -> Stride:
    """The unit vector on an axis: `E(i, j)` lies on sub-axis `j` of axis `i`, and `E()` is 1."""
    return on_axis(1, axis)


def on_axis(value: Stride, axis: Axis) -> Stride:
    """`value * E(*axis)`, where `value` may be a vector itself."""
    for index in reversed(axis):
        if type(index) is not int or not 0 <= index < MAX_AXES:
            raise LayoutError(f"Expected an axis from 0 to {MAX_AXES - 1}, got {index!r}.")
        if isinstance(value, F2):
            raise LayoutError(f"Expected an integer to put on axis {index}, got the XOR stride {value}.")
        value = _vector([0] * index + [value])
    return value


def terms(stride: Stride, axis: Axis = ()) -> Iterator[tuple[Axis, Scalar]]:
    """Each axis on which `stride` is not zero, with its factor there."""
    if isinstance(stride, Vector):
        for index, component in enumerate(stride.components):
            yield from terms(component, (*axis, index))
    elif stride != 0:
        yield axis, stride


def only_term(stride: Stride, operation: str) -> tuple[Axis, Scalar]:
    """The axis and the factor of a non-zero stride, for an operation that can take neither a sum nor XOR."""
    if type(stride) is int:
        return (), stride
    first, *others = terms(stride)
    if others or isinstance(stride, F2):
        raise LayoutError(f"{operation} needs each stride to be an integer or to lie on one axis, got {stride}.")
    return first


def as_stride(value: Any) -> Stride:
    """`value` checked as one leaf's stride, with a zero of any kind as 0."""
    if isinstance(value, F2):
        return value or 0
    if isinstance(value, Vector):
        for _, factor in terms(value):
            if type(factor) is not int or factor < 0:
                as_scalar(factor, "a stride", least=0)
        return value
    return as_scalar(value, "a stride", least=0)


def _vector(components: list[Stride]) -> Stride:
    while components and components[-1] == 0:
        components.pop()
    if not components:
        return 0
    return Vector(tuple([part if type(part) in (int, Vector) else as_scalar(part) for part in components]))


def _term_text(axis: Axis, factor: Scalar) -> str:
    text = f"({factor})" if getattr(factor, "is_Add", False) else str(factor)
    return "@".join([text, *map(str, reversed(axis))])
