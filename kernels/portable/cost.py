"""An analytic model of a portable kernel's time.

Its rates for one SM are an H100's, from the datasheet and from the schedules that ptxas emits; none is fitted to
measurements. On other cards it only ranks configs.
"""

from math import ceil, hypot

from tilewright.kernels.gpu import REGISTERS_PER_SM, RESERVED_SMEM_BYTES
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.portable.geometry import Geometry, uses_fma
from tilewright.kernels.problem import Grouping, Problem
from tilewright.kernels.roofline import rounded_max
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


def predict_us(geometry: Geometry, problem: Problem) -> float:
    config = geometry.config
    k = problem.k / problem.batch if problem.grouping is Grouping.K else problem.k
    k_tiles = ceil(k / config.tile_k)
    tiles_per_sm = ceil(tile_count(config, problem) / geometry.gpu.sm_count)
    busy = k_tiles * _stage_clocks(geometry) + _store_clocks(geometry)
    stages_ahead = config.stages - 1 if geometry.a.is_asynchronous and geometry.b.is_asynchronous else 1
    starved = k_tiles * LATENCY_CLOCKS / stages_ahead
    alone = LATENCY_CLOCKS + hypot(busy, starved) + k_tiles * BARRIER_CLOCKS
    # CTAs that share an SM fill one another's waits.
    waves = ceil(tiles_per_sm / _ctas_per_sm(geometry))
    clocks = max(tiles_per_sm * busy + alone - busy, waves * alone)
    dram_us = _dram_bytes(problem) / (DRAM_SHARE * geometry.gpu.rates.bytes_per_us)
    return LAUNCH_US + rounded_max(SHARPNESS, clocks / CLOCKS_PER_US, dram_us)


def _stage_clocks(geometry: Geometry) -> float:
    """How long one stage keeps an SM busy."""
    config, problem = geometry.config, geometry.problem
    products = problem.planes * config.tile_m * config.tile_n * config.tile_k
    read_bytes = geometry.threads * geometry.fragment_bytes * config.tile_k / geometry.step_k
    shared = (read_bytes / (2 if uses_fma(problem) else 1) + geometry.stage_bytes) / BANK_ROW_BYTES
    issue = (CLOCKS_PER_TURN + CLOCKS_PER_COPY * geometry.copies) * geometry.threads / WARP
    if uses_fma(problem):
        math = products / FMAS_PER_CLOCK + issue
    else:  # other instructions issue while the tensor cores work; Hopper's take FP8 only from wgmma
        is_widened = problem.dtype.is_fp8 and geometry.gpu.capability == 90
        math = products / MMA_PRODUCTS_PER_CLOCK[2 if is_widened else problem.dtype.bytes] + issue / 2
    return rounded_max(SHARPNESS, math, issue, shared, geometry.stage_bytes / L2_BYTES_PER_CLOCK)


def _store_clocks(geometry: Geometry) -> float:
    problem, elements = geometry.problem, geometry.config.tile_m * geometry.config.tile_n
    shared = 2 * problem.planes * elements * geometry.slab.element_bytes / BANK_ROW_BYTES
    turns = elements / geometry.slab.output_elements / WARP
    return (
        shared
        + turns * CLOCKS_PER_TURN
        + problem.epilogue.outputs * elements * problem.out_dtype.bytes / L2_BYTES_PER_CLOCK
    )


def _ctas_per_sm(geometry: Geometry) -> int:
    by_smem = geometry.gpu.smem_per_sm_bytes // (geometry.smem_bytes + RESERVED_SMEM_BYTES)
    return max(1, min(by_smem, REGISTERS_PER_SM // (geometry.registers * geometry.threads)))


def _dram_bytes(problem: Problem) -> int:
    a, b, out = problem.m * problem.k, problem.planes * problem.k * problem.n, problem.m * problem.n
    copies = {Grouping.NONE: (problem.batch,) * 3, Grouping.M: (1, problem.batch, 1), Grouping.K: (1, 1, problem.batch)}
    of_a, of_b, of_out = copies[problem.grouping]
    return (of_a * a + of_b * b) * problem.dtype.bytes + of_out * out * problem.out_dtype.bytes
