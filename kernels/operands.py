"""A problem's operands as data: the role of each, its format, and the axes that it varies along."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from math import prod
from typing import Any, NamedTuple, TypeVar

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.operations import PARTIAL_SUM_COLS, Reduction
from tilewright.kernels.epilogue.program import IDENTITY, MAX_OUTPUTS, InputKind
from tilewright.kernels.problem import ALIGNMENT_BYTES, SCALE_BLOCK, Grouping, Major, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.weight_format import padded_rows

B_SLOTS = ("b", "b_up")  # one for each product of a dual GEMM
OUT_SLOTS = ("out", *(f"out{number}" for number in range(2, MAX_OUTPUTS + 1)))  # one for each output of the epilogue
WORKSPACE = "workspace"

T = TypeVar("T")


class Role(StrEnum):
    A = "a"
    B = "b"
    OUT = "out"
    SCALE_A = "scale_a"  # by block. Scales per tensor, row or column are inputs of the epilogue
    SCALE_B = "scale_b"
    OFFSETS = "offsets"  # each group's cumulative end, contiguous
    GATHER_A = "gather_a"  # for each line along the axis that groups cut, the operand's line that it is; contiguous
    GATHER_B = "gather_b"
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
    Role.GATHER_A: (None, K),
    Role.GATHER_B: (None, K),
    Role.INPUT: (M, N),
}
TOTALLED_AXES = (M, Axis("k", PARTIAL_SUM_COLS))  # of an input that holds partial sums
GATHERS = (Role.GATHER_A, Role.GATHER_B)
INDEX_ROLES = (Role.OFFSETS, *GATHERS)
FIXED_DTYPES = {Role.SCALE_A: DType.FP32, Role.SCALE_B: DType.FP32} | dict.fromkeys(INDEX_ROLES, DType.INT32)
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


# The strides of every tensor of a call, by slot. A gathered operand's batch stride spans all of its lines, which is how
# a launch knows their number: no key holds that.
Placement = Mapping[str, Strides]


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


def gather_slot(problem: Problem) -> str:
    return f"gather_{problem.gather}"


def gathered_dim(slot: str, grouping: Grouping) -> int:
    """The axis of the operand's matrix that groups cut, counted from the end."""
    return -1 if slot == "a" and grouping is Grouping.K else -2


def spanning_lines(strides: Strides, dim: int, lines: int) -> Strides:
    """Of a gathered operand."""
    return strides._replace(batch=lines * strides[dim])


def sibling_slot(slot: str, sibling: int) -> str:
    """Siblings share only A."""
    return f"{slot}_{sibling}" if sibling and slot != "a" else slot


def b_slots(problem: Problem | Signature) -> list[str]:
    """One for each plane, or for each sibling."""
    return _of_siblings(B_SLOTS[: problem.planes], problem)


def b_owners(problem: Problem) -> dict[str, Problem]:
    """By the slot of each B, the problem without siblings that it belongs to."""
    return dict(zip(b_slots(problem), problem.split() * problem.planes, strict=True))


def out_slots(problem: Problem | Signature) -> list[str]:
    """Sibling by sibling."""
    return _of_siblings(OUT_SLOTS[: problem.epilogue.outputs], problem)


def stored_slots(problem: Problem | Signature) -> list[str]:
    """Of the outputs that are whole matrices."""
    return _of_siblings([OUT_SLOTS[index] for index in problem.epilogue.stored], problem)


def _of_siblings(slots: Sequence[str], problem: Problem | Signature) -> list[str]:
    return [sibling_slot(slot, sibling) for sibling in range(problem.sibling_count) for slot in slots]


def own_operands(by_slot: Mapping[str, T], problem: Problem, sibling: int) -> dict[str, T]:
    """One sibling's entries, under the slots of a problem of its own."""
    slots = {slot: sibling_slot(slot, sibling) for slot in operands(problem.split()[sibling])}
    return {slot: by_slot[name] for slot, name in slots.items() if name in by_slot}


def output_axes(reduction: Reduction | None) -> tuple[Axis | None, Axis | None]:
    """Of an output's rows and columns."""
    if reduction is None:
        return M, N
    return (M, Axis("n", reduction.block) if reduction.block else None) if reduction.of_rows else (None, N)


def operands(problem: Problem) -> dict[str, TensorSpec | None]:
    """Every slot, in the order in which a launch takes them. A number passed by value is None."""
    p, program = problem, problem.epilogue
    if p.siblings:
        each = enumerate(map(operands, p.split()))
        return {sibling_slot(slot, sibling): spec for sibling, own in each for slot, spec in own.items()}
    specs: dict[str, TensorSpec | None] = {"a": _spec(p, Role.A, p.dtype, p.a_major is Major.K, p.a_aligned)}
    b = _packed_spec(p) if p.weight_format else _spec(p, Role.B, p.b_dtype, p.b_major is Major.N, p.b_aligned)
    specs |= dict.fromkeys(B_SLOTS[: p.planes], b)
    for slot, (_, reduction, _), dtype in zip(
        OUT_SLOTS, program.writes, program.dtypes(p.dtype, p.out_dtype), strict=False
    ):
        aligned = None if reduction else p.out_aligned
        specs[slot] = _spec(p, Role.OUT, dtype, True, aligned, sides=output_axes(reduction))
    for role in (Role.SCALE_A, Role.SCALE_B) if p.block_scaled else ():
        specs[role.value] = _spec(p, role, FIXED_DTYPES[role], row_major=False)
    if p.grouping is not Grouping.NONE:
        specs["offsets"] = _spec(p, Role.OFFSETS, FIXED_DTYPES[Role.OFFSETS], varies=(False, True, True))
    if source := specs.get(p.gather):  # typically, of as many lines as it gives
        role, dim = Role(gather_slot(p)), gathered_dim(p.gather, p.grouping)
        specs[p.gather] = replace(source, strides=spanning_lines(source.strides, dim, source.shape[dim]))
        specs[role.value] = _spec(
            p, role, FIXED_DTYPES[role], varies=(False, True, True), sides=(None, source.axes[dim])
        )
    periods, totalled = program.periods, program.totalled
    for slot, given in zip(program.input_names, program.inputs, strict=True):
        varies = (given.batched, given.kind.has_rows, given.kind.has_cols)
        as_wide = replace(p, n=periods[slot], epilogue=IDENTITY) if slot in periods else p
        spec = _spec(as_wide, Role.INPUT, given.dtype, varies=varies, sides=TOTALLED_AXES if slot in totalled else None)
        specs[slot] = None if given.kind is InputKind.NUMBER else spec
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
    sides: tuple[Axis | None, Axis | None] | None = None,
) -> TensorSpec:
    """Dense, but for the least padding that makes it as aligned or unaligned as asked."""
    possible = (None if role in _CUT_BY[problem.grouping] else BATCH, *(sides or MATRIX_AXES[role]))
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
