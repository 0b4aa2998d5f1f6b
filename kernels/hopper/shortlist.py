"""The few kernels that untuned dispatch picks from. `shortlist.json` lists them by class of workload and weight."""

import json
from bisect import bisect_left
from enum import StrEnum
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.epilogue_entries import Entry, adapted
from tilewright.kernels.hopper.grouped_entries import grouped_entries
from tilewright.kernels.hopper.mainloops.block_scaled import BlockScaledMainLoop
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.hopper.rules import has_enough_k_tiles, why_illegal
from tilewright.kernels.hopper.tilings import tiling_of, with_most_stages
from tilewright.kernels.problem import MAX_EXTENT, Major, Problem
from tilewright.kernels.tma.selection import GROUPED, Selection

SHORTLIST_FILE = Path(__file__).with_name("shortlist.json")
ALIGNED_ONLY = "aligned_only"  # marks an entry whose predicated stores would spill
# A call of this much work meets the power cap, which the model's rested bursts do not. There, multicast wins.
LONG_FLOPS = 2**39
_LARGE = {"consumers": 2, "depth_bytes": 128}
_FOR_LONG_CALLS = [
    _LARGE | {"tile_m": 128, "tile_n": 128, "pingpong": True, "cluster_n": 2, "band": 4096},
    _LARGE | {"tile_m": 128, "tile_n": 128, "pingpong": True, "cluster_m": 2, "band": 512},
    *(_LARGE | {"tile_m": rows, "tile_n": 256, "swap": True, "cluster_n": 2} for rows in (128, 144, 176)),
]


class WorkloadClass(StrEnum):
    """What most narrows the choice of tiles."""

    QUANTISED_GATED = "quantised_gated"
    QUANTISED = "quantised"
    FP32_GATED = "fp32_gated"
    FP32 = "fp32"
    GATED = "gated"
    BLOCK_SCALED = "block_scaled"
    PROMOTED = "promoted"
    FUSED = "fused"
    TRANSPOSED_A = "transposed_a"
    TRANSPOSED = "transposed"
    PLAIN = "plain"

    @classmethod
    def of(cls, problem: Problem) -> "WorkloadClass":
        return cls.every(problem)[0]

    @classmethod
    def every(cls, problem: Problem) -> list["WorkloadClass"]:
        """That it fits, the narrowest first."""
        selection = select(problem)
        signature = selection.signature
        holds = {
            cls.QUANTISED_GATED: selection.mainloop.decodes and signature.planes > 1,
            cls.QUANTISED: selection.mainloop.decodes,
            cls.FP32_GATED: signature.is_full_fp32 and signature.planes > 1,
            cls.FP32: signature.is_full_fp32,
            cls.GATED: signature.planes > 1,
            cls.BLOCK_SCALED: selection.mainloop is BlockScaledMainLoop,
            cls.PROMOTED: selection.mainloop.promotes,
            cls.FUSED: signature.epilogue != IDENTITY,
            cls.TRANSPOSED_A: signature.a_major is not Major.K,
            cls.TRANSPOSED: signature.b_major is not Major.K,
        }
        return [*filter(holds.get, holds), cls.PLAIN]


# The commonest classes have a list for each range of N and of K. N decides which tiles fill a wave, and K whether
# stores must overlap the main loop. Neither depends on M, so a weight keeps to one list.
_SHORT_K = (1536,)
_RANGE_ENDS: dict[WorkloadClass, tuple[tuple[int, ...], tuple[int, ...]]] = {
    WorkloadClass.QUANTISED: ((1536, 6144, 12288), ()),
    WorkloadClass.GATED: ((6144,), _SHORT_K),
    WorkloadClass.BLOCK_SCALED: ((6144,), ()),
    WorkloadClass.PROMOTED: ((1536, 6144), _SHORT_K),
    WorkloadClass.TRANSPOSED: ((1536, 6144), _SHORT_K),
    WorkloadClass.PLAIN: ((1536, 3072, 6144, 12288), _SHORT_K),
}


