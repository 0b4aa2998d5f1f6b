"""The scheduler of groups of the sum, whose ends lie on the device. Each group has its own output."""

import numpy as np

from tilewright.kernels.cuda import groups_source
from tilewright.kernels.params import INT, Param, pointer
from tilewright.kernels.plan import Address
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.part import Declared, Rules, Tensors
from tilewright.kernels.tma.schedule import Configs, Counts, TileSchedule
from tilewright.kernels.tma.schedulers.persistent import PersistentScheduler


class GroupedKScheduler(PersistentScheduler):
    device_type = "GroupedKScheduler"
    counts_tiles = False
    ragged_k = True

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        is_plain = problem.dtype.bits == 16 and not problem.weight_format
        yield is_plain, "TMA cuts K only where it is the outer axis, which wgmma takes of plain 16-bit operands alone"

    @classmethod
    def k_tiles(cls, c: Configs, problem: Problem) -> Counts:
        """Of a typical group, which wastes half a k-tile."""
        return np.maximum(1, (problem.k // problem.batch + c.tile_k) // c.tile_k)

    @classmethod
    def matrices_read(cls, problem: Problem) -> tuple[float, float]:
        return 1, 1

    @classmethod
    def dram_read_mb(cls, schedule: TileSchedule, a_mb: float, b_mb: float, waves: Counts) -> Counts:
        """A group is a product of its own, which reads B once for each band unless L2 keeps it."""
        c, problem = schedule.config, schedule.problem
        bands = np.maximum(1, problem.m / np.maximum(c.band, c.tile_m * c.cluster_m))
        return a_mb + b_mb * (bands if b_mb / problem.batch > schedule.gpu.l2_kept_mb else np.ones_like(bands))

    @classmethod
    def reference(cls, problem: Problem, tensors: Tensors) -> Tensors:
        """An operand that is not gathered becomes a batch, each matrix with zeros outside its group."""
        ends = tensors["offsets"].reshape(-1, 1, 1)
        begins, k = ends.roll(1, 0), ends.new_ones(problem.k).cumsum(0) - 1
        begins[0] = 0
        inside = (begins <= k) & (k < ends)
        return {"b": tensors["b"] * inside.mT} if problem.gather == "a" else {"a": tensors["a"] * inside}

    def params(self) -> Declared:
        yield from super().params()
        yield Param("offsets", pointer("const int"), lambda call: Address("offsets"))
        yield Param("k", INT, lambda call: call.problem.k)

    def definitions(self) -> str:
        return groups_source()
