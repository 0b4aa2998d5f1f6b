"""Brings each element a value of the column a fixed distance away. The tiling's layout says where that one lies."""

from functools import cache
from typing import NamedTuple

from tilewright.kernels.cuda import constants
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import ARITHMETIC_SHARE, EpilogueOp
from tilewright.kernels.tma.part import Costs, Rules, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.layouts import Layout, size
from tilewright.layouts.atoms import WARP
from tilewright.layouts.tiling import Tiling


class PartnerPlace(NamedTuple):
    """One of the two is 0."""

    lane_bit: int
    step: int  # in a thread's values


class Pairs(EpilogueOp):
    device_type = "Pairs"

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        yield Term.VALUE_NS, k.epilogue_op_ns * ARITHMETIC_SHARE * (len(signature.epilogue.needed_by_partners) - 1)

    def fit_rules(self) -> Rules:
        yield self._place is not None, "an element's partner lies in another warp"

    def definitions(self) -> str:
        assert self._place
        lane_bit, step = self._place
        return constants(PAIR_DISTANCE=self._distance, PARTNER_LANE_BIT=lane_bit, PARTNER_STEP=step)

    @property
    def _distance(self) -> int:
        return self.tile.signature.epilogue.pair_distance

    @property
    def _place(self) -> PartnerPlace | None:
        return partner_place(self.tile.tiling, bool(self.tile.config.swap), self._distance)


@cache
def partner_place(tiling: Tiling, swap: bool, distance: int) -> PartnerPlace | None:
    """None unless it is the same for every element of the tile, and within its warp."""
    threads, values = map(_listed, tiling.row_of if swap else tiling.col_of)  # a thread's N is the sum of the two

    def is_second(n: int) -> int:
        return n // distance % 2

    def pairs_up(offsets: list[int], others: list[int], step: int) -> bool:
        """Whether `step` leads from each of the offsets to its partner's, whichever of the others is added."""
        ends = [(place + (-step if is_second(n) else step), n) for place, n in enumerate(offsets)]
        moves = all(
            0 <= end < len(offsets) and offsets[end] - n == distance * (1 - 2 * is_second(n)) for end, n in ends
        )
        return moves and all(is_second(n + other) == is_second(n) for n in set(offsets) for other in set(others))

    if distance in values and pairs_up(values, threads, step := values.index(distance)):
        return PartnerPlace(0, step)
    if distance in threads[:WARP] and pairs_up(threads, values, bit := threads.index(distance)):
        return PartnerPlace(bit, 0) if bit.bit_count() == 1 else None
    return None


def _listed(layout: Layout) -> list[int]:
    return [layout(index) for index in range(size(layout))]
