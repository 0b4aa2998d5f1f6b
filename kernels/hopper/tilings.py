"""The tilings of wgmma, and which of them fit an SM's registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import gcd

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.gpu import MAX_REGISTERS, REGISTERS_PER_SM
from tilewright.kernels.hopper.routes import varies_along_atom
from tilewright.kernels.problem import SCALE_BLOCK, Precision, Problem
from tilewright.layouts.atoms import WARPGROUP, WGMMA_MAX_COLS, WGMMA_ROWS, MmaAtom, wgmma
from tilewright.layouts.tiling import Tiling, tilings

PRODUCER_REGISTERS = 40
WGMMA_REGISTERS = 26  # ptxas wants this many beside one instruction's accumulators, within the count at launch
WORKING_REGISTERS = 32  # addresses, counters and a round of the store
EPILOGUE_REGISTERS = 8
READING_REGISTERS = 24  # for an epilogue that needs an input for every few sums
MAX_ROWS = 256
MAX_COLS = 320
COL_REPEATS = (1, 2)


@dataclass(frozen=True, slots=True)
class Registers:
    """For each thread."""

    consumers: int
    ctas_per_sm: int

    @property
    def at_launch(self) -> int:
        threads = WARPGROUP * (self.consumers + 1) * self.ctas_per_sm
        return min(MAX_REGISTERS, REGISTERS_PER_SM // threads // 8 * 8)

    @property
    def consumer(self) -> int:
        """After the producer has given up what it can spare. Asking for more would wait for ever."""
        shared_out = self.at_launch * (self.consumers + 1) - PRODUCER_REGISTERS
        return min(MAX_REGISTERS, shared_out // self.consumers // 8 * 8)


def promotes(kind: Problem) -> bool:
    """Whether each step's sums leave the tensor cores' short FP8 accumulator for fp32."""
    return kind.dtype.is_fp8 and (kind.block_scaled or kind.precision is not Precision.FAST_ACCUM)


def scale_cols(tiling: Tiling, swap: bool) -> int:
    """The most neighbouring columns of an instruction's output that are sure to share a block scale."""
    return gcd(SCALE_BLOCK, tiling.atom.rows if swap else tiling.atom.cols)


def registers_needed(tiling: Tiling, kind: Problem, swap: bool) -> int:
    one_step = tiling.atom.values * promotes(kind)
    scales = tiling.atom.values // 2 if swap else 2 * tiling.atom.cols // scale_cols(tiling, swap)
    reads_much = any(varies_along_atom(given, swap) for given in kind.epilogue.inputs)
    epilogue = (READING_REGISTERS if reads_much else EPILOGUE_REGISTERS) * (kind.epilogue != IDENTITY)
    return tiling.values + max(one_step + scales * kind.block_scaled, epilogue) + WORKING_REGISTERS


@cache
def tile_shapes(warpgroups: int) -> tuple[tuple[int, int], ...]:
    """Every (rows, columns) that an atom fills when it is multiplied over the warpgroups and their registers."""
    atoms = [wgmma(cols) for cols in range(8, WGMMA_MAX_COLS + 1, 8)]
    repeats = product(range(1, MAX_ROWS // WGMMA_ROWS + 1), COL_REPEATS)
    every = tilings(atoms, _arrangements(warpgroups), repeats, MAX_REGISTERS - WORKING_REGISTERS)
    return tuple(sorted({(it.rows, it.cols) for it in every if it.rows <= MAX_ROWS and it.cols <= MAX_COLS}))


@cache
def tiling_for(rows: int, cols: int, warpgroups: int, registers: Registers, kind: Problem, swap: bool) -> Tiling | None:
    """The tile's division with the widest instruction, which reads the least shared memory, if any fits."""
    for tiling in _divisions(rows, cols, warpgroups, kind.dtype.bytes):
        if (
            _suits(tiling, kind, swap)
            and tiling.atom.values + WGMMA_REGISTERS <= registers.at_launch
            and registers_needed(tiling, kind, swap) <= registers.consumer
        ):
            return tiling
    return None


def _arrangements(warpgroups: int) -> list[tuple[int, int]]:
    return list(dict.fromkeys([(warpgroups, 1), (1, warpgroups)]))


def _divisions(rows: int, cols: int, warpgroups: int, element_bytes: int) -> Iterator[Tiling]:
    for groups, repeats in product(_arrangements(warpgroups), COL_REPEATS):
        width = cols // (groups[1] * repeats)
        if width % 8 == 0 and 0 < width <= WGMMA_MAX_COLS:
            tiling = _tiling(wgmma(width, element_bytes), rows, cols, groups)
            if tiling.is_exact:
                yield tiling


@cache
def _tiling(atom: MmaAtom, rows: int, cols: int, groups: tuple[int, int]) -> Tiling:
    """One object for each, since it remembers its layouts."""
    return Tiling(atom, rows, cols, groups)


def _suits(tiling: Tiling, kind: Problem, swap: bool) -> bool:
    """Whether the instruction exists, and lies as a gate needs."""
    atom = tiling.atom
    if kind.dtype is DType.INT8 and atom.cols > 24 and atom.cols % 16:
        return False
    # A gated tile's halves along N must be the halves of each thread's accumulators.
    row_repeats = tiling.rows // (atom.rows * tiling.groups[0])
    col_repeats = tiling.cols // (atom.cols * tiling.groups[1])
    return kind.planes == 1 or ((row_repeats % 2, col_repeats) == (0, 1) if swap else col_repeats == 2)
