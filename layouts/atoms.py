"""The hardware's matrix instructions as thread-value layouts: (thread, value) to an index in a column-major tile."""

from dataclasses import dataclass, replace
from functools import cache

from tilewright.layouts.compose import composition
from tilewright.layouts.layout import Layout, make_layout
from tilewright.layouts.shapes import size

WARP = 32
WARPGROUP = 128
WGMMA_ROWS = 64
WGMMA_MAX_COLS = 256
DEPTH_BYTES = 32  # one tensor-core instruction consumes this much of K


@dataclass(frozen=True, slots=True)
class MmaAtom:
    """One instruction: D[rows, cols] += A[rows, depth] B[cols, depth]. An operand read from memory has no layout."""

    rows: int
    cols: int
    depth: int
    accumulator: Layout
    a: Layout | None = None
    b: Layout | None = None

    @property
    def shape(self) -> str:
        """As PTX spells it."""
        return f"m{self.rows}n{self.cols}k{self.depth}"

    @property
    def threads(self) -> int:
        return size(self.accumulator[0])

    @property
    def values(self) -> int:
        return size(self.accumulator[1])


@cache
def wgmma(cols: int, element_bytes: int = 2) -> MmaAtom:
    """Hopper's warpgroup instruction. Each warp holds 16 rows, laid out in every 8 columns as `mma.sync` does."""
    threads = Layout((4, 8, 4), (2 * WGMMA_ROWS, 1, 16))
    values = Layout((2, 2, cols // 8), (WGMMA_ROWS, 8, 8 * WGMMA_ROWS))
    return MmaAtom(WGMMA_ROWS, cols, DEPTH_BYTES // element_bytes, make_layout([threads, values]))


@cache
def wgmma_from_registers(cols: int) -> MmaAtom:
    """wgmma with a 16-bit A in registers, which hold it as they hold an accumulator of its shape."""
    atom = wgmma(cols)
    return replace(atom, a=wgmma(atom.depth).accumulator)


@cache
def mma_sync(element_bytes: int = 2) -> MmaAtom:
    """The warp instruction of sm_80 and later: m16n8 and 32 bytes deep, or m8n8k4 for doubles."""
    if element_bytes == 8:
        operand = Layout(((4, 8), 1), ((8, 1), 0))
        return MmaAtom(8, 8, 4, Layout(((4, 8), 2), ((16, 1), 8)), operand, operand)
    packed = 4 // element_bytes  # elements in a register
    a = Layout(((4, 8), (packed, 2, 2)), ((16 * packed, 1), (16, 8, 64 * packed)))
    b = Layout(((4, 8), (packed, 2)), ((8 * packed, 1), (8, 32 * packed)))
    return MmaAtom(16, 8, DEPTH_BYTES // element_bytes, Layout(((4, 8), (2, 2)), ((32, 1), (16, 8))), a, b)


@cache
def wide_dmma() -> MmaAtom:
    """m16n8k4 for doubles, from sm_90 on."""
    return MmaAtom(16, 8, 4, mma_sync().accumulator, Layout(((4, 8), 2), ((16, 1), 8)), mma_sync(8).b)


@cache
def fma() -> MmaAtom:
    """A warp's outer product in plain FMAs, 4x4 to a lane.

    Neighbouring lanes form 2x2 squares, so each operand is shared by a pair, which halves the cost of a 16-byte load.
    """
    lanes = (2, 8, 2)
    accumulator = Layout((lanes, (4, 4)), ((4, 64, 8), (16, 1)))
    return MmaAtom(16, 32, 1, accumulator, Layout((lanes, 4), ((4, 0, 8), 1)), Layout((lanes, 4), ((0, 4, 0), 1)))


def matrix_copy_rows(fragment: Layout, matrices: int = 4, transposed: bool = False) -> Layout:
    """The copy atom of `ldmatrix` and `stmatrix`: thread to the first element of the 16-byte row that it addresses.

    The instruction moves each thread's first `2 * matrices` 16-bit values of `fragment`, two for each 8x8 matrix.
    """
    threads = size(fragment[0])
    row_starts = Layout((2, 4), (threads, 1)) if transposed else Layout(8, 4)  # as thread + threads * value
    lanes = [row_starts, Layout(matrices, 2 * threads), Layout(4 // matrices, 0), Layout(threads // WARP, WARP)]
    return composition(fragment, make_layout(lanes))
