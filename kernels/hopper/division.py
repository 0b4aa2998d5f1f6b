"""How a problem's tiles and K steps are shared among clusters. It takes one config's numbers, or arrays of many."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import Grouping, Problem
from tilewright.layouts.atoms import WARP, WARPGROUP

_WARPS = WARPGROUP // WARP

Counts = Any  # an int, or an array with one for each config


@dataclass(frozen=True, slots=True)
class Division:
    """Tiles are those of whole clusters."""

    tiles_m: Counts
    tiles_n: Counts
    steps: Counts
    slices: Counts
    tiles: Counts
    clusters: Counts
    whole_tiles: Counts
    streaming_clusters: Counts


def ceil_div(a: Counts, b: Counts) -> Counts:
    return -(-a // b)


def tile_counts(c: Any, problem: Problem) -> tuple[Counts, Counts, Counts]:
    """Along M, along N, and in all. Groups are taken to be of random sizes, so that each wastes half a tile."""
    rows = c.tile_m * c.cluster_m
    tiles_m, tiles_n = ceil_div(problem.m, rows), ceil_div(problem.n, c.tile_n // problem.planes * c.cluster_n)
    if problem.grouping is Grouping.NONE:
        return tiles_m, tiles_n, problem.batch * tiles_m * tiles_n
    return tiles_m, tiles_n, np.maximum(tiles_m + problem.batch // 2, min(problem.batch, problem.m)) * tiles_n


def slices_of(c: Any, problem: Problem, gpu: Gpu) -> Counts:
    """No more than give each SM two tiles, which bounds the workspace whatever M is."""
    ctas = tile_counts(c, problem)[2] * c.cluster_m * c.cluster_n
    return np.maximum(1, np.minimum(c.slices, 2 * gpu.sm_count // ctas))


def band_rows(c: Any, tiles_m: Counts) -> Counts:
    """Clusters take the tiles of a band column by column, so this many neighbours read the same part of B."""
    nearest = (2 * c.band // (c.tile_m * c.cluster_m) + 1) // 2
    return np.minimum(np.maximum(nearest, 1), tiles_m)


def owners(c: Any) -> Counts:
    """The ranks of a split that share the adding and storing, warp by warp. A staged store needs all its warps."""
    return np.where(c.direct_store, np.minimum(c.cluster_k, _WARPS * c.consumers), 1)


def inbox_tiles(c: Any) -> Counts:
    """What the busiest of them receives."""
    warps = _WARPS * c.consumers
    return (c.cluster_k - 1) * ceil_div(warps, owners(c)) / warps


def divide(c: Any, problem: Problem, gpu: Gpu, resident_ctas: Counts) -> Division:
    tiles_m, tiles_n, tiles = tile_counts(c, problem)
    steps, slices = ceil_div(problem.k, c.tile_k), slices_of(c, problem, gpu)
    tiles = tiles * slices
    ctas = np.where(c.leave_room, np.minimum(resident_ctas, gpu.sm_count), resident_ctas)
    room = np.maximum(1, ctas // (c.cluster_m * c.cluster_n * c.cluster_k))
    streamed = tiles % room * (c.stream_k > 0)
    streaming = np.minimum(room, streamed * np.minimum(c.stream_k, steps))
    # The fewest clusters that need no more waves: the rest would only compete for memory and power.
    balanced = room if problem.grouping is Grouping.M else ceil_div(tiles, ceil_div(tiles, room))
    clusters = np.where(streamed == 0, balanced, np.where(tiles > room, room, streaming))
    return Division(tiles_m, tiles_n, steps, slices, tiles, clusters, tiles - streamed, streaming)
