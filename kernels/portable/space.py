"""Which configs are legal, and which of those are worth searching."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product

from tilewright.kernels.gpu import MAX_REGISTERS, Gpu
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.portable.traits import (
    LDMATRIX_WORDS,
    REGISTER_BYTES,
    KernelTraits,
    OperandTile,
    atom_for,
    traits_of,
    uses_fma,
)
from tilewright.kernels.signature import Signature
from tilewright.layouts.atoms import MmaAtom
from tilewright.layouts.tiling import Tiling, tilings

MAX_ACCUMULATORS = 128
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
_SHORTLIST_TILES = (
    PortableConfig(32, 32, stages=6),
    PortableConfig(32, 64, stages=6),
    PortableConfig(64, 64, stages=6),
    PortableConfig(64, 128, stages=4),
    PortableConfig(128, 128, warps_m=4, warps_n=2, stages=4),
    PortableConfig(128, 256, warps_m=2, warps_n=4, stages=4),
)


def why_illegal(traits: KernelTraits) -> str | None:
    config = traits.config
    for name, value in config.knobs().items():
        if value not in KNOB_VALUES[name]:
            return f"{name} is {value}, not one of {', '.join(map(str, KNOB_VALUES[name]))}"
    if config.warps_m * config.warps_n > MAX_WARPS:
        return f"it has {config.warps_m * config.warps_n} warps, more than {MAX_WARPS}"
    if not (traits.a.atoms and traits.b.atoms):
        return f"its tile is smaller than one {traits.tiling.atom.shape} atom for each warp"
    if config.tile_k < 2 * traits.step_k:
        return f"tile_k is {config.tile_k}, less than two steps of {traits.step_k}"
    if reason := _why_unmovable("A", traits.a) or _why_unmovable("B", traits.b):
        return reason
    if traits.copies > MAX_COPIES:
        return f"each thread would make {traits.copies} copies a stage, more than {MAX_COPIES}"
    if traits.registers > MAX_REGISTERS:
        return f"each thread needs about {traits.registers} registers, more than {MAX_REGISTERS}"
    if traits.smem_bytes > traits.gpu.smem_per_cta_bytes():
        return f"it needs {traits.smem_bytes} bytes of shared memory, more than {traits.gpu.smem_per_cta_bytes()}"
    return None


def _why_unmovable(name: str, tile: OperandTile) -> str | None:
    if not tile.copy_elements <= tile.line <= tile.copy_elements * tile.copying_threads:
        return f"its threads cannot copy {name} in whole lines of {tile.line}, {tile.copy_elements} at a time"
    if tile.uses_ldmatrix and tile.fragment_bytes < LDMATRIX_WORDS * REGISTER_BYTES:
        return f"each warp's part of {name} is smaller than one ldmatrix"
    return None


@lru_cache(maxsize=256)
def search_space(signature: Signature, gpu: Gpu) -> tuple[PortableConfig, ...]:
    """The legal configs, with only the arrangement of warps that loads the fewest fragments for each tile."""
    best: dict[tuple[int, ...], KernelTraits] = {}
    for tiling, depth, stages in product(_tilings(atom_for(signature, gpu)), _depths(signature), _stages(signature)):
        config = PortableConfig(tiling.rows, tiling.cols, depth, *tiling.groups, stages)
        traits = traits_of(config, signature, gpu)
        is_too_long = uses_fma(signature) and tiling.values * depth > MAX_UNROLLED_FMAS
        if not is_too_long and not why_illegal(traits):
            key = (config.tile_m, config.tile_n, config.tile_k, traits.threads, stages)
            best[key] = min(best.get(key, traits), traits, key=_fragments)
    return tuple(best[key].config for key in sorted(best))


def _fragments(traits: KernelTraits) -> tuple[int, int]:
    """In a tie, wide warps: their FMAs meet fewer conflicts among register banks."""
    return traits.fragment_bytes, traits.config.warps_n


@lru_cache(maxsize=256)
def shortlist(signature: Signature, gpu: Gpu) -> tuple[PortableConfig, ...]:
    """Each of the tiles that can be made legal, with the deepest pipeline that fits."""
    configs = (next(_legal_pipelines(tile, signature, gpu), None) for tile in _SHORTLIST_TILES)
    return tuple(filter(None, configs))


def _legal_pipelines(tile: PortableConfig, signature: Signature, gpu: Gpu) -> Iterator[PortableConfig]:
    shallow, usual, _ = _depths(signature)
    for depth, stages in product((usual, shallow), (tile.stages, LEAST_SEARCHED_STAGES)):
        config = replace(tile, tile_k=depth, stages=stages)
        if not why_illegal(traits_of(config, signature, gpu)):
            yield config


def _depths(signature: Signature) -> tuple[int, ...]:
    """FMAs take far more instructions for each byte."""
    return tuple(
        line_bytes // signature.dtype.bytes for line_bytes in ((32, 64, 128) if uses_fma(signature) else (64, 128, 256))
    )


def _stages(signature: Signature) -> tuple[int, ...]:
    """FMAs spend so long on a stage that one more hardly matters."""
    return (LEAST_SEARCHED_STAGES, 6) if uses_fma(signature) else (LEAST_SEARCHED_STAGES, 4, 6)


@cache
def _tilings(atom: MmaAtom) -> list[Tiling]:
    """Four warps keep an SM's four schedulers busy; eight pay only for tiles that fill their registers."""
    groups = [pair for pair in product(WARPS, WARPS) if pair[0] * pair[1] in (4, 8)]
    return [
        tiling
        for tiling in tilings([atom], groups, product(REPEATS, REPEATS), MAX_ACCUMULATORS)
        if tiling.rows <= 4 * tiling.cols <= 32 * tiling.rows
        and (tiling.threads == 128 or tiling.rows * tiling.cols >= 64 * 128)
    ]
