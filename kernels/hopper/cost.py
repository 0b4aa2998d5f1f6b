"""A config's time, from the work that each part of the card must do. `constants.json` holds the fitted rates."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tilewright.kernels.hopper.blueprint import SUM_BYTES
from tilewright.kernels.hopper.division import ceil_div, inbox_tiles
from tilewright.kernels.hopper.kind import repacked
from tilewright.kernels.hopper.routes import varies_along_atom
from tilewright.kernels.hopper.tilings import promotes
from tilewright.kernels.hopper.work import Work
from tilewright.kernels.roofline import rounded_max

CONSTANTS_FILE = Path(__file__).with_name("constants.json")
SCALES_A_COPY = 32  # one warp brings a step's block scales


@dataclass(frozen=True, slots=True)
class Constants:
    """All are positive. `_ns` is nanoseconds for each unit named, and a `_rate` is megabytes a microsecond."""

    launch_us: float
    overlapped_launch_us: float  # of a kernel that fits beside the one before it
    cluster_launch_us: float
    second_kernel_us: float
    first_stage_kb_ns: float
    cold_start_us: float  # with nothing prefetched
    prefetch_kb_ns: float  # loads queue behind the prefetches
    # One step on one SM
    tensor_clock_ns: float
    smem_read_kb_ns: float
    smem_write_kb_ns: float
    ingest_kb_ns: float
    narrow_kb_ns: float
    l2_latency_us: float
    dram_latency_us: float
    multicast_latency_us: float
    issue_ns: float
    scale_copy_ns: float
    wgmma_latency_ns: float
    promotion_drain_ns: float
    promotion_value_ns: float
    swapped_scale_ns: float
    overhang_kb_ns: float
    sm_sharpness: float  # how little a limit matters while another is tighter
    # The end of a tile
    tile_us: float
    staged_value_ns: float
    direct_value_ns: float
    epilogue_step_ns: float
    input_value_ns: float
    inbox_us: float
    inbox_kb_ns: float
    partial_tile_us: float
    partial_tile_kb_ns: float
    slice_rate: float
    # The whole card
    dram_rate: float
    dram_write_rate: float
    shared_read_rate: float  # what several SMs read must also cross between the halves of L2
    gpc_rate: float
    skewed_miss_share: float
    skewed_kept_mb: float
    repack_rate: float
    power_clock_ns: float  # under its power cap the card slows until its work fits
    power_smem_kb_ns: float
    power_l2_kb_ns: float
    power_dram_kb_ns: float
    card_sharpness: float


@cache
def fitted() -> Constants:
    return Constants(**json.loads(CONSTANTS_FILE.read_text(encoding="utf-8")))


class Estimate:
    """Each limit by itself, and the time that they come to."""

    def __init__(self, work: Work, k: Constants) -> None:
        self.work, self._k = work, k
        w, c = work, work.c
        operands_mb = w.a_mb + w.b_mb
        misses = k.skewed_miss_share * (operands_mb / (operands_mb + k.skewed_kept_mb)) ** 2
        read_mb = w.read_mb + misses * np.maximum(w.l2_mb * w.skewed_share - w.read_mb, 0)

        # One step
        self.tensor_ns = w.ctas_per_sm * w.tensor_clocks * k.tensor_clock_ns
        self.smem_ns = w.ctas_per_sm * (w.smem_read_kb * k.smem_read_kb_ns + w.stage_kb * k.smem_write_kb_ns)
        self.ingest_ns = w.ctas_per_sm * (w.stage_kb * k.ingest_kb_ns + w.narrow_kb * k.narrow_kb_ns)
        self.issue_ns = k.issue_ns + w.problem.block_scaled * ceil_div(c.tile_m + 1, SCALES_A_COPY) * k.scale_copy_ns
        latency_us = k.l2_latency_us + k.dram_latency_us * np.minimum(read_mb / w.l2_mb, 1)
        latency_us += k.multicast_latency_us * np.log2(c.cluster_m * c.cluster_n)
        self.latency_ns = 1e3 * latency_us / (c.stages - 1)
        limits_ns = self.tensor_ns, self.smem_ns, self.ingest_ns, self.issue_ns, self.latency_ns, self._serial_ns()
        step_ns = rounded_max(k.sm_sharpness, *limits_ns)
        edge_ns = rounded_max(
            k.sm_sharpness, step_ns, (w.overhang_kb > 0) * self.ingest_ns + w.overhang_kb * k.overhang_kb_ns
        )
        self.edge_us = w.steps * w.overhang_share * (edge_ns - step_ns) / 1e3
        main_us = w.steps * step_ns / 1e3 + self.edge_us

        # Ping-pong, or a second CTA on the SM, multiplies while a tile is stored.
        self.store_us = self._store_us()
        hidden_us = (w.tiles - 1) * self.store_us * (c.pingpong | (w.ctas_per_sm > 1))
        busiest_us = rounded_max(k.sm_sharpness, main_us, (main_us + hidden_us) / 2)
        busiest_us += (w.tiles - 1) * self.store_us - hidden_us

        read_mb += w.inputs_mb
        self.dram_us = read_mb / k.dram_rate + w.shared_mb / k.shared_read_rate + w.written_mb / k.dram_write_rate
        self.gpc_us = w.gpc_mb / k.gpc_rate
        steady_us = rounded_max(k.card_sharpness, busiest_us, self.dram_us, self.gpc_us, self._power_us(read_mb))
        self.start_us, self.reduction_us = self._start_us(), self._reduction_us()
        self.total_us = self.start_us + steady_us + self.store_us + self.reduction_us + self._helpers_us()

    def _start_us(self) -> np.ndarray:
        w, k = self.work, self._k
        launch_us = np.where(w.next_kernel_fits, k.overlapped_launch_us, k.launch_us)
        launch_us += k.cluster_launch_us * np.log2(w.cluster) + k.cold_start_us * (w.prefetched_steps == 0)
        prefetch_ns = w.prefetched_steps * w.busy_share * k.prefetch_kb_ns
        return launch_us + w.stage_kb * (k.first_stage_kb_ns + prefetch_ns) / 1e3

    def _serial_ns(self) -> np.ndarray:
        """One warpgroup's instructions on the same accumulators wait for each other."""
        w, c, k = self.work, self.work.c, self._k
        own_ns = w.tensor_clocks * k.tensor_clock_ns / np.where(c.pingpong, 1, c.consumers)
        serial_ns = np.maximum(own_ns, w.instructions_deep * k.wgmma_latency_ns)
        if not promotes(w.problem):
            return serial_ns
        scaling_ns = w.problem.block_scaled * c.swap * k.swapped_scale_ns
        return serial_ns + c.values * (2 * k.promotion_drain_ns / c.atom_cols + k.promotion_value_ns + scaling_ns)

    def _store_us(self) -> np.ndarray:
        c, p, k = self.work.c, self.work.problem, self._k
        value_ns = np.where(c.direct_store, k.direct_value_ns, k.staged_value_ns) * (1 if p.out_aligned else 3)
        value_ns = value_ns * p.out_dtype.bytes / 2 + k.epilogue_step_ns * len(p.epilogue.steps)
        for given in p.epilogue.inputs:
            value_ns += k.input_value_ns * np.where(c.swap, *(varies_along_atom(given, swap) for swap in (True, False)))
        return k.tile_us + c.values / p.planes * value_ns * np.where(c.pingpong, 1, np.sqrt(c.consumers)) / 1e3

    def _power_us(self, read_mb: np.ndarray) -> np.ndarray:
        w, k = self.work, self._k
        step_ns = w.tensor_clocks * k.power_clock_ns + w.smem_read_kb * k.power_smem_kb_ns
        memory_us = w.l2_mb * k.power_l2_kb_ns + read_mb * k.power_dram_kb_ns
        return (w.all_steps * step_ns / 1e3 + memory_us) / w.gpu.sm_count

    def _reduction_us(self) -> np.ndarray:
        w, k = self.work, self._k
        senders = w.c.cluster_k - 1
        in_cluster_us = w.tiles * ((senders > 0) * k.inbox_us + inbox_tiles(w.c) * w.sums_kb * k.inbox_kb_ns / 1e3)
        passes = w.partial_tiles + (w.partial_tiles > 0)
        return in_cluster_us + passes * (k.partial_tile_us + w.sums_kb * k.partial_tile_kb_ns / 1e3)

    def _helpers_us(self) -> np.ndarray:
        w, k = self.work, self._k
        slices = w.division.slices
        summing_us = (slices > 1) * (k.second_kernel_us + slices * w.elements * SUM_BYTES / 1e6 / k.slice_rate)
        copied_mb = sum(mb for mb, copied in zip((w.a_mb, w.b_mb), repacked(w.problem), strict=True) if copied)
        return summing_us + (k.second_kernel_us + copied_mb / k.repack_rate if copied_mb else 0)
