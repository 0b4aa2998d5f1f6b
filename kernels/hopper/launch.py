"""The launches of one call: a repack if need be, the GEMM, and the sum of its slices if it has any."""

from dataclasses import dataclass, field

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.cuda import epilogue_fields
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.blueprint import SUM_BYTES, Blueprint, OperandTile, blueprint_of
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.division import Division, band_rows, ceil_div, divide, slices_of
from tilewright.kernels.hopper.kind import kind_of, repacked
from tilewright.kernels.hopper.source import HELPER_THREADS, gemm_kernel, repack_kernel, sum_slices_kernel
from tilewright.kernels.hopper.views import View, divisor, partition
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS, WORKSPACE, Placement, Strides
from tilewright.kernels.plan import Address, Field, Int64, Kernel, Launch, Plan, Residency, matrix_fields
from tilewright.kernels.problem import ALIGNMENT_BYTES, Grouping, Major, Problem
from tilewright.layouts.atoms import WARP
from tilewright.layouts.shared import BANK_ROW_BYTES

NEVER = 2**31 - 1
FLAG_BYTES = 8
NULL = Int64(0)


def kernels(config: HopperConfig, problem: Problem, gpu: Gpu) -> tuple[Kernel, ...]:
    gemm = gemm_kernel(_blueprint(config, problem, gpu))
    a_copies, b_copies = repacked(problem)
    repack = [repack_kernel(problem.dtype, copies, gpu)] if (copies := a_copies + b_copies * problem.planes) else []
    total = [sum_slices_kernel(kind_of(problem), gpu)] if _is_sliced(config, problem, gpu) else []
    return (gemm, *repack, *total)


def _is_sliced(config: HopperConfig, problem: Problem, gpu: Gpu) -> bool:
    return config.slices > 1 and bool(slices_of(config, problem, gpu) > 1)


def _blueprint(config: HopperConfig, problem: Problem, gpu: Gpu) -> Blueprint:
    return blueprint_of(config.compiled(), kind_of(problem, _is_sliced(config, problem, gpu)), gpu)


