"""Loads a matrix through a ring in shared memory, a few subtiles ahead. It needs little room, and few registers."""

from collections.abc import Iterable

import numpy as np

from tilewright.kernels.cuda import constants, swizzle_function
from tilewright.kernels.epilogue.program import InputKind, Program
from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import NARROW_COLS, WARP_ROWS
from tilewright.kernels.tma.epilogue.load import InputLoad
from tilewright.kernels.tma.part import Buffer, Costs, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.kernels.tma.tile import CtaTile, shared_tile
from tilewright.layouts.atoms import WGMMA_ROWS
from tilewright.layouts.shared import BANK_ROW_BYTES, CORE_LINES
from tilewright.layouts.tiling import Tiling

EXPOSED_SHARES = (0.5, 0.8)  # of the time that DRAM takes for the matrices: in ping-pong, and else


class StagedLoad(InputLoad):
    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """None beside those of any load."""
        return 0

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """Whole matrices hold up the operands, the more so where all SMs ask for them at about the same time."""
        problem, element_bytes = schedule.problem, sum(given.dtype.bytes for given in signature.epilogue.whole_inputs)
        read_mb = problem.flops / (2 * problem.k * problem.planes) * element_bytes / 1e6
        yield Term.FIXUP_US, np.where(schedule.config.pingpong, *EXPOSED_SHARES) * read_mb / k.dram_rate

    def __init__(self, tile: CtaTile, name: str, depth: int, staged_inputs: int) -> None:
        super().__init__(tile, name)
        self._depth, self._staged_inputs = depth, staged_inputs

    @staticmethod
    def takes(name: str, program: Program) -> bool:
        """A slot holds only the current subtile, and a copy must not pass the end of a period."""
        given = program.tensors[name]
        has_vectors = given.dtype.size_bytes(program.periods.get(name, 0)) % ALIGNMENT_BYTES == 0
        is_in_place = given.kind is InputKind.MATRIX and name not in program.needed_by_partners
        return program.is_heavy and is_in_place and has_vectors

    @staticmethod
    def slots_bytes(tile: CtaTile, name: str) -> int:
        """Of one slot for each consumer warp."""
        return tile.signature.epilogue.tensors[name].dtype.size_bytes(tile.config.consumers * WGMMA_ROWS * NARROW_COLS)

    def buffers(self) -> Iterable[Buffer]:
        yield Buffer(f"{self.name}_slots", self._depth * self.slots_bytes(self.tile, self.name), BANK_ROW_BYTES)

    def _members(self) -> str:
        slot_m, slot_n = self.tile.swapped(WARP_ROWS, NARROW_COLS)
        return (
            constants(DEPTH=self._depth, STAGED_INPUTS=self._staged_inputs, SLOT_M=slot_m, SLOT_N=slot_n)
            + swizzle_function(shared_tile(CORE_LINES, BANK_ROW_BYTES, 1, BANK_ROW_BYTES, True).swizzle)
            + f"static DEVICE int at() {{ return {self.name.upper()}_SLOTS_AT; }}\n"
        )
