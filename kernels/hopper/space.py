"""The configs worth trying: the algebra's tiles under every schedule, less those that a problem has no use for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.blueprint import tiling_of, with_most_stages
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.correction import predict_us
from tilewright.kernels.hopper.division import band_rows, ceil_div
from tilewright.kernels.hopper.kind import kind_of, repacked
from tilewright.kernels.hopper.rules import CREWS, DEPTHS_BYTES, depths, why_illegal
from tilewright.kernels.hopper.shortlist import shortlist
from tilewright.kernels.hopper.table import Table
from tilewright.kernels.hopper.tilings import promotes, tile_shapes
from tilewright.kernels.hopper.work import Work
from tilewright.kernels.problem import Grouping, Problem
from tilewright.layouts.atoms import WARPGROUP, WGMMA_ROWS

HOPELESS = 2.0  # times the least predicted time
SMALL_TILE = 64 * 128  # up to this area, two CTAs may share an SM and stages may be deep
FEW_VALUES = 16  # a thread stores this many directly, and twice as many either way
MULTICASTS = ((2, 1), (1, 2))
WIDE_MULTICASTS = ((2, 2), (4, 1), (1, 4))
CLUSTER_SPLITS = (2, 3, 4, 6, 8)
STREAM_SHARERS = (2, 4, 8)
SLICES = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 64)
SLICED_MULTICASTS = ((1, 1), *MULTICASTS, *WIDE_MULTICASTS, (4, 2))  # a cluster may cover a small output whole
OTHER_BANDS = (512, 1024, 4096)
BRIEF_FLOPS = 2e10  # past this, how a kernel starts hardly matters


def search_space(problem: Problem, gpu: Gpu) -> list[HopperConfig]:
    configs, table = _candidates(kind_of(problem), gpu)
    useful = np.flatnonzero(_is_useful(Work(table, problem, gpu), problem))
    work = Work(table.rows(useful), problem, gpu)
    times_us = predict_us(work)
    kept: list[int] = []
    for place in times_us.argsort(kind="stable"):
        if kept and times_us[place] > HOPELESS * times_us[kept[0]]:
            break
        if not why_illegal(configs[useful[place]], problem, gpu):
            kept.append(place)
    launches = (
        each
        for place in sorted(kept)
        for banded in _bands(configs[useful[place]], problem, int(work.division.tiles_m[place]))
        for each in _starts(banded, problem, work.steps[place])
    )
    return list(dict.fromkeys([*launches, *shortlist(problem, gpu)]))


@lru_cache(maxsize=16)
def _candidates(kind: Problem, gpu: Gpu) -> tuple[list[HopperConfig], Table]:
    configs = list(dict.fromkeys(config for tile in _tiles(kind) for config in _schedules(tile, kind, gpu)))
    return configs, Table.of(configs, kind)


def _tiles(kind: Problem) -> Iterator[HopperConfig]:
    for (consumers, ctas_per_sm), pingpong, swap in product(CREWS, (False, True), (False, True)):
        if pingpong and (consumers != 2 or promotes(kind)):
            continue
        for (rows, cols), tile_k in product(tile_shapes(1 if pingpong else consumers), depths(kind)):
            tile_m, tile_n = (cols, rows) if swap else (rows, cols)
            tile = HopperConfig(tile_m, tile_n, tile_k, 0, consumers, swap, pingpong, ctas_per_sm)
            if _is_well_proportioned(tile, rows, cols, kind) and (tiling := tiling_of(tile, kind)):
                values = tiling.values // kind.planes
                stores = [True] * (values <= 2 * FEW_VALUES) + [False] * (values > FEW_VALUES)
                yield from (replace(tile, direct_store=direct) for direct in stores)


def _is_well_proportioned(tile: HopperConfig, rows: int, cols: int, kind: Problem) -> bool:
    """Leaves out legal tiles that a neighbour matches, since each one is a kernel to compile."""
    area, is_deep = rows * cols, tile.tile_k * kind.dtype.bytes > DEPTHS_BYTES[0]
    alone = tile.consumers == 1
    return (
        (cols % 16 == 0 or (tile.swap and cols < 3 * WGMMA_ROWS))
        and (area <= SMALL_TILE * kind.planes if alone or tile.ctas_per_sm > 1 else area >= SMALL_TILE // 2)
        and (alone or tile.ctas_per_sm == 1)
        and (not alone or rows <= WGMMA_ROWS * (2 if tile.swap else 1))
        and (alone or tile.pingpong or rows % (WGMMA_ROWS * tile.consumers) == 0 or area > 4 * SMALL_TILE)
        and (not tile.pingpong or rows <= 2 * WGMMA_ROWS)
        and (not is_deep or rows + cols <= 3 * WGMMA_ROWS + 32)
    )


def _schedules(tile: HopperConfig, kind: Problem, gpu: Gpu) -> Iterator[HopperConfig]:
    plain = with_most_stages(tile, kind, gpu)
    if plain.stages < 3:
        return
    alone_on_sm, cooperative = tile.ctas_per_sm == 1, not tile.pingpong
    is_small = tile.tile_m * tile.tile_n <= SMALL_TILE * kind.planes
    pairs = [plain, *(_variant(plain, cluster_m=m, cluster_n=n) for m, n in MULTICASTS if alone_on_sm)]
    yield from pairs
    if not alone_on_sm:
        yield _variant(plain, leave_room=True)
    if cooperative and alone_on_sm and tile.tile_m % 32 == tile.tile_n % 32 == 0:
        yield from (_variant(plain, cluster_m=m, cluster_n=n) for m, n in WIDE_MULTICASTS)
    if cooperative and alone_on_sm and kind.planes == 1:  # a gate promises to need no workspace
        yield from (
            _variant(base, stream_k=sharers) for base in pairs[: 1 if is_small else 3] for sharers in STREAM_SHARERS
        )
    if cooperative and tile.tile_m % 64 == tile.tile_n % 64 == 0:
        for (m, n), slices in product(SLICED_MULTICASTS[: None if alone_on_sm else 1], SLICES):
            yield _variant(plain, cluster_m=m, cluster_n=n, slices=slices)
    values = tile.tile_m * tile.tile_n // (WARPGROUP * tile.consumers * kind.planes)
    stores = {tile.direct_store, tile.direct_store or values <= 4 * FEW_VALUES}  # the ranks share a direct store
    for parts, direct in product(CLUSTER_SPLITS if cooperative else (), sorted(stores)):
        split = with_most_stages(_variant(tile, cluster_k=parts, direct_store=direct), kind, gpu)
        if split.stages >= 4:
            yield split


def _bands(config: HopperConfig, problem: Problem, tiles_m: int) -> list[HopperConfig]:
    """One for each order of tiles. It matters even in a single wave, since it decides which SMs share their loads."""
    groups = problem.batch if problem.grouping is Grouping.M else 1  # a band ends where its group does
    if problem.m <= groups * min(OTHER_BANDS):
        return [config]
    orders: dict[int, HopperConfig] = {}
    for banded in (config, *(_variant(config, band=band) for band in OTHER_BANDS)):
        orders.setdefault(int(band_rows(banded, ceil_div(tiles_m, groups))), banded)
    return list(orders.values())


def _starts(config: HopperConfig, problem: Problem, steps: int) -> Iterator[HopperConfig]:
    """The ways to overlap the previous kernel that may matter for this problem."""
    yield config
    if problem.flops < BRIEF_FLOPS and problem.grouping is Grouping.NONE and not any(repacked(problem)):
        if config.ctas_per_sm == 1:
            yield _variant(config, prefetch=config.stages)
            if config.stages < steps and problem.flops < BRIEF_FLOPS / 4:
                yield _variant(config, prefetch=2 * config.stages)
        else:  # it may start while the kernel before it still needs all of DRAM's bandwidth
            yield from (_variant(config, prefetch=ahead, late_signal=True) for ahead in (0, 2, config.stages))
            yield _variant(config, prefetch=2)


def _variant(base: HopperConfig, **knobs: Any) -> HopperConfig:
    return HopperConfig(**vars(base) | knobs)  # `replace` takes twice as long


def _is_useful(work: Work, problem: Problem) -> np.ndarray:
    c, d = work.c, work.division
    tile_n = c.tile_n // problem.planes
    tiles_m, tiles_n = ceil_div(problem.m, c.tile_m), ceil_div(problem.n, tile_n)
    m_step, n_step = np.where(c.swap, 16, WGMMA_ROWS), np.where(c.swap, WGMMA_ROWS, 16)
    narrowest = ((c.tile_m - m_step) * tiles_m < problem.m) & ((tile_n - n_step) * tiles_n < problem.n)
    clusters_filled = (tiles_m >= c.cluster_m) & (tiles_n >= c.cluster_n)
    streamed = d.tiles - d.whole_tiles
    streams = (c.stream_k == 0) | ((streamed > 0) & (d.streaming_clusters > streamed * (c.stream_k // 2)))
    one_wave = d.tiles <= d.clusters
    splits = (d.slices == c.slices) & (one_wave | (c.slices * c.cluster_k == 1))
    return narrowest & clusters_filled & streams & splits & (~one_wave | (c.leave_room == 0))
