"""An analytic model of a portable kernel's time.

Its rates for one SM are an H100's, from the datasheet and from the schedules that ptxas emits; none is fitted to
measurements. On other cards it only ranks configs.
"""

from math import ceil, hypot

from tilewright.kernels.gpu import REGISTERS_PER_SM, RESERVED_SMEM_BYTES, rounded_max
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.portable.traits import KernelTraits, uses_fma
from tilewright.kernels.problem import Grouping, Problem
from tilewright.layouts.atoms import WARP
from tilewright.layouts.shared import BANK_ROW_BYTES

CLOCKS_PER_US = 1700
LAUNCH_US = 2.5
DRAM_SHARE = 2.8 / 3.35  # of the card's peak bandwidth
L2_BYTES_PER_CLOCK = 40  # to one SM
LATENCY_CLOCKS = 900  # of a load from memory
BARRIER_CLOCKS = 60
CLOCKS_PER_COPY = 2  # that a warp's copy takes of the SM's issue slots
CLOCKS_PER_TURN = 5  # and that a warp's turn of a loop takes
SHARPNESS = 4
FMAS_PER_CLOCK = 120  # of 128 lanes, which share their issue slots and register banks with the loads
MMA_PRODUCTS_PER_CLOCK = {1: 2730, 2: 1365, 4: 683, 8: 128}  # of one SM, by the bytes of an element


def tile_count(config: PortableConfig, problem: Problem) -> int:
    """Groups along M may each end in a ragged tile, so there it is an upper bound."""
    down, across = -(-problem.m // config.tile_m), -(-problem.n // config.tile_n)
    if problem.grouping is Grouping.M:
        return min(down + problem.batch - 1, problem.m) * across
    return problem.batch * down * across


def predict_us(traits: KernelTraits, problem: Problem) -> float:
    config = traits.config
    k = problem.k / problem.batch if problem.grouping is Grouping.K else problem.k
    k_tiles = ceil(k / config.tile_k)
    tiles_per_sm = ceil(tile_count(config, problem) / traits.gpu.sm_count)
    busy = k_tiles * _stage_clocks(traits) + _store_clocks(traits)
    stages_ahead = config.stages - 1 if traits.a.is_asynchronous and traits.b.is_asynchronous else 1
    starved = k_tiles * LATENCY_CLOCKS / stages_ahead
    alone = LATENCY_CLOCKS + hypot(busy, starved) + k_tiles * BARRIER_CLOCKS
    # CTAs that share an SM fill one another's waits.
    waves = ceil(tiles_per_sm / _ctas_per_sm(traits))
    clocks = max(tiles_per_sm * busy + alone - busy, waves * alone)
    dram_us = _dram_bytes(problem) / (DRAM_SHARE * traits.gpu.rates.bytes_per_us)
    return LAUNCH_US + rounded_max(SHARPNESS, clocks / CLOCKS_PER_US, dram_us)


def _stage_clocks(traits: KernelTraits) -> float:
    """How long one stage keeps an SM busy."""
    config, signature = traits.config, traits.signature
    products = signature.planes * config.tile_m * config.tile_n * config.tile_k
    read_bytes = traits.threads * traits.fragment_bytes * config.tile_k / traits.step_k
    shared = (read_bytes / (2 if uses_fma(signature) else 1) + traits.stage_bytes) / BANK_ROW_BYTES
    issue = (CLOCKS_PER_TURN + CLOCKS_PER_COPY * traits.copies) * traits.threads / WARP
    if uses_fma(signature):
        math = products / FMAS_PER_CLOCK + issue
    else:  # other instructions issue while the tensor cores work; Hopper's take FP8 only from wgmma
        is_widened = signature.dtype.is_fp8 and traits.gpu.is_hopper
        math = products / MMA_PRODUCTS_PER_CLOCK[2 if is_widened else signature.dtype.bytes] + issue / 2
    return rounded_max(SHARPNESS, math, issue, shared, traits.stage_bytes / L2_BYTES_PER_CLOCK)


def _store_clocks(traits: KernelTraits) -> float:
    signature, elements = traits.signature, traits.config.tile_m * traits.config.tile_n
    shared = 2 * signature.planes * elements * traits.subtile.element_bytes / BANK_ROW_BYTES
    turns = elements / traits.subtile.output_elements / WARP
    return (
        shared
        + turns * CLOCKS_PER_TURN
        + signature.epilogue.outputs * signature.out_dtype.size_bytes(elements) / L2_BYTES_PER_CLOCK
    )


def _ctas_per_sm(traits: KernelTraits) -> int:
    by_smem = traits.gpu.smem_per_sm_bytes // (traits.smem_bytes + RESERVED_SMEM_BYTES)
    return max(1, min(by_smem, REGISTERS_PER_SM // (traits.registers * traits.threads)))


def _dram_bytes(problem: Problem) -> int:
    a, b, out = problem.m * problem.k, problem.planes * problem.k * problem.n, problem.m * problem.n
    copies = {Grouping.NONE: (problem.batch,) * 3, Grouping.M: (1, problem.batch, 1), Grouping.K: (1, 1, problem.batch)}
    of_a, of_b, of_out = copies[problem.grouping]
    return (
        problem.dtype.size_bytes(of_a * a)
        + problem.b_dtype.size_bytes(of_b * b)
        + problem.out_dtype.size_bytes(of_out * out)
    )
