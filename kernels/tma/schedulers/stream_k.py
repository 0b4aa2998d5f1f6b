"""Stream-K: clusters share out the k-tiles of the last, partial wave, and reduce through the workspace."""

import numpy as np

from tilewright.kernels.cuda import constants
from tilewright.kernels.params import FAST_DIVMOD, INT, PARTITION, Param, pointer
from tilewright.kernels.plan import Address
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.part import Call, Costs, Declared, Kind, Part, Term
from tilewright.kernels.tma.schedule import Counts, TileSchedule, ceil_div
from tilewright.kernels.tma.tile import ACCUMULATOR_BYTES

FLAG_BYTES = 8


class StreamK(Part):
    kind = Kind.SCHEDULER
    device_type = "StreamK"

    @classmethod
    def is_used(cls, c: TmaConfig) -> bool:
        return c.stream_k > 0

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        """Two tiles whose K is cut at different places could write different bits."""
        is_whole = schedule.streamed_tiles == 0
        return is_whole, is_whole

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """The busiest CTA writes one partial tile, and reads those of the clusters that share a tile with it."""
        c, streams = schedule.config, schedule.streamed_tiles > 0
        read = ceil_div(schedule.k_tiles - 1, np.maximum(schedule.streamed_k_tiles, 1)) * streams
        tile_us = k.partial_tile_us + c.tile_m * c.tile_n * (ACCUMULATOR_BYTES * k.partial_tile_kb_ns / 1e6)
        yield Term.FIXUP_US, (read + (read > 0)) * tile_us

    def params(self) -> Declared:
        tile = self.tile
        yield Param("partial_tiles", pointer("Acc"), lambda call: _for_each_cta(call, tile.accumulator_bytes))
        yield Param("flags", pointer("u64"), lambda call: _for_each_cta(call, FLAG_BYTES * tile.warps))
        yield Param("k_tiles", FAST_DIVMOD, lambda call: call.schedule.k_tiles)
        yield Param("streaming_clusters", INT, lambda call: call.schedule.streaming_clusters)
        yield Param("stream_ranges", PARTITION, _stream_ranges)

    def definitions(self) -> str:
        return constants(PARTIAL_TILE_BYTES=self.tile.accumulator_bytes)


def _for_each_cta(call: Call, size_bytes: int) -> Address | None:
    return call.workspace.allocate(call.grid * size_bytes) if call.schedule.streamed_tiles else None


def _stream_ranges(call: Call) -> tuple[int, int]:
    """All k-tiles of the streamed tiles, over the streaming clusters."""
    schedule = call.schedule
    return schedule.streamed_tiles * schedule.k_tiles, max(1, schedule.streaming_clusters)
