"""What schedulers share: how many tiles and clusters there are, and the order of tiles in bands."""

from functools import reduce
from operator import add

import numpy as np

from tilewright.kernels.gpu import Gpu
from tilewright.kernels.params import FAST_DIVMOD, INT, PARTITION, Param
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.part import Call, Declared, Kind, Part, Rules
from tilewright.kernels.tma.schedule import Configs, Counts, TileSchedule, ceil_div

NEVER = 2**31 - 1


class Scheduler(Part):
    """A kernel has one. A split of K is a part of the same kind, whose device type wraps the scheduler's."""

    kind = Kind.SCHEDULER
    counts_tiles = True  # the host knows the tiles, so K may be streamed or sliced, and the first tile prefetched
    ragged_m = False  # A and the output are one matrix each, and a tile may start at any of its rows
    ragged_k = False  # A and B are one matrix each, and a tile takes only its group's part of K

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        yield cls.counts_tiles or not c.stream_k, "the host cannot stream k-tiles that it cannot count"

    @classmethod
    def tile_rows(cls, tile_m: Counts, problem: Problem) -> Counts:
        """Of the whole batch, for tiles of this height."""
        raise NotImplementedError

    @classmethod
    def k_tiles(cls, c: Configs, problem: Problem) -> Counts:
        """Of one tile."""
        return ceil_div(problem.k, c.tile_k)

    @classmethod
    def matrices_read(cls, problem: Problem) -> tuple[float, float]:
        """Of A, and of B."""
        return problem.batch, problem.batch

    @classmethod
    def dram_read_mb(cls, schedule: TileSchedule, a_mb: float, b_mb: float, waves: Counts) -> Counts:
        """What this order of tiles reads of the operands from DRAM."""
        raise NotImplementedError

    @classmethod
    def tile_counts(cls, c: Configs, problem: Problem, gpu: Gpu) -> tuple[Counts, Counts, Counts, Counts]:
        """Tiles along M, along N and in all, and the slices of K.

        Slices give each SM at most two tiles, which bounds the workspace whatever M is.
        """
        tiles_m = ceil_div(problem.m, c.tile_m * c.cluster_m)
        tile_n = c.tile_n // problem.planes
        tiles_n = ceil_div(reduce(add, [ceil_div(n, tile_n) for n in problem.widths]), c.cluster_n)
        tiles = cls.tile_rows(c.tile_m * c.cluster_m, problem) * tiles_n
        slices = np.maximum(1, np.minimum(c.slices, 2 * gpu.sm_count // (tiles * c.cluster_m * c.cluster_n)))
        return tiles_m, tiles_n, tiles * slices, slices

    @classmethod
    def schedule(cls, c: Configs, problem: Problem, gpu: Gpu, resident_ctas: Counts) -> TileSchedule:
        (tiles_m, tiles_n, tiles, slices), k_tiles = cls.tile_counts(c, problem, gpu), cls.k_tiles(c, problem)
        ctas = np.where(c.leave_room, np.minimum(resident_ctas, gpu.sm_count), resident_ctas)
        wave = np.maximum(1, ctas // (c.cluster_m * c.cluster_n * c.cluster_k))
        streamed = tiles % wave * (c.stream_k > 0)
        streaming = np.minimum(wave, streamed * np.minimum(c.stream_k, k_tiles))
        # The fewest clusters that need no more waves: the rest would only compete for memory and power.
        balanced = ceil_div(tiles, ceil_div(tiles, wave)) if cls.counts_tiles else wave
        clusters = np.where(streamed == 0, balanced, np.where(tiles > wave, wave, streaming))
        return TileSchedule(c, problem, gpu, tiles_m, tiles_n, k_tiles, slices, tiles, clusters, streamed, streaming)

    def params(self) -> Declared:
        yield Param("late_signal", INT, lambda call: call.config.late_signal)
        yield Param("m", INT, lambda call: call.problem.m)
        yield Param("n", INT, lambda call: call.problem.n)
        yield Param("last_m", INT, lambda call: _last_origin(call, 0))
        yield Param("last_n", INT, lambda call: _last_origin(call, 1))
        yield Param("tiles_n", INT, lambda call: call.schedule.tiles_n)
        yield Param("band_tiles", FAST_DIVMOD, lambda call: call.schedule.band_rows * call.schedule.tiles_n)
        yield Param("band_rows", FAST_DIVMOD, lambda call: call.schedule.band_rows)
        yield Param("k_ranges", PARTITION, _k_ranges)


def _last_origin(call: Call, axis: int) -> int:
    """No tile starts later. TMA is slow past an edge, so the last tile moves back if it may."""
    return call.schedule.last_origins[axis] if call.last_tile_moves[axis] else NEVER


def _k_ranges(call: Call) -> tuple[int, int]:
    """A tile's k-tiles, over the slices and the cluster's ranks along K."""
    return call.schedule.k_tiles, call.schedule.slices * call.config.cluster_k
