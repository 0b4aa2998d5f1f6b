"""Stores results from registers. The ranks of a cluster split-K can share such a store."""

from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import EpilogueOp, store_ns
from tilewright.kernels.tma.part import Costs, Term
from tilewright.kernels.tma.schedule import TileSchedule


class DirectStore(EpilogueOp):
    device_type = "DirectStore"

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        yield Term.VALUE_NS, schedule.config.direct_store * store_ns(signature, k.direct_value_ns)
