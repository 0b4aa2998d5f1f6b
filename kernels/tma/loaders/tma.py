"""The loaders that bring a tile of A, or of B, by TMA."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import ClassVar, NamedTuple

from tilewright.kernels.common.repack import MAX_REPACKED_BYTES, Copy
from tilewright.kernels.cuda import constants, index_function, struct
from tilewright.kernels.dtypes import DType
from tilewright.kernels.operands import b_slots
from tilewright.kernels.params import INT, TENSOR_MAP, Param
from tilewright.kernels.plan import TensorMap
from tilewright.kernels.problem import ALIGNMENT_BYTES, Grouping, Major, Precision, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.loaders.base import Loader
from tilewright.kernels.tma.part import Buffer, Call, Declared, Rules
from tilewright.kernels.tma.schedule import Counts, TileSchedule
from tilewright.kernels.views import MatrixView
from tilewright.layouts.shared import CORE_LINES, SWIZZLE_ALIGNMENT, SharedTile

MAX_BOX_LINES = 256
MIN_SHARED_BOX_LINES = 64  # a multicast group takes smaller tiles in turn rather than cut them up
# For so few rows, an H200 streams a weight up to 3% faster in short fetches. More rows, or an H100, lose up to 6%.
FEW_ROWS, HBM3E_TB_S = 64, 4.5


class Operand(NamedTuple):
    slots: tuple[str, ...]  # one for each plane or sibling
    dtype: DType
    major: Major
    aligned: bool


class TmaLoader(Loader):
    name: ClassVar[str]

    @classmethod
    def operand(cls, it: Problem | Signature) -> Operand:
        if cls.axis == 0:
            return Operand(("a",), it.dtype, it.a_major, it.a_aligned)
        return Operand(tuple(b_slots(it)), it.b_dtype, it.b_major, it.b_aligned)

    @classmethod
    def repacked(cls, problem: Problem, signature: Signature) -> list[DType]:
        given = cls.operand(problem)
        return [] if given == cls.operand(signature) else [given.dtype] * len(given.slots)

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        yield problem.k > 0, "TMA cannot describe an operand with no K"
        padded = problem.batch * ((problem.m, problem.n)[cls.axis] + ALIGNMENT_BYTES) * (problem.k + ALIGNMENT_BYTES)
        for dtype in cls.repacked(problem, signature):
            yield dtype.size_bytes(padded) < MAX_REPACKED_BYTES, "an operand is too large to repack"

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        """A box must start at a multiple of 16 bytes along the contiguous axis."""
        _, dtype, major, _ = cls.operand(signature)
        starts_well = major is Major.K or dtype.size_bytes(schedule.last_origins[cls.axis]) % ALIGNMENT_BYTES == 0
        return (starts_well, True) if cls.axis == 0 else (True, starts_well)

    @property
    def smem(self) -> SharedTile:
        return self.tile.b if self.axis else self.tile.a

    def buffers(self) -> Iterable[Buffer]:
        c = self.tile.config
        size_bytes = self.operand(self.tile.signature).dtype.size_bytes((c.tile_m, c.tile_n)[self.axis] * c.tile_k)
        yield Buffer(f"{self.name}_tile", size_bytes, SWIZZLE_ALIGNMENT, per_stage=True)

    def params(self) -> Declared:
        slots = self.operand(self.tile.signature).slots
        yield Param(
            f"{self.name}_maps", TENSOR_MAP.array(len(slots)), lambda call: [self._map(call, it) for it in slots]
        )
        batched = INT.array(len(slots))  # 0 for a matrix that the whole batch shares
        yield Param(f"{self.name}_batched", batched, lambda call: [call.views[it].matrices > 1 for it in slots])

    def issued_bytes(self, call: Call) -> int:
        return self.smem.bytes * self._loaded_lines(call) // _box_lines(*self._boxing())

    def definitions(self) -> str:
        return _operand_struct(self.name, len(self.operand(self.tile.signature).slots), *self._boxing())

    def _boxing(self) -> tuple[SharedTile, int, int]:
        """The tile, its planes, and the CTAs that load it together."""
        c = self.tile.config
        return (self.smem, self.tile.signature.planes, c.cluster_m) if self.axis else (self.smem, 1, c.cluster_n)

    def _loaded_lines(self, call: Call) -> int:
        """TMA is slow past an edge, so a box that is taller than A shrinks. The rows that it skips are never stored."""
        smem, lines = self.smem, _box_lines(*self._boxing())
        return min(lines, call.problem.m) if self.axis == 0 and smem.row_major and lines == smem.rows else lines

    def by_lines(self, view: MatrixView) -> MatrixView:
        """With the axis that is contiguous in the tile last."""
        return view.transposed() if self.smem.row_major == bool(self.axis) else view

    def _map(self, call: Call, slot: str) -> TensorMap:
        smem, view = self.smem, self.by_lines(call.views[slot])
        if self.repacked(call.problem, self.tile.signature):
            call.copies.append(Copy.of(view, call.workspace))
            view = call.copies[-1].target
        if call.problem.grouping is Grouping.K:
            # A matrix begins at each line, so a box that starts before its group's first line reads zeros there.
            view = replace(view, matrices=view.rows, strides=view.strides._replace(batch=view.strides.row))
        as_tf32 = call.problem.precision is Precision.TF32
        tensor_map = view.tensor_map((self._loaded_lines(call), smem.width), smem.span_bytes, as_tf32)
        streams_weight = self.axis == 1 and call.problem.m <= FEW_ROWS and call.problem.batch == 1
        return replace(tensor_map, short_fetches=streams_weight and call.schedule.gpu.dram_tb_s > HBM3E_TB_S)


class TmaLoaderA(TmaLoader):
    axis, name, device_type = 0, "a", "TmaLoader<OperandA>"


class TmaLoaderB(TmaLoader):
    axis, name, device_type = 1, "b", "TmaLoader<OperandB>"


def _boxes(smem: SharedTile, lines: int) -> int:
    return smem.bytes // (lines * smem.span_bytes)


@cache
def _box_lines(smem: SharedTile, planes: int, members: int) -> int:
    """The longest box that lets each member of the multicast group load an equal share, or else just the longest."""
    lines = smem.rows // planes if smem.row_major else smem.cols
    fitting = [it for it in range(min(lines, MAX_BOX_LINES), 0, -CORE_LINES) if lines % it == 0]
    return next((it for it in fitting if it >= MIN_SHARED_BOX_LINES and _boxes(smem, it) % members == 0), fitting[0])


@cache
def _operand_struct(name: str, maps: int, smem: SharedTile, planes: int, members: int) -> str:
    lines = _box_lines(smem, planes, members)
    box_rows, box_ks = smem.box_origins(lines)
    pieces = [
        constants(Multicast=f"Multicast{name.upper()}", ALONG_M=name == "a", K_MAJOR=smem.row_major),
        constants(MAPS=maps, DEPTH=smem.cols, PLANE_ROWS=smem.rows // planes, BOXES=_boxes(smem, lines)),
        index_function("offset", row=smem.layout[0], k=smem.layout[1]),
        index_function("box_row", box=box_rows),
        index_function("box_k", box=box_ks),
        f"static DEVICE int tile_at(u32 stage) {{ return {name}_tile_at(stage); }}\n",
        f"static DEVICE const TensorMap* maps(const Params& params) {{ return params.{name}_maps; }}\n",
        f"static DEVICE const int* batched(const Params& params) {{ return params.{name}_batched; }}\n",
    ]
    return struct(f"Operand{name.upper()}", "".join(pieces))
