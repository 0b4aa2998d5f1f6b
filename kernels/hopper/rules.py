"""Which problems the family takes, and which configs are legal, each rule with its reason."""

from collections.abc import Iterator
from functools import lru_cache

from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.blueprint import MAX_STAGES, Blueprint
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.division import ceil_div
from tilewright.kernels.hopper.kind import kind_of, repacked
from tilewright.kernels.hopper.tilings import MAX_COLS, MAX_ROWS, promotes
from tilewright.kernels.problem import ALIGNMENT_BYTES, SCALE_BLOCK, Grouping, Precision, Problem
from tilewright.layouts.atoms import WGMMA_ROWS

DEPTHS_BYTES = (128, 256)
CREWS = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2))  # consumers in a CTA, and CTAs on an SM
MAX_CLUSTER = 8
MIN_SPAN_BYTES = 32  # the narrowest swizzle
MAX_REPACKED_BYTES = 2**30 * ALIGNMENT_BYTES  # the repack counts 16-byte vectors with an int


def depths(kind: Problem) -> list[int]:
    return [depth_bytes // kind.dtype.bytes for depth_bytes in DEPTHS_BYTES[: 1 if promotes(kind) else None]]


def why_unsupported(problem: Problem, gpu: Gpu) -> str | None:
    return _first_broken(_support(problem, gpu))


def why_illegal(config: HopperConfig, problem: Problem, gpu: Gpu) -> str | None:
    return (
        _first_broken(_launch_rules(config, problem))
        or why_unbuildable(config.compiled(), kind_of(problem), gpu)
        or (why_unbuildable(config.compiled(), kind_of(problem, sliced=True), gpu) if config.slices > 1 else None)
    )


@lru_cache(maxsize=2**15)
def why_unbuildable(config: HopperConfig, kind: Problem, gpu: Gpu) -> str | None:
    return _first_broken(_schedule_rules(config, kind)) or _first_broken(_fit_rules(Blueprint(config, kind, gpu)))


def has_enough_steps(config: HopperConfig, k: int) -> bool:
    return config.cluster_k * config.slices <= ceil_div(k, config.tile_k)


Rules = Iterator[tuple[bool, str]]  # what must hold, and what is wrong if it does not; each may rely on those before


def _first_broken(rules: Rules) -> str | None:
    return next((reason for holds, reason in rules if not holds), None)


def _support(p: Problem, gpu: Gpu) -> Rules:
    yield gpu.capability == 90, f"wgmma needs sm_90, not sm_{gpu.capability}"
    pairs = p.dtype is p.b_dtype or (p.dtype.is_fp8 and p.b_dtype.is_fp8)
    yield pairs and p.dtype not in (DType.FP64, DType.INT32), f"wgmma does not multiply {p.dtype} by {p.b_dtype}"
    yield p.dtype is not DType.FP32 or p.precision is Precision.TF32, "wgmma multiplies fp32 only as tf32"
    yield p.out_dtype is not DType.FP64, "it does not write fp64"
    yield p.k > 0, "TMA cannot describe an operand with no K"
    yield p.grouping is not Grouping.K, "TMA cannot stop at the end of a group along K"
    yield not p.block_scaled or (p.dtype.is_fp8 and p.planes == 1), "block scales go with one FP8 product"
    for copied, rows in zip(repacked(p), (p.m, p.n), strict=True):
        padded_bytes = p.batch * (rows + ALIGNMENT_BYTES) * (p.k + ALIGNMENT_BYTES) * p.dtype.bytes
        yield not copied or padded_bytes < MAX_REPACKED_BYTES, "an operand is too large to repack"


def _launch_rules(c: HopperConfig, p: Problem) -> Rules:
    yield min(c.tile_k, c.cluster_k, c.slices, c.band) > 0 <= min(c.stream_k, c.prefetch), "a count is out of range"
    yield max(c.stream_k, c.prefetch) <= 1024, "a count is out of range"
    yield has_enough_steps(c, p.k), "K has fewer steps than parts"
    yield c.slices == 1 or not c.stream_k, "K is either streamed or sliced"
    yield c.slices == 1 or (p.planes == 1 and p.grouping is Grouping.NONE), "gates and groups cannot be sliced"


def _schedule_rules(c: HopperConfig, kind: Problem) -> Rules:
    rows, cols = (c.tile_n, c.tile_m) if c.swap else (c.tile_m, c.tile_n)
    multicasts = c.cluster_m * c.cluster_n > 1
    yield rows in range(WGMMA_ROWS, MAX_ROWS + 1, WGMMA_ROWS) and 0 < cols <= MAX_COLS, "no tile has these sides"
    yield c.tile_k * kind.dtype.bytes in DEPTHS_BYTES, "a stage must be 128 or 256 bytes deep"
    yield not promotes(kind) or c.tile_k == SCALE_BLOCK, "FP8 sums are promoted every 128 of K"
    yield 2 <= c.stages <= MAX_STAGES, f"the ring needs 2 to {MAX_STAGES} stages"
    yield (c.consumers, c.ctas_per_sm) in CREWS, "too many warpgroups for an SM"
    yield {c.cluster_m, c.cluster_n} <= {1, 2, 4}, "1, 2 or 4 CTAs share a tile"
    yield c.least_ctas <= MAX_CLUSTER, f"a cluster has at most {MAX_CLUSTER} CTAs"
    yield c.cluster_k == 1 or not (multicasts or c.stream_k), "a cluster that splits K neither multicasts nor streams"
    yield not c.pingpong or (c.consumers == 2 and not c.splits_k), "ping-pong takes two consumers and the whole of K"
    yield not c.stream_k or kind.grouping is Grouping.NONE, "the host cannot stream tiles that it cannot count"


def _fit_rules(it: Blueprint) -> Rules:
    yield it.found_tiling is not None, "no division of the tile into instructions is exact and fits the registers"
    narrowest = min(it.a.tile.span_bytes, it.b.tile.span_bytes)
    yield narrowest >= MIN_SPAN_BYTES, "an instruction's side is too narrow for a transposed operand"
    yield it.spare_bytes >= 0, "the stages do not fit in shared memory"
    if not it.config.direct_store:
        yield it.staging.span_bytes >= MIN_SPAN_BYTES, "an instruction is too narrow for a staged store"
        yield it.buffers > 0, "the stages leave no shared memory for the store"