@dataclass
class Planner:
    config: HopperConfig
    problem: Problem
    gpu: Gpu
    placement: Placement
    resident: Residency
    zero_tail: bool
    workspace_bytes: int = 0
    copies: list[tuple[View, View]] = field(default_factory=list)

    def plan(self) -> Plan:
        problem, it = self.problem, _blueprint(self.config, self.problem, self.gpu)
        gemm, *helpers = kernels(self.config, problem, self.gpu)
        division = divide(self.config, problem, self.gpu, self.resident(gemm))
        a, *bs = self._operands(it)
        matrices = 1 if problem.grouping is Grouping.M else problem.batch
        outs = [self._view(slot, matrices, problem.m, problem.n) for slot in OUT_SLOTS[: problem.epilogue.outputs]]
        if division.slices > 1:
            sums = self._allocate_view(matrices * int(division.slices), problem.m, problem.n, SUM_BYTES, SUM_BYTES)
            launches = [self._gemm(it, division, a, bs, [sums]), self._sum_slices(helpers[-1], sums, outs)]
        else:
            launches = [self._gemm(it, division, a, bs, outs)]
        if self.copies:
            launches.insert(0, self._repack(helpers[0]))
        return Plan(tuple(launches), self.workspace_bytes)

    def _view(self, slot: str, matrices: int, rows: int, cols: int) -> View:
        strides = self.placement[slot]
        return View(Address(slot), matrices if strides.batch else 1, rows, cols, strides)

    def _allocate(self, size_bytes: int) -> Address:
        start = self.workspace_bytes
        self.workspace_bytes += ceil_div(size_bytes, 256) * 256
        return Address(WORKSPACE, start)

    def _allocate_view(self, matrices: int, rows: int, cols: int, element_bytes: int, line_bytes: int) -> View:
        pitch = ceil_div(cols * element_bytes, line_bytes) * line_bytes // element_bytes
        address = self._allocate(matrices * rows * pitch * element_bytes)
        return View(address, matrices, rows, cols, Strides(rows * pitch, pitch, 1))

    def _operands(self, it: Blueprint) -> list[View]:
        """A and each B as TMA reads them, with the contiguous axis last."""
        p, (copies_a, copies_b) = self.problem, repacked(self.problem)
        a = self._view("a", 1 if p.grouping is Grouping.M else p.batch, p.m, p.k)
        bs = [self._view(slot, p.batch, p.k, p.n) for slot in B_SLOTS[: p.planes]]
        return [
            self._readable(a if it.kind.a_major is Major.K else a.transposed(), copies_a),
            *(self._readable(b.transposed() if it.kind.b_major is Major.K else b, copies_b) for b in bs),
        ]

    def _readable(self, view: View, copied: bool) -> View:
        if not copied:
            return view
        element_bytes = self.problem.dtype.bytes
        line_bytes = BANK_ROW_BYTES if view.cols * element_bytes > BANK_ROW_BYTES else ALIGNMENT_BYTES
        copy = self._allocate_view(view.matrices, view.rows, view.cols, element_bytes, line_bytes)
        self.copies.append((view, copy))
        return copy

    def _repack(self, kernel: Kernel) -> Launch:
        """`Params` of repack.cuh."""
        vector = ALIGNMENT_BYTES // self.problem.dtype.bytes
        fields: list[Field] = []
        most = 0
        for source, copy in self.copies:
            row_vectors = ceil_div(copy.cols, vector)
            vectors = copy.matrices * copy.rows * row_vectors
            in_vectors = Strides(copy.strides.batch // vector, copy.strides.row // vector, 1)
            fields += matrix_fields(source.address, source.strides) + matrix_fields(copy.address, in_vectors)
            fields += copy.cols, vectors, *divisor(copy.rows), *divisor(row_vectors)
            most = max(most, vectors)
        return self._helper(kernel, most, fields)

    def _sum_slices(self, kernel: Kernel, sums: View, outs: list[View]) -> Launch:
        """`Params` of sum_slices.cuh."""
        p = self.problem
        fields = [field for out in outs for field in matrix_fields(out.address, out.strides)]
        fields += *epilogue_fields(p, self.placement), sums.address, sums.matrices // p.batch, p.batch * p.m * p.n
        return self._helper(kernel, p.batch * p.m * p.n, [*fields, *divisor(p.m * p.n), *divisor(p.n)])

    def _helper(self, kernel: Kernel, items: int, fields: list[Field]) -> Launch:
        return Launch(kernel, min(ceil_div(items, HELPER_THREADS), self.resident(kernel)), tuple(fields))

    def _gemm(self, it: Blueprint, division: Division, a: View, bs: list[View], outs: list[View]) -> Launch:
        """`Params` of parameters.cuh."""
        c, p, kernel = self.config, self.problem, gemm_kernel(it)
        grid = int(division.clusters) * kernel.cluster
        # TMA is slow past an edge, so a box that is taller than A shrinks. The rows that it skips are never stored.
        a_lines = min(it.a.box_lines, p.m) if it.a.tile.row_major and it.a.box_lines == c.tile_m else it.a.box_lines
        stage_bytes = it.a.tile.bytes * a_lines // it.a.box_lines + it.b.tile.bytes
        fields = [self._load_map(a, it.a, a_lines), *(self._load_map(b, it.b, it.b.box_lines) for b in bs)]
        for out in outs:
            by_tma = it.kind.out_aligned and not c.direct_store
            fields.append(
                out.tensor_map(it.kind.out_dtype, it.store_box, it.staging.span_bytes) if by_tma else fields[0]
            )
        for out in outs:
            fields += matrix_fields(out.address, out.strides)
        fields += epilogue_fields(it.kind, self.placement)
        for slot in ("scale_a", "scale_b"):
            fields += matrix_fields(Address(slot), self.placement[slot]) if p.block_scaled else (NULL,) * 4
        fields.append(Address("offsets") if p.grouping is Grouping.M else NULL)
        for cta_bytes in (it.sums_bytes, FLAG_BYTES * kernel.threads // WARP):
            fields.append(self._allocate(grid * cta_bytes) if division.streaming_clusters else NULL)
        fields += int(a.matrices > 1), *(int(b.matrices > 1) for b in bs), stage_bytes
        fields += 0 if self.copies else c.prefetch, int(c.late_signal)
        return Launch(kernel, grid, (*fields, *self._schedule(it, division), int(self.zero_tail)))

    def _load_map(self, view: View, operand: OperandTile, lines: int) -> Field:
        return view.tensor_map(self.problem.dtype, (lines, operand.tile.width), operand.tile.span_bytes, as_tf32=True)

    def _schedule(self, it: Blueprint, division: Division) -> tuple[int, ...]:
        c, d = self.config, division
        rows = int(band_rows(c, d.tiles_m))
        numbers = (
            *(self.problem.m, self.problem.n, *self._last_origins(it, bool(d.streaming_clusters))),
            *(d.tiles_m, d.tiles_n, d.whole_tiles, self.problem.batch),
            *divisor(d.tiles_m * d.tiles_n),
            *divisor(rows * d.tiles_n),
            *divisor(rows),
            *divisor(d.tiles_m % rows or rows),
            *divisor(int(d.slices)),
            *divisor(d.steps),
            *partition(d.steps, d.slices * c.cluster_k),
            d.streaming_clusters,
            *partition((d.tiles - d.whole_tiles) * d.steps, max(1, d.streaming_clusters)),
        )
        return tuple(map(int, numbers))

    def _last_origins(self, it: Blueprint, streams: bool) -> tuple[int, int]:
        """Tiles may overlap only where both would write the same bits, and read nothing that the other writes."""
        p, kind = self.problem, it.kind
        as_large_as_out = {InputKind.MATRIX: True, InputKind.ROW: p.m == 1, InputKind.COLUMN: p.n == 1}
        if streams or any(as_large_as_out.get(given.kind) for given in kind.epilogue.inputs):
            return NEVER, NEVER
        last_m, last_n = max(0, p.m - self.config.tile_m), max(0, p.n - self.config.tile_n // p.planes)

        def starts_line(index: int, dtype: DType, contiguous: bool) -> bool:
            return not contiguous or index * dtype.bytes % ALIGNMENT_BYTES == 0

        moves_m = starts_line(last_m, p.dtype, kind.a_major is Major.M)
        moves_n = starts_line(last_n, p.dtype, kind.b_major is Major.N) and not p.block_scaled
        moves_n &= starts_line(last_n, kind.out_dtype, kind.out_aligned)
        return last_m if moves_m else NEVER, last_n if moves_n else NEVER
