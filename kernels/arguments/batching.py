"""Operands of any rank and strides, seen as one batch of matrices: the call's problem, and each operand's strides."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.shapes import Shape, result_shape
from tilewright.kernels.arguments.views import View
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import NUMBER, Input, InputKind, Program
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.operands import MATRIX_AXES, OUT_SLOTS, M, Placement, Role, Strides
from tilewright.kernels.problem import ALIGNMENT_BYTES, MAX_EXTENT, Grouping, Major, Precision, Problem

_VARY_ALONG_M = ("c", "scale_a")  # even when M is 1, so that their problem is the same for every M
_KINDS = {
    (False, False): InputKind.ELEMENT,
    (False, True): InputKind.ROW,
    (True, False): InputKind.COLUMN,
    (True, True): InputKind.MATRIX,
}


class Mode(NamedTuple):
    """An axis of the result, with each operand's stride along it."""

    extent: int
    strides: dict[str, int]  # by slot


@dataclass(frozen=True, slots=True)
class BatchedProblem:
    problem: Problem
    placement: Placement
    loops: tuple[Mode, ...]  # batch axes that no one stride describes: the problem is run for each place in them

    @property
    def launches(self) -> int:
        return prod(mode.extent for mode in self.loops)


def default_out_dtype(dtype: DType, args: GemmArgs) -> DType:
    return DType.BF16 if dtype is DType.INT8 and args.is_scaled else dtype.product


def make_problem(args: GemmArgs, tf32: bool = False, shape: Shape | None = None) -> BatchedProblem:
    """For views. `shape` is the result's, if it has been checked already. Outputs that the call lacks are dense."""
    shape, grouping, program = shape or result_shape(args), args.grouping, Program.parse(args.program)
    if 0 in shape:
        raise UnsupportedError(f"The result, of shape {shape}, is empty.")
    slots, dtype, out = args.slots(), args.a.dtype, args.first(Role.OUT)
    out_dtype = out.dtype if out else args.out_dtype or default_out_dtype(dtype, args)
    outs = OUT_SLOTS[: program.outputs]
    views = dict.fromkeys(outs, View.dense(out_dtype, *shape))
    views |= {slots[place]: view for place, view in args.tensors().items()}
    roles = dict.fromkeys(outs, Role.OUT) | dict(zip(slots, args.roles, strict=True))
    along_m = {slot for slot in views if MATRIX_AXES[roles[slot]][0] == M}

    batch_shape = shape[:-2] if grouping is Grouping.NONE else args.first(Role.OFFSETS).shape
    strides = {slot: view.broadcast_strides(len(batch_shape) + 2) for slot, view in views.items()}
    modes = [Mode(extent, {slot: strides[slot][place] for slot in views}) for place, extent in enumerate(batch_shape)]
    modes = [mode for mode in modes if mode.extent > 1]
    rows = Mode(shape[-2], {slot: strides[slot][-2] if slot in along_m else 0 for slot in views})
    while grouping is Grouping.NONE and modes and (folded := _folded(modes[-1], rows, along_m)):
        rows, modes = folded, modes[:-1]
    *loops, batch = sorted(_merged(modes), key=lambda mode: mode.extent) or [Mode(1, dict.fromkeys(views, 0))]

    m, n, k = rows.extent, shape[-1], args.a.shape[-1]
    sides = {Role.A: (m, k), Role.B: (k, n), Role.OUT: (m, n)}
    placement = {}
    for slot, own in strides.items():
        found = Strides(batch.strides[slot], rows.strides[slot] if slot in along_m else own[-2], own[-1])
        placement[slot] = _densified(found, *sides[roles[slot]]) if roles[slot] in sides else found

    def is_aligned(slot: str, row_major: bool) -> bool:
        (step, row, col), (height, width), view = placement[slot], sides[roles[slot]], views[slot]
        along, pitch, line = (col, row, width) if row_major else (row, col, height)
        moves = (pitch, step, *(loop.strides[slot] for loop in loops), line if slot in outs else 0)
        offsets_bits = (8 * view.address, *(move * view.dtype.bits for move in moves))
        return along == 1 and pitch >= line and not any(offset % (8 * ALIGNMENT_BYTES) for offset in offsets_bits)

    def described(place: int) -> Input:
        if (slot := slots[place]) not in views:
            return NUMBER
        step, row, col = placement[slot]
        varies_along_m = row != 0 or (m == 1 and args.names[place] in _VARY_ALONG_M and len(views[slot].shape) > 1)
        return Input(_KINDS[varies_along_m, col != 0], views[slot].dtype, step != 0)

    a, b = placement["a"], placement["b"]
    a_major = Major.M if a.row == 1 and a.col != 1 else Major.K
    b_major = Major.N if b.col == 1 and b.row != 1 else Major.K
    problem = Problem(
        *(m, n, k, batch.extent, dtype, args.b.dtype, out_dtype, a_major, b_major),
        a_aligned=is_aligned("a", a_major is Major.K),
        b_aligned=all(is_aligned(slots[place], b_major is Major.N) for place in args.places(Role.B)),
        out_aligned=all(is_aligned(slot, True) for slot in outs),
        precision=_precision(dtype, args.fast_accum, tf32),
        block_scaled=Role.SCALE_A in args.roles,
        grouping=grouping,
        epilogue=_with_inputs(program, tuple(map(described, args.places(Role.INPUT)))),
    )
    return BatchedProblem(problem, placement, tuple(loops))


def _folded(mode: Mode, rows: Mode, along_m: set[str]) -> Mode | None:
    """A batch that shares its B is just more rows."""
    return None if any(stride for slot, stride in mode.strides.items() if slot not in along_m) else _joined(mode, rows)


def _joined(outer: Mode, inner: Mode) -> Mode | None:
    """The two as one axis, if every operand's strides allow it."""
    if inner.extent == 1:
        return outer
    extent = outer.extent * inner.extent
    nested = all(outer.strides[slot] == stride * inner.extent for slot, stride in inner.strides.items())
    return Mode(extent, inner.strides) if nested and extent <= MAX_EXTENT else None


def _merged(modes: list[Mode]) -> list[Mode]:
    merged = modes[:1]
    for mode in modes[1:]:
        joined = _joined(merged[-1], mode)
        merged[-1:] = [joined] if joined else [merged[-1], mode]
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
