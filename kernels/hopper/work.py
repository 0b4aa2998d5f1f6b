"""What each config makes the card do for one problem, as counts. None of it is fitted."""

from functools import cached_property

import numpy as np

from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.hopper.blueprint import SUM_BYTES
from tilewright.kernels.hopper.division import band_rows, ceil_div, divide
from tilewright.kernels.hopper.kind import loaded_majors
from tilewright.kernels.hopper.table import Table
from tilewright.kernels.problem import Grouping, Major, Problem
from tilewright.layouts.atoms import DEPTH_BYTES, WGMMA_ROWS

# A cluster lives inside one GPC. These sizes give what an H100 holds of each; its other SMs join only pairs.
GPCS = (18, 18, 16, 16, 16, 16, 16, 8)
CLUSTERED_SMS = np.array([H100.sm_count] * 3 + [sum(gpc - gpc % size for gpc in GPCS) for size in range(3, 9)])
GPC_SMS = 16  # what these ask of L2 at about the same time is sent once
L2_KEPT_MB = 24  # each half of L2 keeps its own copy of what both read


class Work:
    def __init__(self, c: Table, problem: Problem, gpu: Gpu) -> None:
        self.c, self.problem, self.gpu = c, problem, gpu
        self.cluster = cluster = c.cluster_m * c.cluster_n * c.cluster_k
        sms = CLUSTERED_SMS[cluster] * gpu.sm_count // H100.sm_count
        self.division = d = divide(c, problem, gpu, sms * c.ctas_per_sm)
        self.ctas = d.clusters * cluster
        self.ctas_per_sm = ceil_div(self.ctas, np.maximum(sms, cluster))
        self.busy_share = np.minimum(self.ctas / gpu.sm_count, 1)
        self.next_kernel_fits = 2 * self.ctas <= gpu.sm_count * c.ctas_per_sm

        # Stream-K. Unless its parts divide the tiles evenly, neighbours are at different K and share nothing in L2.
        streamed = d.tiles - d.whole_tiles
        streamed_steps = ceil_div(streamed * d.steps, np.maximum(d.streaming_clusters, 1))
        self.streamed_share = streamed / d.tiles
        self.skewed_share = self.streamed_share * (d.streaming_clusters % np.maximum(streamed, 1) > 0)
        self.partial_tiles = ceil_div(d.steps - 1, np.maximum(streamed_steps, 1)) * (streamed > 0)

        # The busiest CTA
        waves = ceil_div(d.whole_tiles, d.clusters)
        self.steps = waves * ceil_div(d.steps, d.slices * c.cluster_k) + streamed_steps
        self.tiles = waves + (streamed > 0)
        self.prefetched_steps = np.minimum(c.prefetch, self.steps)

        # One step
        depth_bytes, tile_area = c.tile_k * problem.dtype.bytes, c.tile_m * c.tile_n
        self.instructions_deep = depth_bytes // DEPTH_BYTES
        instructions = tile_area // (WGMMA_ROWS * c.atom_cols) * self.instructions_deep
        self.tensor_clocks = instructions * c.atom_cols / 2
        self.smem_read_kb = instructions * (WGMMA_ROWS + c.atom_cols) * DEPTH_BYTES / 1e3
        a_kb, b_kb = np.minimum(c.tile_m, problem.m) * depth_bytes / 1e3, c.tile_n * depth_bytes / 1e3
        self.stage_kb, self.sums_kb = a_kb + b_kb, tile_area * SUM_BYTES / 1e3

        # A transposed operand comes in boxes no wider than divides an instruction, and narrow ones load slowly.
        a_major, b_major = loaded_majors(problem)
        transposed_kb = np.where(c.swap, a_kb * (a_major is not Major.K), b_kb * (b_major is not Major.K))
        self.narrow_kb = transposed_kb * (WGMMA_ROWS / np.gcd(c.atom_cols, WGMMA_ROWS) - 1)

        # TMA is slow past an edge. Where the last tile cannot move back, it holds up those who take it.
        matrix_inputs = [given for given in problem.epilogue.inputs if given.kind is InputKind.MATRIX]
        stays = (streamed > 0) | bool(matrix_inputs)
        past_m = np.minimum(d.tiles_m * c.cluster_m * c.tile_m - problem.m, c.tile_m) * (c.tile_m < problem.m) * stays
        past_n = np.minimum(d.tiles_n * c.cluster_n * c.tile_n - problem.n * problem.planes, c.tile_n)
        past_n *= stays | problem.block_scaled | (c.tile_n > problem.n * problem.planes)
        self.overhang_kb = np.maximum(past_m, past_n) * depth_bytes / 1e3
        self.overhang_share = 1 / np.minimum(self.tiles, np.where(past_m > past_n, d.tiles_m, d.tiles_n))

        # The whole card
        self.all_steps = d.tiles // d.slices * d.steps * c.cluster_m * c.cluster_n
        self.l2_mb = self.all_steps * (a_kb / c.cluster_n + b_kb / c.cluster_m) / 1e3
        self.band_rows = band_rows(c, d.tiles_m)
        a_share, b_share = self._distinct_shares()
        self.gpc_mb = self.all_steps * (a_share * a_kb / c.cluster_n + b_share * b_kb / c.cluster_m) / 1e3
        matrices = 1 if problem.grouping is Grouping.M else problem.batch
        self.elements = matrices * problem.m * problem.n
        self.written_mb = self.elements * problem.out_dtype.bytes * problem.epilogue.outputs / 1e6
        self.a_mb = matrices * problem.m * problem.k * problem.dtype.bytes / 1e6
        self.b_mb = problem.batch * problem.planes * problem.n * problem.k * problem.dtype.bytes / 1e6
        self.inputs_mb = self.elements * sum(given.dtype.bytes for given in matrix_inputs) / 1e6
        self.shared_mb = self.a_mb * (1 - 1 / d.tiles_n) + self.b_mb * (1 - 1 / d.tiles_m)

    def _distinct_shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the loads of A and of B that neighbouring clusters make, how many differ. A tall band shares little A."""
        d, neighbours = self.division, GPC_SMS / self.cluster
        rows = np.clip(neighbours / d.tiles_n, np.minimum(self.band_rows, neighbours), d.tiles_m)
        columns = np.minimum(1 + (neighbours - 1) / self.band_rows, d.tiles_n)
        tiles = np.minimum(neighbours, d.tiles_m * d.tiles_n)
        return np.maximum(rows / tiles, self.streamed_share), np.maximum(columns / tiles, self.streamed_share)

    @cached_property
    def read_mb(self) -> np.ndarray:
        """From DRAM: B once for each band of rows, and a band of A once for each wave, unless L2 keeps them."""
        c, p = self.c, self.problem
        if p.grouping is Grouping.M:
            # Over many groups CTAs drift apart along K, so each column of tiles reads what L2 has lost of its band.
            bands = np.maximum(p.batch, p.m / np.maximum(c.band, c.tile_m * c.cluster_m))
            a_passes = 1 + (self.division.tiles_n - 1) * np.maximum(0, 1 - L2_KEPT_MB * bands / self.a_mb)
            return self.a_mb * a_passes + self.b_mb * (bands / p.batch if self.b_mb / p.batch > L2_KEPT_MB else 1)
        if p.batch > 1:
            return np.full(len(self.ctas), self.a_mb + self.b_mb)
        bands = np.maximum(1, p.m / np.maximum(c.band, c.tile_m * c.cluster_m))
        a_passes = np.where(self.a_mb / bands > L2_KEPT_MB, np.maximum(1, self.tiles / bands), 1)
        return self.a_mb * a_passes + self.b_mb * (bands if self.b_mb > L2_KEPT_MB else 1)
