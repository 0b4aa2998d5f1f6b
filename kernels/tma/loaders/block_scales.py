"""The loader of FP8 block scales: one for each 1x128 block of A, and one for each 128x128 block of B."""

from collections.abc import Iterable
from math import gcd

from tilewright.kernels.cuda import constants
from tilewright.kernels.params import Param, matrix
from tilewright.kernels.problem import SCALE_BLOCK, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.loaders.base import Loader
from tilewright.kernels.tma.part import Barrier, Buffer, Costs, Declared, Rules, Tensors, Term
from tilewright.kernels.tma.schedule import Counts, TileSchedule, ceil_div
from tilewright.layouts.atoms import WARP, MmaAtom

SCALE_BYTES = 4
QUAD = 4  # scales in the widest copy


class BlockScaleLoader(Loader):
    device_type = "BlockScaleLoader"

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        yield problem.dtype.is_fp8 and problem.planes == 1, "block scales go with one FP8 product"

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        """A tile that moved back along N would have two scales in some run of `scale_cols` columns."""
        return True, False

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        c, in_quads = schedule.config, schedule.problem.m % QUAD == 0
        yield Term.ISSUE_NS, (ceil_div(c.tile_m, WARP * (QUAD if in_quads else 1)) + 1) * k.scale_copy_ns

    @classmethod
    def reference(cls, problem: Problem, tensors: Tensors) -> Tensors:
        a_scales = tensors["scale_a"].repeat_interleave(SCALE_BLOCK, 2)[:, :, : problem.k]
        b_scales = tensors["scale_b"].repeat_interleave(SCALE_BLOCK, 1).repeat_interleave(SCALE_BLOCK, 2)
        return {"a": tensors["a"] * a_scales, "b": tensors["b"] * b_scales[:, : problem.k, : problem.n]}

    def buffers(self) -> Iterable[Buffer]:
        c = self.tile.config
        yield Buffer("a_scales", c.tile_m * SCALE_BYTES, QUAD * SCALE_BYTES, per_stage=True)
        yield Buffer("b_scales", c.tile_n // self._scale_cols * SCALE_BYTES, SCALE_BYTES, per_stage=True)

    def barriers(self) -> Iterable[Barrier]:
        yield Barrier("full", WARP, self.tile.config.stages)

    def params(self) -> Declared:
        yield Param("scale_a", matrix("const float"), lambda call: call.views["scale_a"])
        yield Param("scale_b", matrix("const float"), lambda call: call.views["scale_b"])

    def definitions(self) -> str:
        return constants(SCALE_BLOCK=SCALE_BLOCK, SCALE_COLS=self._scale_cols)

    @property
    def _scale_cols(self) -> int:
        return scale_cols(self.tile.tiling.atom, self.tile.config.swap)


def scale_cols(atom: MmaAtom, swap: bool) -> int:
    """The most neighbouring columns of an atom's output that are sure to share a block scale."""
    return gcd(SCALE_BLOCK, atom.rows if swap else atom.cols)
