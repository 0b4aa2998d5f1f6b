"""The loaders of an operand whose lines an index picks. TMA cannot gather, so the producer warpgroup copies."""

from collections.abc import Iterable

from tilewright.kernels.cuda import constants, index_function, struct, swizzle_function
from tilewright.kernels.dtypes import DType
from tilewright.kernels.operands import gather_slot, gathered_dim
from tilewright.kernels.params import INT, Param, pointer
from tilewright.kernels.plan import Address
from tilewright.kernels.problem import ALIGNMENT_BYTES, Grouping, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.loaders.tma import TmaLoader
from tilewright.kernels.tma.part import Barrier, Call, Costs, Declared, Rules, Tensors, Term
from tilewright.kernels.tma.schedule import TileSchedule, ceil_div
from tilewright.kernels.views import MatrixView
from tilewright.layouts.atoms import WARPGROUP

MOST_LINES = 192  # a producer thread has registers for the indices of this many


class GatherLoader(TmaLoader):
    """It fills the same tile as TMA would."""

    @classmethod
    def repacked(cls, problem: Problem, signature: Signature) -> list[DType]:
        return []

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        given = cls.operand(problem)
        cols = problem.k if problem.grouping is Grouping.M else (problem.m, problem.n)[cls.axis]
        has_vectors = given == cls.operand(signature) and given.dtype.size_bytes(cols) % ALIGNMENT_BYTES == 0
        yield has_vectors, f"it gathers only contiguous, aligned lines of a multiple of {ALIGNMENT_BYTES} bytes"
        yield given.dtype.bits == 16 and len(given.slots) == 1, "it gathers only one 16-bit matrix"

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        yield (c.cluster_n, c.cluster_m)[cls.axis] == 1, "a gathered operand cannot be multicast"
        yield signature.grouping is Grouping.K or c.tile_m <= MOST_LINES, f"a tile gathers at most {MOST_LINES} rows"

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        c = schedule.config
        tile_bytes = signature.dtype.size_bytes((c.tile_m, c.tile_n)[cls.axis] * c.tile_k)
        yield Term.ISSUE_NS, ceil_div(tile_bytes, WARPGROUP * ALIGNMENT_BYTES) * k.scale_copy_ns

    @classmethod
    def reference(cls, problem: Problem, tensors: Tensors) -> Tensors:
        source, indices = tensors[cls.name], tensors[gather_slot(problem)].flatten().long()
        dim = gathered_dim(cls.name, problem.grouping)
        inside = (indices >= 0) & (indices < source.shape[dim])
        lines = source.index_select(dim, indices * inside).movedim(dim, -1) * inside
        return {cls.name: lines.movedim(-1, dim)}

    def barriers(self) -> Iterable[Barrier]:
        yield Barrier("full", WARPGROUP, self.tile.config.stages)

    def params(self) -> Declared:
        yield Param("indices", pointer("const int"), lambda call: Address(gather_slot(call.problem)))
        yield Param("gathered", pointer(f"const {self.tile.signature.dtype}"), lambda call: Address(self.name))
        yield Param("gathered_pitch_bytes", INT, lambda call: self._source(call).strides.row * self.smem.element_bytes)
        yield Param("gathered_lines", INT, lambda call: self._source(call).rows)
        yield Param("gathered_cols", INT, lambda call: self._source(call).cols)

    def issued_bytes(self, call: Call) -> int:
        return 0

    def definitions(self) -> str:
        smem = self.smem
        lines, cols = (smem.layout[0], smem.layout[1])[:: 1 if smem.row_major else -1]
        pieces = [
            constants(ALONG_M=self.axis == 0, K_MAJOR=smem.row_major, VECTOR=ALIGNMENT_BYTES // smem.element_bytes),
            constants(LINES=smem.lines, COLS=smem.rows * smem.cols // smem.lines),
            index_function("offset", line=lines, col=cols) + swizzle_function(smem.swizzle),
            f"static DEVICE int tile_at(u32 stage) {{ return {self.name}_tile_at(stage); }}\n",
        ]
        return struct("Gathered", "".join(pieces))

    def _source(self, call: Call) -> MatrixView:
        return self.by_lines(call.views[self.name])


class GatherLoaderA(GatherLoader):
    axis, name, device_type = 0, "a", "GatherLoader<Gathered>"


class GatherLoaderB(GatherLoader):
    axis, name, device_type = 1, "b", "GatherLoader<Gathered>"
