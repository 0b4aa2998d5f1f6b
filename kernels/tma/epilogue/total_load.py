"""Loads an input of partial sums, and gives the program each row's total."""

from collections.abc import Iterable

import numpy as np

from tilewright.kernels.common.epilogue.precision import real_dtype
from tilewright.kernels.cuda import constants
from tilewright.kernels.operands import TOTALLED_AXES
from tilewright.kernels.params import INT, Param
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.load import READING_REGISTERS, InputLoad
from tilewright.kernels.tma.epilogue.register_load import REGISTER_BITS
from tilewright.kernels.tma.part import Buffer, Costs, Declared, Term
from tilewright.kernels.tma.schedule import TileSchedule, ceil_div
from tilewright.kernels.tma.tile import CtaTile
from tilewright.layouts.atoms import WARP
from tilewright.layouts.tiling import Tiling

MOST_ROWS = 8  # that a warp adds up at once, in fp32
TURN_COLS = 256


class TotalLoad(InputLoad):
    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """Swapped, what follows from a row's total serves several atoms. The adding takes only spare registers."""
        return tiling.values // 4 if swap and tiling.values > tiling.atom.values else 0

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """Each turn is a trip to L2. The first hides behind the first stage, and in ping-pong later tiles' do."""
        c, problem = schedule.config, schedule.problem
        warp_rows = ceil_div(np.minimum(c.tile_m, problem.m), 4 * np.where(c.pingpong, 1, c.consumers))
        turns = ceil_div(warp_rows, MOST_ROWS) * ceil_div(TOTALLED_AXES[1].elements(problem.k), TURN_COLS)
        tiles = np.where(c.pingpong, 1, schedule.whole_waves + (schedule.streamed_tiles > 0))
        yield Term.FIXUP_US, (tiles * turns * len(signature.epilogue.totalled) - 1) * k.l2_latency_us

    def __init__(self, tile: CtaTile, name: str, spare_registers: int) -> None:
        super().__init__(tile, name)
        words = max(real_dtype(tile.signature).bits, tile.signature.epilogue.tensors[name].dtype.bits) // REGISTER_BITS
        self._rows = min(ceil_div(tile.config.tile_m, tile.warps), MOST_ROWS // words)
        self._turn_registers = self._rows * words * (TURN_COLS // WARP + 1)
        self._defers = self._turn_registers <= spare_registers + READING_REGISTERS

    def held_registers(self) -> int:
        return self._turn_registers * self._defers

    def buffers(self) -> Iterable[Buffer]:
        c = self.tile.config
        rows = c.tile_m * (c.consumers if c.pingpong else 1)
        yield Buffer(f"{self.name}_totals", real_dtype(self.tile.signature).size_bytes(rows), 8)

    def params(self) -> Declared:
        yield Param(f"{self.name}_cols", INT, lambda call: call.views[self.name].cols)

    def _members(self) -> str:
        return (
            constants(ROWS=self._rows, TURN_COLS=TURN_COLS, DEFERS=self._defers)
            + f"static DEVICE int at() {{ return {self.name.upper()}_TOTALS_AT; }}\n"
            + f"static DEVICE int cols(const Params& params) {{ return params.{self.name}_cols; }}\n"
        )
