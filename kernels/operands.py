"""A problem's operands as data: the role of each, its format, and the axes that it varies along."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import Any, NamedTuple

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.problem import ALIGNMENT_BYTES, SCALE_BLOCK, Grouping, Major, Problem
from tilewright.kernels.weight_format import padded_rows

B_SLOTS = ("b", "b_up")  # one for each product of a dual GEMM
OUT_SLOTS = ("out", "out2")  # one for each output of the epilogue; both have the problem's `out_dtype`
WORKSPACE = "workspace"


class Role(StrEnum):
    A = "a"
    B = "b"
    OUT = "out"
    SCALE_A = "scale_a"  # by block. Scales per tensor, row or column are inputs of the epilogue
    SCALE_B = "scale_b"
    OFFSETS = "offsets"  # each group's cumulative end, contiguous
    INPUT = "input"  # of the epilogue


class Axis(NamedTuple):
    """An axis of the problem, along which an operand has one element for each `block`."""

    extent: str  # the name of a field of `Problem`
    block: int = 1

    def elements(self, extent: Any) -> Any:
        return (extent + self.block - 1) // self.block


BATCH, M, N, K = map(Axis, ("batch", "m", "n", "k"))

# The axes of an operand's rows and columns. An input of the epilogue may lack either.
MATRIX_AXES: dict[Role, tuple[Axis | None, Axis]] = {
    Role.A: (M, K),
    Role.B: (K, N),
    Role.OUT: (M, N),
    Role.SCALE_A: (M, Axis("k", SCALE_BLOCK)),
    Role.SCALE_B: (Axis("k", SCALE_BLOCK), Axis("n", SCALE_BLOCK)),
    Role.OFFSETS: (None, BATCH),
    Role.INPUT: (M, N),
}
FIXED_DTYPES = {Role.SCALE_A: DType.FP32, Role.SCALE_B: DType.FP32, Role.OFFSETS: DType.INT32}
# Groups cut an axis of these operands, so they have no batch of their own.
_CUT_BY = {
    Grouping.NONE: (),
    Grouping.M: (Role.A, Role.SCALE_A, Role.OUT),
    Grouping.K: (Role.A, Role.SCALE_A, Role.B, Role.SCALE_B),
}


class Strides(NamedTuple):
    """In elements. A broadcast axis has stride 0; the stride of an axis of extent 1 means nothing."""

    batch: int
    row: int
    col: int


Placement = Mapping[str, Strides]  # the strides of every tensor of a call, by slot


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor seen as (batch, rows, columns), with the strides of a typical call."""

    role: Role
    dtype: DType
    axes: tuple[Axis | None, ...]  # None where it is constant
    shape: tuple[int, int, int]
    strides: Strides

    @property
    def bytes(self) -> int:
        return self.dtype.size_bytes(prod(self.shape))


def slot_of(role: Role, index: int = 0) -> str:
    """The name by which a plan knows the `index`-th operand of a role."""
    if role is Role.INPUT:
        return input_slot(index)
    return B_SLOTS[index] if role is Role.B else OUT_SLOTS[index] if role is Role.OUT else role.value


def input_slot(index: int) -> str:
    return f"in{index}"


def operands(problem: Problem) -> dict[str, TensorSpec | None]:
    """Every slot, in the order in which a launch takes them. A number passed by value is None."""
    p = problem
    specs: dict[str, TensorSpec | None] = {"a": _spec(p, Role.A, p.dtype, p.a_major is Major.K, p.a_aligned)}
    b = _packed_spec(p) if p.weight_format else _spec(p, Role.B, p.b_dtype, p.b_major is Major.N, p.b_aligned)
    specs |= dict.fromkeys(B_SLOTS[: p.planes], b)
    specs |= dict.fromkeys(OUT_SLOTS[: p.epilogue.outputs], _spec(p, Role.OUT, p.out_dtype, True, p.out_aligned))
    for role in (Role.SCALE_A, Role.SCALE_B) if p.block_scaled else ():
        specs[role.value] = _spec(p, role, FIXED_DTYPES[role], row_major=False)
    if p.grouping is not Grouping.NONE:
        specs["offsets"] = _spec(p, Role.OFFSETS, FIXED_DTYPES[Role.OFFSETS], varies=(False, True, True))
    for index, given in enumerate(p.epilogue.inputs):
        varies = (given.batched, given.kind.has_rows, given.kind.has_cols)
        is_number = given.kind is InputKind.NUMBER
        specs[input_slot(index)] = None if is_number else _spec(p, Role.INPUT, given.dtype, varies=varies)
    return specs


def typical_placement(problem: Problem) -> Placement:
    return {slot: spec.strides for slot, spec in operands(problem).items() if spec}


def _packed_spec(p: Problem) -> TensorSpec:
    """A quantised weight, as the bytes that `formats.packing` makes of it: a column for each of N."""
    assert p.weight_format
    rows, cols = p.weight_format.row_bytes(p.k), padded_rows(p.n)
    strides = Strides(rows * cols * (p.batch > 1), 1, rows)
    return TensorSpec(Role.B, DType.INT8, (BATCH, K, N), (p.batch, rows, cols), strides)


def _spec(
    problem: Problem,
    role: Role,
    dtype: DType,
    row_major: bool = True,
    aligned: bool | None = None,
    varies: tuple[bool, bool, bool] = (True, True, True),
) -> TensorSpec:
    """Dense, but for the least padding that makes it as aligned or unaligned as asked."""
    possible = (None if role in _CUT_BY[problem.grouping] else BATCH, *MATRIX_AXES[role])
    axes = tuple([axis if kept else None for axis, kept in zip(possible, varies, strict=True)])
    batch, rows, cols = [axis.elements(getattr(problem, axis.extent)) if axis else 1 for axis in axes]
    pitch, lines = (cols, rows) if row_major else (rows, cols)
    vector = ALIGNMENT_BYTES * 8 // dtype.bits
    if aligned:
        pitch += -pitch % vector
    elif aligned is False and pitch % vector == 0:
        pitch += 1
    row, col = (pitch, 1) if row_major else (1, pitch)
    return TensorSpec(role, dtype, axes, (batch, rows, cols), Strides(pitch * lines if batch > 1 else 0, row, col))
