"""A config's time, from the work that each part of the card must do. `constants.json` holds the fitted rates."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.blueprint import SUM_BYTES
from tilewright.kernels.hopper.division import ceil_div, divide
from tilewright.kernels.hopper.kind import repacked
from tilewright.kernels.hopper.table import Table
from tilewright.kernels.hopper.tilings import promotes
from tilewright.kernels.problem import Grouping, Problem
from tilewright.layouts.atoms import DEPTH_BYTES, WGMMA_ROWS

CONSTANTS_FILE = Path(__file__).with_name("constants.json")
LARGE_CLUSTER_SHARE = 120 / 132  # of the SMs: a cluster lives inside one GPC, and GPCs are uneven
L2_KEPT_BYTES = 24e6  # each half of L2 keeps its own copy of what both read


@dataclass(frozen=True, slots=True)
class Constants:
    """All are positive. `_ns` is nanoseconds for each unit named, and a `_rate` is megabytes a microsecond."""

    launch_us: float
    overlapped_launch_us: float  # of a kernel that fits on an SM beside the one before it
    cluster_launch_us: float
    second_kernel_us: float
    first_stage_kb_ns: float
    cold_start_us: float  # with nothing prefetched
    prefetch_kb_ns: float  # loads queue behind the prefetches
    early_signal_us: float  # the next kernel's CTAs may land unevenly
    # One step on one SM
    tensor_clock_ns: float
    smem_read_kb_ns: float
    smem_write_kb_ns: float
    ingest_kb_ns: float
    load_latency_us: float
    multicast_latency_us: float
    step_ns: float
    wgmma_latency_ns: float
    promotion_drain_ns: float
    promotion_value_ns: float
    overhang_step_ns: float
    # The end of a tile
    tile_us: float
    staged_value_ns: float
    direct_value_ns: float
    epilogue_step_ns: float
    inbox_us: float
    inbox_kb_ns: float
    partial_tile_us: float
    partial_tile_kb_ns: float
    slice_rate: float
    # The whole card
    dram_rate: float
    dram_write_rate: float
    l2_rate: float
    repack_rate: float
    power_clock_ns: float  # under its power cap the card slows until its work fits
    power_smem_kb_ns: float
    power_l2_kb_ns: float
    power_dram_kb_ns: float
    sharpness: float  # how little a limit matters while another is tighter


@cache
def fitted() -> Constants:
    return Constants(**json.loads(CONSTANTS_FILE.read_text(encoding="utf-8")))


class Work:
    """What each config makes the card do for one problem. None of it depends on the constants."""

    def __init__(self, c: Table, problem: Problem, gpu: Gpu) -> None:
        self.c, self.problem, self.gpu = c, problem, gpu
        self.cluster = cluster = c.cluster_m * c.cluster_n * c.cluster_k
        sms = np.where(cluster > 2, int(gpu.sm_count * LARGE_CLUSTER_SHARE), gpu.sm_count)
        self.division = d = divide(c, problem, gpu, sms * c.ctas_per_sm)
        self.ctas = d.clusters * cluster
        self.ctas_per_sm = ceil_div(self.ctas, np.maximum(sms, cluster))

        # The busiest CTA
        streamed_steps = ceil_div((d.tiles - d.whole_tiles) * d.steps, np.maximum(d.streaming_clusters, 1))
        waves = ceil_div(d.whole_tiles, d.clusters)
        self.steps = waves * ceil_div(d.steps, d.slices * c.cluster_k) + streamed_steps
        self.tiles = waves + (streamed_steps > 0)
        self.partial_tiles = ceil_div(d.steps - 1, np.maximum(streamed_steps, 1)) * (streamed_steps > 0)
        self.all_steps = d.tiles // d.slices * d.steps * c.cluster_m * c.cluster_n

        # One step
        depth_bytes, tile_area = c.tile_k * problem.dtype.bytes, c.tile_m * c.tile_n
        self.instructions_deep = depth_bytes // DEPTH_BYTES
        instructions = tile_area // (WGMMA_ROWS * c.atom_cols) * self.instructions_deep
        self.tensor_clocks = instructions * c.atom_cols / 2
        self.smem_read_kb = instructions * (WGMMA_ROWS + c.atom_cols) * DEPTH_BYTES / 1e3
        a_kb, b_kb = np.minimum(c.tile_m, problem.m) * depth_bytes / 1e3, c.tile_n * depth_bytes / 1e3
        self.stage_kb, self.l2_kb = a_kb + b_kb, a_kb / c.cluster_n + b_kb / c.cluster_m
        self.sums_kb = tile_area * SUM_BYTES / 1e3
        overhang = d.tiles_m * c.cluster_m * c.tile_m - problem.m
        self.overhang_rows = overhang * (streamed_steps > 0) * (c.tile_m < problem.m)

    @cached_property
    def operand_mb(self) -> tuple[float, float]:
        p = self.problem
        a_matrices = 1 if p.grouping is Grouping.M else p.batch
        return a_matrices * p.m * p.k * p.dtype.bytes / 1e6, p.batch * p.planes * p.n * p.k * p.dtype.bytes / 1e6

    @cached_property
    def read_mb(self) -> np.ndarray:
        """From DRAM: B once for each band of rows, and a band of A once for each wave, unless L2 keeps them."""
        c, p, (a_mb, b_mb) = self.c, self.problem, self.operand_mb
        if p.batch > 1:
            return np.full(len(self.ctas), a_mb + b_mb)
        bands = np.maximum(1, p.m / np.maximum(c.band, c.tile_m * c.cluster_m))
        a_passes = np.where(a_mb / bands > L2_KEPT_BYTES / 1e6, np.maximum(1, self.tiles / bands), 1)
        return a_mb * a_passes + b_mb * (bands if b_mb > L2_KEPT_BYTES / 1e6 else 1)

    @cached_property
    def elements(self) -> int:
        p = self.problem
        return p.m * p.n * (1 if p.grouping is Grouping.M else p.batch)

    def predict_us(self, k: Constants) -> np.ndarray:
        main_us, store_us = self.steps * self._step_us(k), self._store_us(k)
        # Ping-pong, or a second CTA on the SM, multiplies while a tile is stored.
        hidden_us = (self.tiles - 1) * store_us * (self.c.pingpong | (self.ctas_per_sm > 1))
        busiest_us = _bound(k, main_us, (main_us + hidden_us) / 2) + (self.tiles - 1) * store_us - hidden_us
        written_mb = self.elements * self.problem.out_dtype.bytes * self.problem.epilogue.outputs / 1e6
        dram_us = self.read_mb / k.dram_rate + written_mb / k.dram_write_rate
        l2_us = self.all_steps * self.l2_kb / 1e3 / k.l2_rate
        steady_us = _bound(k, busiest_us, dram_us, l2_us, self._power_us(k))
        return self._start_us(k) + steady_us + store_us + self._reduction_us(k) + self._helpers_us(k)

    def _start_us(self, k: Constants) -> np.ndarray:
        c = self.c
        overlapped_us = k.overlapped_launch_us + k.early_signal_us * (1 - c.late_signal)
        launch_us = np.where(c.ctas_per_sm > self.ctas_per_sm, overlapped_us, k.launch_us)
        first_load_us = self.stage_kb * (k.first_stage_kb_ns + c.prefetch * k.prefetch_kb_ns) / 1e3
        return (
            launch_us
            + k.cluster_launch_us * np.log2(self.cluster)
            + first_load_us
            + k.cold_start_us * (c.prefetch == 0)
        )

    def _step_us(self, k: Constants) -> np.ndarray:
        c = self.c
        tensor_ns = self.tensor_clocks * k.tensor_clock_ns
        smem_ns = self.smem_read_kb * k.smem_read_kb_ns + self.stage_kb * k.smem_write_kb_ns
        shared_ns = self.ctas_per_sm * _bound(k, tensor_ns, smem_ns, self.stage_kb * k.ingest_kb_ns)
        # One warpgroup's instructions on the same accumulators wait for each other.
        own_ns = tensor_ns / np.where(c.pingpong, 1, c.consumers)
        serial_ns = k.step_ns + np.maximum(own_ns, self.instructions_deep * k.wgmma_latency_ns)
        if promotes(self.problem):
            scaling = 1 + self.problem.block_scaled * (0.2 + c.swap)
            serial_ns += c.values * (2 * k.promotion_drain_ns / c.atom_cols + scaling * k.promotion_value_ns)
        latency_us = k.load_latency_us + k.multicast_latency_us * np.log2(c.cluster_m * c.cluster_n)
        step_ns = _bound(k, shared_ns, serial_ns, 1e3 * latency_us / (c.stages - 1))
        return (step_ns + self.overhang_rows * k.overhang_step_ns) / 1e3

    def _store_us(self, k: Constants) -> np.ndarray:
        c, p = self.c, self.problem
        value_ns = np.where(c.direct_store, k.direct_value_ns, k.staged_value_ns) * (1 if p.out_aligned else 3)
        value_ns = value_ns * p.out_dtype.bytes / 2 + k.epilogue_step_ns * len(p.epilogue.steps)
        return k.tile_us + c.values / p.planes * value_ns * np.where(c.pingpong, 1, np.sqrt(c.consumers)) / 1e3

    def _power_us(self, k: Constants) -> np.ndarray:
        step_ns = self.tensor_clocks * k.power_clock_ns + self.smem_read_kb * k.power_smem_kb_ns
        step_ns += self.l2_kb * k.power_l2_kb_ns
        return (self.all_steps * step_ns / 1e3 + self.read_mb * k.power_dram_kb_ns) / self.gpu.sm_count

    def _reduction_us(self, k: Constants) -> np.ndarray:
        senders = self.c.cluster_k - 1
        in_cluster_us = self.tiles * ((senders > 0) * k.inbox_us + senders * self.sums_kb * k.inbox_kb_ns / 1e3)
        passes = self.partial_tiles + (self.partial_tiles > 0)
        return in_cluster_us + passes * (k.partial_tile_us + self.sums_kb * k.partial_tile_kb_ns / 1e3)

    def _helpers_us(self, k: Constants) -> np.ndarray:
        slices = self.division.slices
        summing_us = (slices > 1) * (k.second_kernel_us + slices * self.elements * SUM_BYTES / 1e6 / k.slice_rate)
        copied_mb = sum(mb for mb, copied in zip(self.operand_mb, repacked(self.problem), strict=True) if copied)
        return summing_us + (k.second_kernel_us + copied_mb / k.repack_rate if copied_mb else 0)


def _bound(k: Constants, *limits: np.ndarray) -> np.ndarray:
    """A rounded maximum."""
    return sum(limit**k.sharpness for limit in limits) ** (1 / k.sharpness)
