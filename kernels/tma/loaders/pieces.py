"""The loaders of fp32 in full precision. The operand along the atom's rows comes whole, and the other in pieces."""

from collections.abc import Iterable

import numpy as np

from tilewright.kernels.common.repack import MAX_REPACKED_BYTES
from tilewright.kernels.common.split_fp32 import CTA_LINES, PIECE, PIECES, TURNS, copy_in_pieces
from tilewright.kernels.common.survey import WORD_K
from tilewright.kernels.dtypes import DType
from tilewright.kernels.plan import TensorMap
from tilewright.kernels.problem import MAX_EXTENT, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.loaders.tma import TmaLoader, TmaLoaderA, TmaLoaderB
from tilewright.kernels.tma.part import Buffer, Call, Costs, Rules, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.kernels.tma.tile import CtaTile, shared_tile
from tilewright.layouts.shared import BANK_ROW_BYTES, SWIZZLE_ALIGNMENT, SharedTile


def pieces_tile(tile: CtaTile) -> SharedTile:
    """One stage of the operand along the atom's columns, with a strip for each piece."""
    depth = tile.config.tile_k
    return shared_tile(tile.tiling.cols, PIECES * depth, PIECE.bytes, PIECE.size_bytes(depth), True)


class WholeLoader(TmaLoader):
    @classmethod
    def is_used(cls, c: TmaConfig) -> bool:
        return cls.axis == c.swap


class PiecesLoader(TmaLoader):
    """It reads what `split_fp32` has made of its operand, whose strides may therefore be any."""

    reads_pieces = True

    @classmethod
    def is_used(cls, c: TmaConfig) -> bool:
        return cls.axis != c.swap

    @classmethod
    def repacked(cls, problem: Problem, signature: Signature) -> list[DType]:
        return []

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        cols = PIECES * (problem.k + BANK_ROW_BYTES)
        size_bytes = PIECE.size_bytes(problem.batch * (problem.m, problem.n)[cls.axis] * cols)
        yield cols <= MAX_EXTENT and size_bytes < PIECES * MAX_REPACKED_BYTES, "an operand is too large to split"

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """`split_fp32` copies this operand and reads the other. A line's words are taken a few turns at a time."""
        p = schedule.problem
        sizes = [p.dtype.size_bytes(lines * p.k) for lines in (p.layers * p.m, p.batch * p.planes * p.n)]
        moving_us = sizes[cls.axis] / 1e6 / k.repack_rate + sizes[1 - cls.axis] / schedule.gpu.rates.bytes_per_us
        one_line_us = p.k / (TURNS * CTA_LINES * WORD_K) * (k.dram_latency_us + k.l2_latency_us)
        yield Term.FIXUP_US, cls.is_used(schedule.config) * (k.second_kernel_us + np.maximum(moving_us, one_line_us))

    @property
    def smem(self) -> SharedTile:
        return pieces_tile(self.tile)

    def buffers(self) -> Iterable[Buffer]:
        size_bytes = self.smem.bytes + -self.smem.bytes % SWIZZLE_ALIGNMENT
        yield Buffer(f"{self.name}_tile", size_bytes, SWIZZLE_ALIGNMENT, per_stage=True)

    def _map(self, call: Call, slot: str) -> TensorMap:
        view = call.views[slot].transposed() if self.axis else call.views[slot]
        call.splits.append(copy := copy_in_pieces(view, call.workspace))
        return copy.target.tensor_map((self._loaded_lines(call), self.smem.width), self.smem.span_bytes)


class WholeLoaderA(WholeLoader, TmaLoaderA):
    pass


class WholeLoaderB(WholeLoader, TmaLoaderB):
    pass


class PiecesLoaderA(PiecesLoader, TmaLoaderA):
    pass


class PiecesLoaderB(PiecesLoader, TmaLoaderB):
    pass