class ListKey(NamedTuple):
    workload: WorkloadClass
    most_n: int
    most_k: int

    @classmethod
    def of(cls, workload: WorkloadClass, problem: Problem) -> Self:
        sized = zip(_range_ends(workload), (problem.n, problem.k), strict=True)
        return cls(workload, *(ends[bisect_left(ends[:-1], size)] for ends, size in sized))

    @classmethod
    def every(cls) -> list[Self]:
        return [cls(workload, *ends) for workload in WorkloadClass for ends in product(*_range_ends(workload))]

    def __str__(self) -> str:
        ends = (f", {side} to {end}" for side, end in (("N", self.most_n), ("K", self.most_k)) if end < MAX_EXTENT)
        return self.workload + "".join(ends)


def _range_ends(workload: WorkloadClass) -> list[tuple[int, ...]]:
    return [(*ends, MAX_EXTENT) for ends in _RANGE_ENDS.get(workload, ((), ()))]


def shortlist(problem: Problem, gpu: Gpu) -> tuple[HopperConfig, ...]:
    if select(problem).calibration == GROUPED:
        return tuple([it for it in _legal_for_groups(select(problem), gpu) if has_enough_k_tiles(it, problem.k)])
    workload, *broader = WorkloadClass.every(problem)
    # One list serves epilogues of every width and layout, so the plain product's adds the tiles that suit this one.
    borrows = workload is WorkloadClass.FUSED and problem.out_aligned and problem.dtype.bits == 16
    is_long = borrows and problem.batch == 1 and problem.flops >= LONG_FLOPS
    keys = tuple(ListKey.of(each, problem) for each in (workload, *broader[:borrows]))
    configs = _legal_for_long_k(keys, select(problem), gpu, is_long)
    if is_long:
        configs = tuple(config for config in configs if config.cluster_m * config.cluster_n > 1) or configs
    return tuple([config for config in configs if has_enough_k_tiles(config, problem.k)])


def entry_of(config: HopperConfig, dtype: DType) -> dict[str, int]:
    """As the file holds it: its depth is in bytes, and its stages are left to follow from the signature."""
    usual = HopperConfig(0, 0, config.tile_k, config.stages).knobs()
    unusual = {name: value for name, value in config.knobs().items() if value != usual[name]}
    return unusual | {"depth_bytes": dtype.size_bytes(config.tile_k)}


@cache
def _listed() -> dict[str, list[Entry]]:
    return json.loads(SHORTLIST_FILE.read_text(encoding="utf-8"))


@lru_cache(maxsize=256)
def _legal_for_long_k(
    keys: tuple[ListKey, ...], selection: Selection, gpu: Gpu, is_long: bool
) -> tuple[HopperConfig, ...]:
    entries = [entry for key in keys for entry in _listed()[str(key)]]
    return _legal(list(map(dict, [*entries, *_FOR_LONG_CALLS * is_long])), selection, gpu)


@lru_cache(maxsize=64)
def _legal_for_groups(selection: Selection, gpu: Gpu) -> tuple[HopperConfig, ...]:
    return _legal(grouped_entries(selection.signature), selection, gpu)


def _legal(entries: list[Entry], selection: Selection, gpu: Gpu) -> tuple[HopperConfig, ...]:
    configs, signature = [], selection.signature
    for knobs in adapted(entries, signature.epilogue):
        if knobs.pop(ALIGNED_ONLY, False) and not signature.out_aligned:
            continue
        depths = selection.mainloop.depths(signature)
        tile_k = min(max(knobs.pop("depth_bytes") * 8 // signature.dtype.bits, depths[0]), depths[-1])
        sketch = HopperConfig(**knobs, tile_k=tile_k, stages=0)
        if tiling_of(sketch, selection):
            configs.append(with_most_stages(sketch, selection, gpu))
    return tuple(dict.fromkeys(config for config in configs if not why_illegal(config, selection, 1, MAX_EXTENT, gpu)))
