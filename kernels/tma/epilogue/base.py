"""The loop over a tile's subtiles, which runs the traced program between the ops that load and the ops that store."""

from functools import cache
from typing import NamedTuple

from tilewright.kernels.common.epilogue.cuda import inputs_type
from tilewright.kernels.common.epilogue.precision import is_quick, stored_dtypes
from tilewright.kernels.cuda import constants, index_function
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.operations import FUNCTIONS, REDUCTIONS, VIEWS
from tilewright.kernels.epilogue.program import IDENTITY, Program
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS, input_slot, out_slots, own_operands, stored_slots
from tilewright.kernels.params import Param, matrix
from tilewright.kernels.problem import ALIGNMENT_BYTES, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.part import Call, Costs, Declared, Kind, Part, Rules, Tensors, Term
from tilewright.kernels.tma.schedule import Counts, TileSchedule, ceil_div
from tilewright.kernels.tma.tile import CtaTile
from tilewright.kernels.views import MatrixView
from tilewright.layouts import Layout, composition
from tilewright.layouts.atoms import WARP, WARPGROUP, WGMMA_ROWS, matrix_copy_rows, wgmma
from tilewright.layouts.tiling import Tiling

PROGRAM_REGISTERS = 8
WIDE_COLS, NARROW_COLS = 64, 32  # of a subtile
WARP_ROWS = WGMMA_ROWS * WARP // WARPGROUP  # of an atom
UNALIGNED_SLOWDOWN = 3
LEAST_ROLLED_SUBTILES = 4
MOST_UNROLLED_STEPS = 700  # weighted ones, of all a thread's values: about 100 KB of instructions
ARITHMETIC_SHARE = 0.2  # of a function's time
EXACT_STEPS = 2  # that a function adds at fp32's full precision


class EpilogueOp(Part):
    kind = Kind.EPILOGUE_OP


class Subtiles(NamedTuple):
    """A tile's output, cut along each atom's columns into subtiles at most `cols` wide."""

    tile: CtaTile
    cols: int

    @property
    def extents(self) -> tuple[int, int]:
        """Along M and N."""
        return self.tile.swapped(self.tile.tiling.atom.rows, self.cols)

    @property
    def values(self) -> int:
        """Of a thread, in one subtile."""
        atom = self.tile.tiling.atom
        return atom.rows * self.cols // atom.threads

    @property
    def bytes(self) -> int:
        """Of one subtile, in the widest of the stored types."""
        return max(dtype.bytes for dtype in stored_dtypes(self.tile.signature)) * self.tile.tiling.atom.rows * self.cols

    @property
    def in_atom(self) -> int:
        return ceil_div(self.tile.tiling.atom.cols, self.cols)

    @property
    def in_tile(self) -> int:
        """Of one consumer and one output."""
        tiling = self.tile.tiling
        return tiling.values // tiling.atom.values // self.tile.signature.planes * self.in_atom

    @property
    def stores(self) -> int:
        """How many a consumer stores for each tile."""
        return self.in_tile * len(self.tile.signature.epilogue.stored)

    @property
    def may_be_rolled(self) -> bool:
        """Whether they may share their code, in a loop."""
        return self.tile.signature.epilogue.is_heavy and self.in_tile >= LEAST_ROLLED_SUBTILES

    @property
    def are_long(self) -> bool:
        """Whether a copy of the code for each would outgrow the instruction cache."""
        steps = _weighted_steps(self.tile.signature.epilogue, is_quick(self.tile.signature))
        return self.in_tile * self.values * steps > MOST_UNROLLED_STEPS


class SubtileLoop(EpilogueOp):
    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        yield DType.FP64 not in stored_dtypes(signature), "it does not write fp64"

    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        program = signature.epilogue
        return PROGRAM_REGISTERS * (program != IDENTITY) * (program.outputs if program.is_heavy else 1)

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        """An aligned output's stores must start at multiples of 16 bytes."""
        start_bytes = (
            min((dtype.bytes for dtype in stored_dtypes(signature)), default=ALIGNMENT_BYTES) * schedule.last_origins[1]
        )
        return True, not signature.out_aligned or start_bytes % ALIGNMENT_BYTES == 0

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        yield Term.VALUE_NS, k.epilogue_op_ns * _weighted_steps(signature.epilogue, is_quick(signature))

    @classmethod
    def reference(cls, problem: Problem, tensors: Tensors) -> Tensors:
        from tilewright.kernels.epilogue.on_torch import evaluate  # it imports torch

        if problem.siblings:
            own = (cls.reference(it, own_operands(tensors, problem, place)) for place, it in enumerate(problem.split()))
            return dict(zip(out_slots(problem), (out for outs in own for out in outs.values()), strict=True))
        products = [tensors["a"] @ tensors[slot] for slot in B_SLOTS[: problem.planes]]
        inputs = [tensors[input_slot(index)] for index in range(len(problem.epilogue.inputs))]
        return dict(zip(OUT_SLOTS, evaluate(problem.epilogue, products, inputs), strict=False))

    def __init__(self, subtiles: Subtiles) -> None:
        super().__init__(subtiles.tile)
        self.subtiles = subtiles

    def params(self) -> Declared:
        signature = self.tile.signature
        if slots := stored_slots(signature):  # each is read as a matrix of its own type
            yield Param("out", matrix("Out").array(len(slots)), lambda call: outputs(call, signature))
        yield Param("inputs", inputs_type(signature), lambda call: call.placement)

    def definitions(self) -> str:
        it, signature = self.subtiles, self.tile.signature
        (rows, cols), result = it.extents, "Acc" if signature.epilogue == IDENTITY else "Real"
        shape = constants(SUBTILE_M=rows, SUBTILE_N=cols, SUBTILE_VALUES=it.values)
        return (
            constants(
                Result=result,
                MAY_BE_ROLLED=it.may_be_rolled,
                LONG_SUBTILES=it.are_long,
                SUBTILES=it.in_tile,
                ATOM_SUBTILES=it.in_atom,
            )
            + shape
            + _copy_maps(self.tile.config.swap)
        )


def outputs(call: Call, signature: Signature) -> list[MatrixView]:
    return [call.views[slot] for slot in stored_slots(signature)]


def store_ns(signature: Signature, value_ns: float) -> float:
    """For one value, given the time for a value of an aligned 16-bit output."""
    bits = sum(dtype.bits for dtype in stored_dtypes(signature))
    return value_ns * bits / 16 * (1 if signature.out_aligned else UNALIGNED_SLOWDOWN)


@cache
def _weighted_steps(program: Program, quick: bool) -> float:
    """The rate is fitted on programs of a step or two. Among more, arithmetic fills the time that functions leave."""
    ops = [step.op for step in program.steps if step.op not in (*VIEWS, *REDUCTIONS)]
    functions = sum(op in FUNCTIONS for op in ops)
    whole = max(functions, min(len(ops), 2))
    return whole + ARITHMETIC_SHARE * (len(ops) - whole) + (0 if quick else EXACT_STEPS * functions)


@cache
def _copy_maps(swap: bool) -> str:
    """Where the row that each thread gives `stmatrix` or `ldmatrix` starts."""
    atom = wgmma(16)
    starts = matrix_copy_rows(atom.accumulator, transposed=swap)
    return "".join(
        index_function(f"copy_{name}", thread=composition(Layout((atom.rows, atom.cols), axis), starts))
        for name, axis in zip("nm" if swap else "mn", ((1, 0), (0, 1)), strict=True)
    )
