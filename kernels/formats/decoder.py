"""What the parts that decode a format share. A decoder stands before the main loop, which calls it."""

import numpy as np

from tilewright.kernels.cuda import constants, index_function, read_sources
from tilewright.kernels.formats.blocks import group_numbering
from tilewright.kernels.formats.ranges import code_exponent, deferred_exponent, folds_exponent
from tilewright.kernels.formats.words import word_order
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.part import Costs, Kind, Part, Term
from tilewright.kernels.tma.schedule import TileSchedule, ceil_div
from tilewright.kernels.weight_format import BLOCK_DEPTH, STRIP_ROWS, WeightFormat
from tilewright.layouts.atoms import WARPGROUP
from tilewright.layouts.tiling import Tiling

BLOCK_PAIRS = STRIP_ROWS * BLOCK_DEPTH // WARPGROUP // 2  # of a thread


def format_of(signature: Signature) -> WeightFormat:
    assert signature.weight_format
    return signature.weight_format


class Decoder(Part):
    kind = Kind.MAINLOOP

    @classmethod
    def instructions(cls, signature: Signature) -> float:
        """That a thread runs for each pair of codes."""
        raise NotImplementedError

    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """A thread's words of one block."""
        format = format_of(signature)
        entries = group_numbering(format).per_thread
        words = (2 * BLOCK_PAIRS * format.bits // 8, entries * format.scale_bytes, entries * format.zero_points)
        return sum(ceil_div(size_bytes, 4) for size_bytes in words)

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        c = schedule.config
        instructions = c.tile_n * c.tile_k / (2 * WARPGROUP) * cls.instructions(signature)
        yield Term.DECODE_NS, instructions * k.decode_op_ns
        own_instructions = instructions / np.where(c.pingpong, 1, c.consumers)
        yield Term.SERIAL_NS, own_instructions * k.own_decode_op_ns + k.stage_read_ns

    def definitions(self) -> str:
        signature = self.tile.signature
        format = format_of(signature)
        (code_bytes, scale_bytes, _), numbering = format.block_sections, group_numbering(format)
        sizes = constants(
            Half=signature.dtype,
            CODE_BITS=format.bits,
            SCALE_BYTES=format.scale_bytes,
            ZERO_POINTS=format.zero_points,
            SCALES_AT=STRIP_ROWS * code_bytes,
            ZERO_POINTS_AT=STRIP_ROWS * (code_bytes + scale_bytes),
            THREAD_ENTRIES=numbering.per_thread,
            CODE_EXPONENT=code_exponent(format, signature.dtype),
            FOLDS_EXPONENT=folds_exponent(format, signature.dtype),
            DEFERRED_EXPONENT=deferred_exponent(format, signature.dtype),
        )
        entries = index_function("first_entry", thread=numbering.of_thread)
        entries += index_function("entry_of", value=numbering.of_value)
        return read_sources(__file__, "pairs") + sizes + entries + word_order(format.encoding, signature.dtype).source()
