"""Loads a matrix through a ring in shared memory, a few subtiles ahead. It needs little room, and few registers."""

from collections.abc import Iterable

from tilewright.kernels.cuda import constants, swizzle_function
from tilewright.kernels.epilogue.program import InputKind, Program
from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.kernels.tma.epilogue.base import NARROW_COLS, WARP_ROWS
from tilewright.kernels.tma.epilogue.global_load import GlobalLoad
from tilewright.kernels.tma.part import Buffer
from tilewright.kernels.tma.tile import CtaTile, shared_tile
from tilewright.layouts.atoms import WGMMA_ROWS
from tilewright.layouts.shared import BANK_ROW_BYTES, CORE_LINES


class StagedLoad(GlobalLoad):
    def __init__(self, tile: CtaTile, name: str, depth: int, staged_inputs: int) -> None:
        super().__init__(tile, name)
        self._depth, self._staged_inputs = depth, staged_inputs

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
    def slots_bytes(tile: CtaTile, name: str) -> int:
        """Of one slot for each consumer warp."""
        return tile.signature.epilogue.tensors[name].dtype.size_bytes(tile.config.consumers * WGMMA_ROWS * NARROW_COLS)

    def buffers(self) -> Iterable[Buffer]:
        yield Buffer(f"{self.name}_slots", self._depth * self.slots_bytes(self.tile, self.name), BANK_ROW_BYTES)

    def _members(self) -> str:
        slot_m, slot_n = self.tile.swapped(WARP_ROWS, NARROW_COLS)
        swizzle = shared_tile(CORE_LINES, BANK_ROW_BYTES, 1, BANK_ROW_BYTES, True).swizzle
        return (
            constants(DEPTH=self._depth, STAGED_INPUTS=self._staged_inputs, SLOT_M=slot_m, SLOT_N=slot_n)
            + constants(SWIZZLED_BITS=2**swizzle.bits - 1 << swizzle.base)
            + swizzle_function(swizzle)
            + f"static DEVICE int at() {{ return {self.name.upper()}_SLOTS_AT; }}\n"
        )
