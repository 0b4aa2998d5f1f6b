"""The run-time values of a problem: their names, their order in a call, and their shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.problem import ALIGNMENT_BYTES, SCALE_BLOCK, Grouping, Major, Problem

B_SLOTS = ("b", "b_up")  # one for each plane
OUT_SLOTS = ("out", "out2")  # one for each output of the epilogue; both have the problem's `out_dtype`
WORKSPACE = "workspace"


class Strides(NamedTuple):
    """In elements. A broadcast axis has stride 0; the stride of an axis of extent 1 means nothing."""

    batch: int
    row: int
    col: int


Placement = Mapping[str, Strides]  # the strides of every tensor of a call, by slot


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor seen as (batch, rows, columns), with the strides of a typical call."""

    dtype: DType
    shape: tuple[int, int, int]
    strides: Strides

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.bytes


def input_slot(index: int) -> str:
    return f"in{index}"


def operands(problem: Problem) -> dict[str, Operand | None]:
    """Every slot, in the order in which a call passes them. A number passed by value is None."""
    p = problem
    a_batch = p.batch if p.grouping is Grouping.NONE else 1
    b_batch = 1 if p.grouping is Grouping.K else p.batch
    out_batch = 1 if p.grouping is Grouping.M else p.batch
    slots: dict[str, Operand | None] = {"a": _matrix(p.dtype, (a_batch, p.m, p.k), p.a_major is Major.K, p.a_aligned)}
    b = _matrix(p.b_dtype, (b_batch, p.k, p.n), p.b_major is Major.N, p.b_aligned)
    slots |= dict.fromkeys(B_SLOTS[: p.planes], b)
    out = _matrix(p.out_dtype, (out_batch, p.m, p.n), True, p.out_aligned)
    slots |= dict.fromkeys(OUT_SLOTS[: p.epilogue.outputs], out)
    if p.block_scaled:
        k_blocks, n_blocks = -(-p.k // SCALE_BLOCK), -(-p.n // SCALE_BLOCK)
        slots["scale_a"] = _matrix(DType.FP32, (a_batch, p.m, k_blocks), row_major=False)
        slots["scale_b"] = _matrix(DType.FP32, (b_batch, k_blocks, n_blocks), row_major=False)
    if p.grouping is not Grouping.NONE:
        slots["offsets"] = _matrix(DType.INT32, (1, 1, p.batch))  # cumulative ends, contiguous
    for index, given in enumerate(p.epilogue.inputs):
        shape = (p.batch if given.batched else 1, p.m if given.kind.has_rows else 1, p.n if given.kind.has_cols else 1)
        slots[input_slot(index)] = None if given.kind is InputKind.NUMBER else _matrix(given.dtype, shape)
    return slots


def typical_placement(problem: Problem) -> Placement:
    return {slot: operand.strides for slot, operand in operands(problem).items() if operand}


def _matrix(dtype: DType, shape: tuple[int, int, int], row_major: bool = True, aligned: bool | None = None) -> Operand:
    """Dense, but for the least padding that makes it as aligned or unaligned as asked."""
    batch, rows, cols = shape
    pitch, lines = (cols, rows) if row_major else (rows, cols)
    vector = ALIGNMENT_BYTES // dtype.bytes
    if aligned:
        pitch += -pitch % vector
    elif aligned is False and pitch % vector == 0:
        pitch += 1
    row, col = (pitch, 1) if row_major else (1, pitch)
    return Operand(dtype, shape, Strides(pitch * lines if batch > 1 else 0, row, col))
