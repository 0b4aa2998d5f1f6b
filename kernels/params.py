"""A kernel's parameters, each declared once: the declarations generate the struct `Params`, and fill it for a call."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from tilewright.kernels.plan import FIELD_BYTES, Address, Field, Int64, TensorMap
from tilewright.kernels.views import MatrixView

C = TypeVar("C")  # what a kernel's parameters take their values from
Whole = TypeVar("Whole")


class ParamType(NamedTuple):
    spelling: str  # in device code
    bytes: int
    alignment: int
    fields: Callable[[Any], Sequence[Field]]  # of a value
    extent: str = ""  # of an array, in brackets

    def array(self, length: int) -> "ParamType":
        def fields(values: Iterable[Any]) -> list[Field]:
            return [field for value in values for field in self.fields(value)]

        return ParamType(self.spelling, self.bytes * length, self.alignment, fields, f"[{length}]")


def fast_divmod(divisor: int) -> tuple[int, int, int]:
    """A `FastDivmod`, exact for dividends below 2^31."""
    shift = (divisor - 1).bit_length()
    return divisor, 2**32 * (2**shift - divisor) // divisor + 1, shift


def pointer(element: str) -> ParamType:
    """Its value is an `Address`, or None."""
    return ParamType(f"{element}*", 8, 8, lambda address: (address or Int64(0),))


def matrix(element: str) -> ParamType:
    """Its value is a `MatrixView`, or None."""

    def fields(view: MatrixView | None) -> tuple[Field, ...]:
        return (view.address, *map(Int64, view.strides)) if view else (Int64(0),) * 4

    return ParamType(f"Matrix<{element}>", 32, 8, fields)


INT = ParamType("int", 4, 4, lambda value: (int(value),))
FAST_DIVMOD = ParamType("FastDivmod", 12, 4, lambda divisor: fast_divmod(int(divisor)))
PARTITION = ParamType("Partition", 8, 4, lambda pair: divmod(int(pair[0]), int(pair[1])))  # a length, and its parts
_MAP_BYTES = FIELD_BYTES[TensorMap]
TENSOR_MAP = ParamType("TensorMap", _MAP_BYTES, 64, lambda it: (it,) if it else (Int64(0),) * (_MAP_BYTES // 8))


class Param(NamedTuple, Generic[C]):
    name: str
    type: ParamType
    value: Callable[[C], Any]

    def of(self, part: Callable[[Whole], C]) -> "Param[Whole]":
        """For a kernel whose values come from something larger."""
        return Param(self.name, self.type, lambda whole: self.value(part(whole)))


def slot_param(slot: str, element: str) -> Param[Any]:
    """A pointer to the call's tensor of this name."""
    return Param(slot, pointer(element), lambda _: Address(slot))


def int_param(name: str) -> Param[Any]:
    """The call's attribute of this name."""
    return Param(name, INT, attrgetter(name))


class Params(Generic[C]):
    """The most aligned members come first, so that the struct has no gaps."""

    def __init__(self, params: Iterable[Param[C]]) -> None:
        self._params = sorted(params, key=lambda param: -param.type.alignment)

    def source(self) -> str:
        members, checks, offset = [], [], 0
        for name, (spelling, size, _, _, extent), _ in self._params:
            members.append(f"  {spelling} {name}{extent};\n")
            checks.append(
                f"static_assert(OFFSET_OF(Params, {name}) == {offset} && sizeof(Params::{name}) == {size});\n"
            )
            offset += size
        return f"struct Params {{\n{''.join(members)}}};\n{''.join(checks)}"

    def fields(self, call: C) -> tuple[Field, ...]:
        fields: list[Field] = []
        for name, param_type, value in self._params:
            own = param_type.fields(value(call))
            assert sum([FIELD_BYTES[type(field)] for field in own]) == param_type.bytes, name
            fields += own
        return tuple(fields)
