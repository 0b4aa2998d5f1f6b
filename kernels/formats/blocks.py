"""The order of a block's codes and scales, derived from wgmma's register operand so that each thread's lie together."""

from functools import cache
from typing import NamedTuple

from tilewright.kernels.weight_format import BLOCK_DEPTH, STRIP_ROWS, WeightFormat
from tilewright.layouts import Layout, filter, logical_divide, make_layout, size
from tilewright.layouts.atoms import wgmma_from_registers
from tilewright.layouts.tiling import Tiling

VECTOR_BITS = 128  # a thread's widest load. Neighbouring threads' vectors lie side by side, so no banks conflict


class Numbering(NamedTuple):
    """Where the scale or the zero point of a thread's value lies in its section: the sum of these two."""

    of_thread: Layout
    of_value: Layout
    per_thread: int


def code_order(format: WeightFormat, pitch: int) -> Layout:
    """A code's place in the block, to its offset in a matrix of codes whose rows are `pitch` apart."""
    threads, values = dealt(Layout((STRIP_ROWS, BLOCK_DEPTH), (pitch, 1)))
    in_vector, vectors = logical_divide(values, Layout(VECTOR_BITS // format.bits))
    return make_layout([in_vector, threads, vectors])


def group_order(format: WeightFormat, pitch: int) -> Layout:
    """The same for a scale or a zero point. Threads that share a row share one copy."""
    threads, values = _dealt_groups(format, pitch)
    return make_layout([filter(values), filter(threads)])


@cache
def group_numbering(format: WeightFormat) -> Numbering:
    threads, values = _dealt_groups(format, format.block_groups)
    per_thread = size(filter(values))
    return Numbering(_numbered(threads, per_thread), _numbered(values, 1), per_thread)


def dealt(block: Layout) -> Layout:
    """(thread, value) for a layout of the block's (row, k). Values run through one instruction, then along K."""
    atom = wgmma_from_registers(8)
    return Tiling(atom, atom.rows, atom.cols).partition_operand(block, axis=0)


def _dealt_groups(format: WeightFormat, pitch: int) -> Layout:
    groups = format.block_groups
    return dealt(Layout((STRIP_ROWS, (BLOCK_DEPTH // groups, groups)), (pitch, (0, 1))))


def _numbered(layout: Layout, step: int) -> Layout:
    """Counts the distinct offsets of a layout, in steps, in the order in which they first appear."""
    extents, strides = [], []
    for extent, stride in layout.leaves:
        extents.append(extent)
        strides.append(step if stride else 0)
        step *= extent if stride else 1
    return Layout(tuple(extents), tuple(strides))
