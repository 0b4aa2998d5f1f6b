"""The few kernels that untuned dispatch picks from. `shortlist.json` lists them for each sort of work."""

import json
from dataclasses import replace
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.blueprint import tiling_of, with_most_stages
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.kind import kind_of
from tilewright.kernels.hopper.rules import depths, has_enough_steps, why_illegal
from tilewright.kernels.hopper.tilings import promotes
from tilewright.kernels.problem import MAX_EXTENT, Major, Problem

SHORTLIST_FILE = Path(__file__).with_name("shortlist.json")
ALIGNED_ONLY = "aligned_only"  # marks an entry whose predicated stores would spill
NARROW_N, WIDE_N = 1536, 6144  # plain products are the commonest, so they get a list for each width


class Sort(StrEnum):
    """What most narrows the choice of tiles."""

    GATED = "gated"
    BLOCK_SCALED = "block_scaled"
    PROMOTED = "promoted"
    FUSED = "fused"
    TRANSPOSED = "transposed"
    NARROW = "narrow"
    WIDE = "wide"
    PLAIN = "plain"

    @staticmethod
    def of(problem: Problem) -> "Sort":
        kind = kind_of(problem)
        holds = {
            Sort.GATED: kind.planes > 1,
            Sort.BLOCK_SCALED: kind.block_scaled,
            Sort.PROMOTED: promotes(kind),
            Sort.FUSED: kind.epilogue != IDENTITY,
            Sort.TRANSPOSED: (kind.a_major, kind.b_major) != (Major.K, Major.K),
            Sort.NARROW: problem.n <= NARROW_N,
            Sort.WIDE: problem.n > WIDE_N,
        }
        return next(filter(holds.get, holds), Sort.PLAIN)


def shortlist(problem: Problem, gpu: Gpu) -> tuple[HopperConfig, ...]:
    configs = _legal_for_long_k(Sort.of(problem), kind_of(problem), gpu)
    return tuple(config for config in configs if has_enough_steps(config, problem.k))


def entry_of(config: HopperConfig, kind: Problem) -> dict[str, int]:
    """As the file holds it: its depth is in bytes, and its stages are left to follow from the kind."""
    usual = HopperConfig(0, 0, config.tile_k, config.stages).knobs()
    unusual = {name: value for name, value in config.knobs().items() if value != usual[name]}
    return unusual | {"depth_bytes": config.tile_k * kind.dtype.bytes}


@lru_cache(maxsize=64)
def _legal_for_long_k(sort: Sort, kind: Problem, gpu: Gpu) -> tuple[HopperConfig, ...]:
    configs, longest = [], replace(kind, k=MAX_EXTENT)
    for knobs in json.loads(SHORTLIST_FILE.read_text(encoding="utf-8"))[sort]:
        if knobs.pop(ALIGNED_ONLY, False) and not kind.out_aligned:
            continue
        tile_k = min(depths(kind)[-1], knobs.pop("depth_bytes") // kind.dtype.bytes)
        sketch = HopperConfig(**knobs, tile_k=tile_k, stages=0)
        if tiling_of(sketch, kind):
            configs.append(with_most_stages(sketch, kind, gpu))
    return tuple(dict.fromkeys(config for config in configs if not why_illegal(config, longest, gpu)))
