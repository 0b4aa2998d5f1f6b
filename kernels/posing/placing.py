"""Operands of any rank and strides, seen as one batch of matrices."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import NUMBER, Input, InputKind, Program
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS, Placement, Strides, input_slot
from tilewright.kernels.posing.shapes import Shape, grouping_of, result_shape
from tilewright.kernels.posing.terms import INPUT, Operands
from tilewright.kernels.posing.views import View
from tilewright.kernels.problem import ALIGNMENT_BYTES, MAX_EXTENT, Grouping, Major, Precision, Problem

_ROWS_ARE_NOT_M = (*B_SLOTS, "scale_b", "offsets")
_HAVE_ROWS = (f"{INPUT}c", f"{INPUT}scale_a")  # even when M is 1, so that their problem is the same for every M
_KINDS = {
    (False, False): InputKind.ELEMENT,
    (False, True): InputKind.ROW,
    (True, False): InputKind.COLUMN,
    (True, True): InputKind.MATRIX,
}


class Axis(NamedTuple):
    extent: int
    strides: dict[str, int]  # by slot


@dataclass(frozen=True, slots=True)
class Posed:
    problem: Problem
    placement: Placement
    shape: Shape  # of the result
    slots: tuple[str, ...]  # of the operands, in their order
    loops: tuple[Axis, ...]  # batch axes that no one stride describes: the problem is run for each place in them

    @property
    def launches(self) -> int:
        return prod(axis.extent for axis in self.loops)


def pose(formula: str, operands: Operands, out_dtype: DType, fast_accum: bool = False, tf32: bool = False) -> Posed:
    """`operands` holds views and numbers. Outputs that it lacks are taken to be dense."""
    shape, grouping, program = result_shape(operands), grouping_of(operands), Program.parse(formula)
    if 0 in shape:
        raise UnsupportedError(f"The result, of shape {shape}, is empty.")
    input_names = [name for name in operands if name.startswith(INPUT)]
    slots = tuple(input_slot(input_names.index(name)) if name in input_names else name for name in operands)
    outs = OUT_SLOTS[: program.outputs]
    views = dict.fromkeys(outs, View.dense(out_dtype, *shape))
    views |= {slot: value for slot, value in zip(slots, operands.values(), strict=True) if isinstance(value, View)}

    batch_shape = shape[:-2] if grouping is Grouping.NONE else operands["offsets"].shape
    strides = {slot: view.broadcast_strides(len(batch_shape) + 2) for slot, view in views.items()}
    axes = [Axis(extent, {slot: strides[slot][place] for slot in views}) for place, extent in enumerate(batch_shape)]
    axes = [axis for axis in axes if axis.extent > 1]
    rows = Axis(shape[-2], {slot: 0 if slot in _ROWS_ARE_NOT_M else strides[slot][-2] for slot in views})
    while grouping is Grouping.NONE and axes and (folded := _folded(axes[-1], rows)):
        rows, axes = folded, axes[:-1]
    *loops, batch = sorted(_merged(axes), key=lambda axis: axis.extent) or [Axis(1, dict.fromkeys(views, 0))]

    m, n, k = rows.extent, shape[-1], views["a"].shape[-1]
    placement = {
        slot: Strides(batch.strides[slot], own[-2] if slot in _ROWS_ARE_NOT_M else rows.strides[slot], own[-1])
        for slot, own in strides.items()
    }
    planes = B_SLOTS[: program.accumulators]
    extents = {"a": (m, k)} | dict.fromkeys(planes, (k, n)) | dict.fromkeys(outs, (m, n))
    placement |= {slot: _densified(placement[slot], *sides) for slot, sides in extents.items()}

    def is_aligned(slot: str, row_major: bool) -> bool:
        step, row, col = placement[slot]
        along, pitch, line = (col, row, extents[slot][1]) if row_major else (row, col, extents[slot][0])
        moves = (pitch, step, *(loop.strides[slot] for loop in loops), line if slot in outs else 0)
        offsets_bytes = (views[slot].address, *(move * views[slot].dtype.bytes for move in moves))
        return along == 1 and pitch >= line and not any(offset % ALIGNMENT_BYTES for offset in offsets_bytes)

    def described(index: int) -> Input:
        slot = input_slot(index)
        if slot not in views:
            return NUMBER
        step, row, col = placement[slot]
        has_rows = row != 0 or (m == 1 and input_names[index] in _HAVE_ROWS and len(views[slot].shape) > 1)
        return Input(_KINDS[has_rows, col != 0], views[slot].dtype, step != 0)

    a, b, dtype = placement["a"], placement["b"], views["a"].dtype
    a_major = Major.M if a.row == 1 and a.col != 1 else Major.K
    b_major = Major.N if b.col == 1 and b.row != 1 else Major.K
    problem = Problem(
        *(m, n, k, batch.extent, dtype, views["b"].dtype, out_dtype, a_major, b_major),
        a_aligned=is_aligned("a", a_major is Major.K),
        b_aligned=all(is_aligned(slot, b_major is Major.N) for slot in planes),
        out_aligned=all(is_aligned(slot, True) for slot in outs),
        precision=_precision(dtype, fast_accum, tf32),
        block_scaled="scale_a" in views,
        grouping=grouping,
        epilogue=_with_inputs(program, tuple(map(described, range(len(input_names))))),
    )
    return Posed(problem, placement, shape, slots, tuple(loops))


def _folded(axis: Axis, rows: Axis) -> Axis | None:
    """A batch that shares its B is just more rows."""
    return None if any(axis.strides.get(slot) for slot in _ROWS_ARE_NOT_M) else _joined(axis, rows)


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """The two as one axis, if every operand's strides allow it."""
    if inner.extent == 1:
        return outer
    extent = outer.extent * inner.extent
    nested = all(outer.strides[slot] == stride * inner.extent for slot, stride in inner.strides.items())
    return Axis(extent, inner.strides) if nested and extent <= MAX_EXTENT else None


def _merged(axes: list[Axis]) -> list[Axis]:
    merged = axes[:1]
    for axis in axes[1:]:
        joined = _joined(merged[-1], axis)
        merged[-1:] = [joined] if joined else [merged[-1], axis]
    return merged


def _densified(strides: Strides, rows: int, cols: int) -> Strides:
    """An axis of one element gets the stride that it would have in a dense matrix."""
    if rows == cols == 1:
        return strides._replace(row=1, col=1)
    if rows == 1:
        return strides._replace(row=cols * strides.col)
    return strides._replace(col=rows * strides.row) if cols == 1 else strides


def _precision(dtype: DType, fast_accum: bool, tf32: bool) -> Precision:
    if dtype.is_fp8 and fast_accum:
        return Precision.FAST_ACCUM
    return Precision.TF32 if dtype is DType.FP32 and tf32 else Precision.FULL


@lru_cache(maxsize=1024)
def _with_inputs(program: Program, inputs: tuple[Input, ...]) -> Program:
    return replace(program, inputs=inputs)
