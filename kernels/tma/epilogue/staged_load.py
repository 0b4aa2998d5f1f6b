"""Loads a matrix through a ring in shared memory, a few subtiles ahead. It needs little room, and few registers."""

from collections.abc import Iterable

import numpy as np

from tilewright.kernels.cuda import constants, swizzle_function
from tilewright.kernels.epilogue.program import InputKind, Program
from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import WARP_ROWS, Subtiles
from tilewright.kernels.tma.epilogue.load import InputLoad
from tilewright.kernels.tma.part import Buffer, Costs, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.kernels.tma.tile import shared_tile
from tilewright.layouts.atoms import WGMMA_ROWS
from tilewright.layouts.shared import BANK_ROW_BYTES, CORE_LINES
from tilewright.layouts.tiling import Tiling

EXPOSED_SHARES = (0.5, 1.5)  # of the time that DRAM takes for the matrices: in ping-pong, and else
PREFETCH_BYTES = 64
SPREAD = True


class StagedLoad(InputLoad):
    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """None beside those of any load."""
        return 0

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """Consumers that share a tile all wait for its matrices, and every SM asks for them at about the same time."""
        c, read_bytes = schedule.config, sum(given.dtype.bytes for given in signature.epilogue.whole_inputs)
        tile_mb = np.minimum(c.tile_m, schedule.problem.m) * c.tile_n // signature.planes * read_bytes / 1e6
        yield (
            Term.FIXUP_US,
            np.where(c.pingpong, *EXPOSED_SHARES) * schedule.tiles * c.cluster_m * c.cluster_n * tile_mb / k.dram_rate,
        )

    def __init__(self, subtiles: Subtiles, name: str, depth: int, staged_inputs: int) -> None:
        super().__init__(subtiles.tile, name)
        self._subtiles, self._depth, self._staged_inputs = subtiles, depth, staged_inputs

    @staticmethod
    def takes(name: str, program: Program) -> bool:
        """A slot holds only the current subtile, and a copy must not pass the end of a period."""
        given = program.tensors[name]
        has_vectors = given.dtype.size_bytes(program.periods.get(name, 0)) % ALIGNMENT_BYTES == 0
        return (
            program.is_heavy
            and given.kind is InputKind.MATRIX
            and has_vectors
            and name not in program.needed_by_partners
        )

    @staticmethod
    def slots_bytes(subtiles: Subtiles, name: str) -> int:
        """Of one slot for each consumer warp."""
        tile = subtiles.tile
        return tile.signature.epilogue.tensors[name].dtype.size_bytes(
            tile.config.consumers * WGMMA_ROWS * subtiles.cols
        )

    def buffers(self) -> Iterable[Buffer]:
        yield Buffer(f"{self.name}_slots", self._depth * self.slots_bytes(self._subtiles, self.name), BANK_ROW_BYTES)

    def _members(self) -> str:
        slot_m, slot_n = self.tile.swapped(WARP_ROWS, self._subtiles.cols)
        swizzle = shared_tile(CORE_LINES, BANK_ROW_BYTES, 1, BANK_ROW_BYTES, True).swizzle
        return (
            constants(DEPTH=self._depth, STAGED_INPUTS=self._staged_inputs, SLOT_M=slot_m, SLOT_N=slot_n)
            + constants(PREFETCH_BYTES=PREFETCH_BYTES, SPREAD=SPREAD, SWIZZLED_BITS=2**swizzle.bits - 1 << swizzle.base)
            + swizzle_function(swizzle)
            + f"static DEVICE int at() {{ return {self.name.upper()}_SLOTS_AT; }}\n"
        )
