"""Which problems the family takes, and which configs are legal: the family's own rules, then those of the parts."""

from functools import lru_cache

from tilewright.kernels.common.sum_slices import signature_of_slices
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.parts import parts_for, select
from tilewright.kernels.hopper.tilings import MAX_COLS, MAX_ROWS, new_traits, sides, tiling_of
from tilewright.kernels.problem import Problem
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.part import Rules, first_broken
from tilewright.kernels.tma.schedule import ceil_div
from tilewright.kernels.tma.selection import Selection
from tilewright.layouts.atoms import WGMMA_ROWS


@lru_cache(maxsize=256)
def why_unsupported(problem: Problem, gpu: Gpu) -> str | None:
    if not gpu.is_hopper:
        return f"wgmma needs sm_90, not sm_{gpu.capability}"
    return first_broken(select(problem).problem_rules(problem))


def why_illegal(c: TmaConfig, selection: Selection, n: int, k: int, gpu: Gpu) -> str | None:
    """Legality depends on no other size."""
    reason = first_broken(_launch_rules(c, selection, k)) or _why_unbuildable(c.compiled(), selection, gpu)
    if reason or c.slices == 1:
        return reason
    return _why_unbuildable(c.compiled(), parts_for(signature_of_slices(selection.signature, n)), gpu)


def has_enough_k_tiles(c: TmaConfig, k: int) -> bool:
    return c.cluster_k * c.slices <= ceil_div(k, c.tile_k)


def _launch_rules(c: TmaConfig, selection: Selection, k: int) -> Rules:
    yield min(c.tile_k, c.cluster_k, c.slices, c.band) > 0 <= min(c.stream_k, c.prefetch), "a count is out of range"
    yield max(c.stream_k, c.prefetch) <= 1024, "a count is out of range"
    yield has_enough_k_tiles(c, k), "K has fewer k-tiles than parts"
    yield c.slices == 1 or not c.stream_k, "K is either streamed or sliced"
    can_slice = selection.signature.planes == 1 and selection.scheduler.counts_tiles
    yield c.slices == 1 or can_slice, "gates and groups cannot be sliced"
    is_basic = selection.signature.epilogue.is_basic and selection.signature.sibling_count == 1
    yield c.slices == 1 or is_basic, "the kernel that adds slices lacks siblings, casts, reductions and pairs"


@lru_cache(maxsize=2**15)
def _why_unbuildable(c: TmaConfig, selection: Selection, gpu: Gpu) -> str | None:
    return first_broken(_kernel_rules(c, selection, gpu))


def _kernel_rules(c: TmaConfig, selection: Selection, gpu: Gpu) -> Rules:
    rows, cols = sides(c)
    yield rows in range(WGMMA_ROWS, MAX_ROWS + 1, WGMMA_ROWS) and 0 < cols <= MAX_COLS, "no tile has these sides"
    yield from selection.config_rules(c)
    yield (
        tiling_of(c, selection) is not None,
        "no division of the tile into instructions is exact and fits the registers",
    )
    yield from new_traits(c, selection, gpu).fit_rules()
