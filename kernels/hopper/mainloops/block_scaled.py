"""The promoting main loop that also applies the scales of `BlockScaleLoader`."""

from tilewright.kernels.cuda import constants
from tilewright.kernels.hopper.mainloops.promoting import PromotingMainLoop
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.loaders.block_scales import scale_cols
from tilewright.kernels.tma.part import Costs, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.layouts.tiling import Tiling

TURN_VALUES = 64  # from this many a thread, two consumers keep the tensor cores busy enough to gain by turns


class BlockScaledMainLoop(PromotingMainLoop):
    device_type = "BlockScaledMainLoop"
    calibration = "block_scaled"

    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """A scale for each of a thread's places along M in an atom, times each run of columns that share a scale."""
        atom = tiling.atom
        along_m = tiling.distinct_values(by_row=not swap, by_col=swap)(atom.values - 1) + 1
        along_n = (atom.rows if swap else atom.cols) // scale_cols(atom, swap)
        return super().registers(tiling, signature, swap) + along_m * along_n

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        yield from super().costs(schedule, signature, k)
        yield Term.SERIAL_NS, schedule.config.values * schedule.config.swap * k.swapped_scale_ns

    def definitions(self) -> str:
        c, tiling = self.tile.config, self.tile.tiling
        # Two atoms gain least from turns. With them, ptxas loads a bias during the last promotion, and spills.
        may_spill = tiling.values > tiling.atom.values and bool(self.tile.signature.epilogue.tensors)
        takes_turns = c.consumers == 2 and not c.pingpong and tiling.values >= TURN_VALUES and not may_spill
        return constants(TAKES_TURNS=takes_turns) + super().definitions()
