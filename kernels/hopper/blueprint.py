"""Everything that follows from a config and a kind of problem: the tiling, the shared memory and the TMA boxes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import gcd

from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.division import inbox_tiles, owners
from tilewright.kernels.hopper.routes import Routes
from tilewright.kernels.hopper.tilings import (
    EPILOGUE_REGISTERS,
    Registers,
    promotes,
    registers_needed,
    scale_cols,
    tiling_for,
)
from tilewright.kernels.problem import Major, Problem
from tilewright.layouts.atoms import WARPGROUP, WGMMA_ROWS, wgmma
from tilewright.layouts.cluster import Cluster, Multicast
from tilewright.layouts.shared import BANK_ROW_BYTES, CORE_LINES, SharedTile
from tilewright.layouts.tiling import Tiling

MAX_STAGES = 16
BARRIER_BYTES = 8 * (2 * MAX_STAGES + 5)
SUM_BYTES = 4
MAX_BOX_LINES = 256
MIN_SHARED_BOX_LINES = 64  # sharers take smaller tiles in turn rather than cut them up
MAX_BUFFERS = 4
HOLDING_REGISTERS = 8  # where the held rounds belong
WIDE_ROUND, NARROW_ROUND = 64, 32  # columns of an atom that are stored together


def tiling_of(c: HopperConfig, kind: Problem) -> Tiling | None:
    rows, cols = (c.tile_n, c.tile_m) if c.swap else (c.tile_m, c.tile_n)
    return tiling_for(rows, cols, 1 if c.pingpong else c.consumers, Registers(c.consumers, c.ctas_per_sm), kind, c.swap)


@dataclass(frozen=True)
class OperandTile:
    """One stage of A or B, as (row, k)."""

    tile: SharedTile
    planes: int
    multicast: Multicast

    @cached_property
    def box_lines(self) -> int:
        """The longest TMA box that lets all who share the tile load an equal part of it, or else just the longest."""
        tile = self.tile
        lines = tile.rows // self.planes if tile.row_major else tile.cols
        fitting = [it for it in range(min(lines, MAX_BOX_LINES), 0, -CORE_LINES) if lines % it == 0]
        even = (it for it in fitting if it >= MIN_SHARED_BOX_LINES and self._boxes(it) % self.multicast.count == 0)
        return next(even, fitting[0])

    @property
    def boxes(self) -> int:
        return self._boxes(self.box_lines)

    def _boxes(self, lines: int) -> int:
        return self.tile.bytes // (lines * self.tile.span_bytes)


@dataclass(frozen=True)
class Blueprint:
    """Shared memory holds the stages, each consumer's staging buffers, a split's inbox, barriers and block scales."""

    config: HopperConfig
    kind: Problem
    gpu: Gpu

    @property
    def registers(self) -> Registers:
        return Registers(self.config.consumers, self.config.ctas_per_sm)

    @cached_property
    def found_tiling(self) -> Tiling | None:
        return tiling_of(self.config, self.kind)

    @property
    def tiling(self) -> Tiling:
        assert self.found_tiling
        return self.found_tiling

    @property
    def moves_registers(self) -> bool:
        """Whether the consumers take registers from the producer. With few to spare, ptxas would spill otherwise."""
        needed, registers = self._registers_needed + self.held_rounds * self._round_registers, self.registers
        return registers.consumer > registers.at_launch and needed + 16 > registers.at_launch

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.config.consumers + 1)

    @property
    def cluster(self) -> Cluster:
        return _cluster(self.config.cluster_m, self.config.cluster_n, self.config.cluster_k)

    def swapped(self, first: int, second: int) -> tuple[int, int]:
        """From wgmma's (rows, columns) to (M, N), and back."""
        return (second, first) if self.config.swap else (first, second)

    @property
    def atom_extents(self) -> tuple[int, int]:
        return self.swapped(WGMMA_ROWS, self.tiling.atom.cols)

    @cached_property
    def a(self) -> OperandTile:
        return self._operand(self.config.tile_m, self.atom_extents[0], self.kind.a_major, 1, self.cluster.a)

    @cached_property
    def b(self) -> OperandTile:
        planes = self.kind.planes
        return self._operand(self.config.tile_n, self.atom_extents[1], self.kind.b_major, planes, self.cluster.b)

    @property
    def stage_bytes(self) -> int:
        """With its scales, which lie apart."""
        return self._tiles_bytes + self._scales_bytes

    @property
    def _tiles_bytes(self) -> int:
        return (self.config.tile_m + self.config.tile_n) * self.config.tile_k * self.kind.dtype.bytes

    @property
    def _scales_bytes(self) -> int:
        if not self.kind.block_scaled:
            return 0
        return (self.config.tile_m + self.config.tile_n // scale_cols(self.tiling, self.config.swap)) * SUM_BYTES

    @property
    def sums_bytes(self) -> int:
        return self.config.tile_m * self.config.tile_n * SUM_BYTES

    @property
    def inbox_bytes(self) -> int:
        return round(inbox_tiles(self.config) * self.sums_bytes) if self.config.cluster_k > 1 else 0

    @property
    def owners(self) -> int:
        return int(owners(self.config))

    @property
    def staging_at(self) -> int:
        return self.config.stages * self._tiles_bytes

    @property
    def spare_bytes(self) -> int:
        """What is left for staging."""
        limit = self.gpu.smem_per_cta_bytes(self.config.ctas_per_sm)
        return limit - self.config.stages * self.stage_bytes - self.inbox_bytes - BARRIER_BYTES

    @property
    def ample_staging_bytes(self) -> int:
        """Two narrow buffers for each consumer, so that one fills while the other drains, or room for an input."""
        if self.config.direct_store:
            return 0
        least_bytes = self._two_rounds_bytes(NARROW_ROUND)
        whole_bytes = self._whole_tile_bytes(NARROW_ROUND) * (self.routes.stageable is not None)
        leaves_stages = self.spare_bytes + self.config.stages * self.stage_bytes - whole_bytes >= 3 * self.stage_bytes
        return max(least_bytes, whole_bytes * leaves_stages)

    def _whole_tile_bytes(self, cols: int) -> int:
        cols = min(cols, self.tiling.atom.cols)
        return self._rounds(cols) * self._two_rounds_bytes(cols) // 2

    @cached_property
    def routes(self) -> Routes:
        """The registers that an epilogue is granted anyway can hold its first few inputs."""
        spare = self.registers.consumer - registers_needed(self.tiling, self.kind, self.config.swap)
        return Routes.of(
            self.tiling, self.kind, self.config.swap, spare + (-1 if promotes(self.kind) else 1) * EPILOGUE_REGISTERS
        )

    @cached_property
    def staged_input(self) -> int | None:
        has_room = not self.config.direct_store and self.spare_bytes >= self._whole_tile_bytes(NARROW_ROUND)
        return self.routes.stageable if has_room else None

    def _two_rounds_bytes(self, cols: int) -> int:
        return 2 * WGMMA_ROWS * cols * self.kind.out_dtype.bytes * self.config.consumers

    @property
    def inbox_at(self) -> int:
        return self.staging_at + self.config.consumers * self.buffers * self.staging.bytes

    @property
    def barriers_at(self) -> int:
        return self.inbox_at + self.inbox_bytes

    @property
    def scales_at(self) -> int:
        return self.barriers_at + BARRIER_BYTES

    @property
    def smem_bytes(self) -> int:
        return self.scales_at + self.config.stages * self._scales_bytes

    @cached_property
    def round_cols(self) -> int:
        wanted_bytes = self._two_rounds_bytes if self.staged_input is None else self._whole_tile_bytes
        is_roomy = self.spare_bytes >= wanted_bytes(WIDE_ROUND)
        return min(self.tiling.atom.cols, WIDE_ROUND if is_roomy else NARROW_ROUND)

    @property
    def rounds(self) -> int:
        """How many a consumer stores for each tile."""
        return self._rounds(self.round_cols)

    def _rounds(self, cols: int) -> int:
        atoms = self.tiling.values // self.tiling.atom.values // self.kind.planes
        return atoms * -(-self.tiling.atom.cols // cols) * self.kind.epilogue.outputs

    @cached_property
    def store_box(self) -> tuple[int, int]:
        """Its (M, N) divide every round, an atom's short last one too."""
        box_m, box_n = self.swapped(WGMMA_ROWS, gcd(self.round_cols, self.tiling.atom.cols))
        return box_m, gcd(box_n, BANK_ROW_BYTES // self.kind.out_dtype.bytes)

    @cached_property
    def staging(self) -> SharedTile:
        element_bytes = self.kind.out_dtype.bytes
        return _tile(*self.swapped(WGMMA_ROWS, self.round_cols), element_bytes, self.store_box[1] * element_bytes, True)

    @cached_property
    def buffers(self) -> int:
        if self.config.direct_store:
            return 0
        if self.staged_input is not None:
            return self.rounds
        return min(MAX_BUFFERS, self.rounds, self.spare_bytes // self.config.consumers // self.staging.bytes)

    @cached_property
    def held_rounds(self) -> int:
        """Those that would wait for a buffer, as far as registers allow."""
        kind = self.kind
        if self.config.pingpong or not self.buffers or promotes(kind) or kind.epilogue.outputs > 1:
            return 0
        spare_registers = self.registers.consumer - self._registers_needed - HOLDING_REGISTERS
        return max(0, min(self.rounds - self.buffers, spare_registers // self._round_registers))

    @property
    def _registers_needed(self) -> int:
        return registers_needed(self.tiling, self.kind, self.config.swap) + self.routes.early_registers

    @property
    def _round_registers(self) -> int:
        return wgmma(self.round_cols).values // (2 if self.kind.out_dtype.bytes == 2 else 1)

    def _operand(self, rows: int, atom_rows: int, major: Major, planes: int, multicast: Multicast) -> OperandTile:
        element_bytes, k_major = self.kind.dtype.bytes, major is Major.K
        span_bytes = gcd(BANK_ROW_BYTES, (self.config.tile_k if k_major else atom_rows) * element_bytes)
        return _operand_tile(_tile(rows, self.config.tile_k, element_bytes, span_bytes, k_major), planes, multicast)


def with_most_stages(sketch: HopperConfig, kind: Problem, gpu: Gpu) -> HopperConfig:
    it = Blueprint(sketch, kind, gpu)
    return replace(sketch, stages=min(MAX_STAGES, (it.spare_bytes - it.ample_staging_bytes) // it.stage_bytes))


# One object for each value, since each remembers its layouts.
_cluster, _tile, _operand_tile = cache(Cluster), cache(SharedTile), cache(OperandTile)
blueprint_of = lru_cache(maxsize=4096)(Blueprint)
