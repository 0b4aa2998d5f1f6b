"""The main loop of accurate FP8: each k-tile's product is promoted into fp32 accumulators."""

from tilewright.kernels.hopper.mainloops.from_smem import SmemMainLoop
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.part import Costs, Rules, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.layouts.tiling import Tiling

PROMOTION_INTERVAL = 128  # of K. The error of wgmma's short accumulator grows with it


class PromotingMainLoop(SmemMainLoop):
    device_type = "PromotingMainLoop"
    promotes = True

    @classmethod
    def depths(cls, signature: Signature) -> list[int]:
        return [PROMOTION_INTERVAL]

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        yield from super().config_rules(c, signature)
        yield c.tile_k == PROMOTION_INTERVAL, f"FP8 products are promoted every {PROMOTION_INTERVAL} of K"

    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        return tiling.atom.values

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        c = schedule.config
        yield Term.SERIAL_NS, c.values * (2 * k.promotion_drain_ns / c.atom_cols + k.promotion_value_ns)
