"""Cluster split-K: the ranks of a cluster each take a part of K, and reduce through distributed shared memory."""

from collections.abc import Iterable

import numpy as np

from tilewright.kernels.cuda import constants
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.part import Barrier, Buffer, Costs, Kind, Part, Rules, Term
from tilewright.kernels.tma.schedule import Configs, Counts, TileSchedule, ceil_div
from tilewright.kernels.tma.tile import ACCUMULATOR_BYTES
from tilewright.layouts.atoms import WARP, WARPGROUP


class ClusterSplitK(Part):
    kind = Kind.SCHEDULER
    device_type = "ClusterSplitK"

    @classmethod
    def is_used(cls, c: TmaConfig) -> bool:
        return c.cluster_k > 1

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        only_splits = c.least_ctas == c.cluster_k and not c.stream_k
        yield c.cluster_k == 1 or only_splits, "a cluster that splits K neither multicasts nor streams"

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        c = schedule.config
        tile_us = (c.cluster_k > 1) * k.cluster_reduction_us + _received_bytes(c) * (k.cluster_reduction_kb_ns / 1e6)
        yield Term.FIXUP_US, schedule.whole_waves * tile_us

    def buffers(self) -> Iterable[Buffer]:
        yield Buffer("reduction", int(_received_bytes(self.tile.config)), 16)

    def barriers(self) -> Iterable[Barrier]:
        yield Barrier("reduction_empty", self.tile.warps)
        yield Barrier("reduction_full", "reduced_warps()")

    def definitions(self) -> str:
        return constants(REDUCING_RANKS=int(_reducing_ranks(self.tile.config)))


def _warps(c: Configs) -> Counts:
    return c.consumers * (WARPGROUP // WARP)


def _reducing_ranks(c: Configs) -> Counts:
    """The ranks that share the adding and storing, warp by warp. A store through shared memory needs all its warps."""
    return np.where(c.direct_store, np.minimum(c.cluster_k, _warps(c)), 1)


def _received_bytes(c: Configs) -> Counts:
    """By the rank that reduces the most warps."""
    warps = _warps(c)
    return (c.cluster_k - 1) * ceil_div(warps, _reducing_ranks(c)) * (c.tile_m * c.tile_n * ACCUMULATOR_BYTES // warps)
