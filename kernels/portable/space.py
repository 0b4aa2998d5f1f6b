"""Which configs are legal, and which of those are worth searching."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product

from tilewright.kernels.gpu import MAX_REGISTERS, Gpu
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.portable.geometry import (
    LDMATRIX_WORDS,
    REGISTER_BYTES,
    Geometry,
    OperandTile,
    atom_for,
    geometry_of,
    uses_fma,
)
from tilewright.kernels.problem import Problem
from tilewright.layouts.atoms import MmaAtom
from tilewright.layouts.tiling import Tiling, tilings

MAX_SUM_REGISTERS = 128
MAX_WARPS = 8  # more could not each have all of a thread's registers
MAX_COPIES = 48  # a thread's copies for one stage are unrolled
MAX_UNROLLED_FMAS = 2048  # a longer stage takes seconds to compile, and strains the instruction cache
SIDES = (8, 16, 32, 64, 128, 256)
WARPS = (1, 2, 4, 8)
REPEATS = (1, 2, 4, 8)  # of an atom in each warp, along one axis
STAGES = range(2, 9)
LEAST_SEARCHED_STAGES = 3
KNOB_VALUES = {"tile_m": SIDES, "tile_n": SIDES, "tile_k": SIDES, "warps_m": WARPS, "warps_n": WARPS, "stages": STAGES}

# For untuned calls, which cannot wait for the space to be enumerated. Small tiles wait on memory, so they look further.
_LADDER = (
    PortableConfig(32, 32, stages=6),
    PortableConfig(32, 64, stages=6),
    PortableConfig(64, 64, stages=6),
    PortableConfig(64, 128, stages=4),
    PortableConfig(128, 128, warps_m=4, warps_n=2, stages=4),
    PortableConfig(128, 256, warps_m=2, warps_n=4, stages=4),
)


def why_illegal(geometry: Geometry) -> str | None:
    config = geometry.config
    for name, value in config.knobs().items():
        if value not in KNOB_VALUES[name]:
            return f"{name} is {value}, not one of {', '.join(map(str, KNOB_VALUES[name]))}"
    if config.warps_m * config.warps_n > MAX_WARPS:
        return f"it has {config.warps_m * config.warps_n} warps, more than {MAX_WARPS}"
    if not (geometry.a.atoms and geometry.b.atoms):
        return f"its tile is smaller than one {geometry.tiling.atom.shape} atom for each warp"
    if config.tile_k < 2 * geometry.step_k:
        return f"tile_k is {config.tile_k}, less than two steps of {geometry.step_k}"
    if reason := _why_unmovable("A", geometry.a) or _why_unmovable("B", geometry.b):
        return reason
    if geometry.copies > MAX_COPIES:
        return f"each thread would make {geometry.copies} copies a stage, more than {MAX_COPIES}"
    if geometry.registers > MAX_REGISTERS:
        return f"each thread needs about {geometry.registers} registers, more than {MAX_REGISTERS}"
    if geometry.smem_bytes > geometry.gpu.smem_per_cta_bytes():
        return f"it needs {geometry.smem_bytes} bytes of shared memory, more than {geometry.gpu.smem_per_cta_bytes()}"
    return None


def _why_unmovable(name: str, tile: OperandTile) -> str | None:
    if not tile.copy_elements <= tile.line <= tile.copy_elements * tile.copying_threads:
        return f"its threads cannot copy {name} in whole lines of {tile.line}, {tile.copy_elements} at a time"
    if tile.uses_ldmatrix and tile.fragment_bytes < LDMATRIX_WORDS * REGISTER_BYTES:
        return f"each warp's part of {name} is smaller than one ldmatrix"
    return None


@lru_cache(maxsize=256)
def search_space(kind: Problem, gpu: Gpu) -> tuple[PortableConfig, ...]:
    """The legal configs, with only the arrangement of warps that loads the fewest fragments for each tile."""
    best: dict[tuple[int, ...], Geometry] = {}
    for tiling, depth, stages in product(_tilings(atom_for(kind, gpu)), _depths(kind), _stages(kind)):
        config = PortableConfig(tiling.rows, tiling.cols, depth, *tiling.groups, stages)
        geometry = geometry_of(config, kind, gpu)
        is_too_long = uses_fma(kind) and tiling.values * depth > MAX_UNROLLED_FMAS
        if not is_too_long and not why_illegal(geometry):
            key = (config.tile_m, config.tile_n, config.tile_k, geometry.threads, stages)
            best[key] = min(best.get(key, geometry), geometry, key=_fragments)
    return tuple(best[key].config for key in sorted(best))


def _fragments(geometry: Geometry) -> tuple[int, int]:
    """In a tie, wide warps: their FMAs meet fewer conflicts among register banks."""
    return geometry.fragment_bytes, geometry.config.warps_n


@lru_cache(maxsize=256)
def shortlist(kind: Problem, gpu: Gpu) -> tuple[PortableConfig, ...]:
    """Each rung of the ladder that can be made legal, with the deepest pipeline that fits."""
    rungs = (next(_legal_pipelines(rung, kind, gpu), None) for rung in _LADDER)
    return tuple(filter(None, rungs))


def _legal_pipelines(rung: PortableConfig, kind: Problem, gpu: Gpu) -> Iterator[PortableConfig]:
    shallow, usual, _ = _depths(kind)
    for depth, stages in product((usual, shallow), (rung.stages, LEAST_SEARCHED_STAGES)):
        config = replace(rung, tile_k=depth, stages=stages)
        if not why_illegal(geometry_of(config, kind, gpu)):
            yield config


def _depths(kind: Problem) -> tuple[int, ...]:
    """FMAs take far more instructions for each byte."""
    return tuple(line_bytes // kind.dtype.bytes for line_bytes in ((32, 64, 128) if uses_fma(kind) else (64, 128, 256)))


def _stages(kind: Problem) -> tuple[int, ...]:
    """FMAs spend so long on a stage that one more hardly matters."""
    return (LEAST_SEARCHED_STAGES, 6) if uses_fma(kind) else (LEAST_SEARCHED_STAGES, 4, 6)


@cache
def _tilings(atom: MmaAtom) -> list[Tiling]:
    """Four warps keep an SM's four schedulers busy; eight pay only for tiles that fill their registers."""
    groups = [pair for pair in product(WARPS, WARPS) if pair[0] * pair[1] in (4, 8)]
    return [
        tiling
        for tiling in tilings([atom], groups, product(REPEATS, REPEATS), MAX_SUM_REGISTERS)
        if tiling.rows <= 4 * tiling.cols <= 32 * tiling.rows
        and (tiling.threads == 128 or tiling.rows * tiling.cols >= 64 * 128)
    ]
