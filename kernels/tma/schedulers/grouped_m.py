"""The scheduler of groups of rows, whose ends lie on the device. Each group has its own B."""

import math
from itertools import pairwise

import numpy as np

from tilewright.kernels.cuda import groups_source
from tilewright.kernels.operands import OUT_SLOTS
from tilewright.kernels.params import INT, Param, pointer
from tilewright.kernels.plan import Address
from tilewright.kernels.problem import Problem
from tilewright.kernels.tma.part import Declared, Tensors
from tilewright.kernels.tma.schedule import Counts, TileSchedule
from tilewright.kernels.tma.schedulers.base import Scheduler


class GroupedMScheduler(Scheduler):
    device_type = "GroupedMScheduler"
    counts_tiles = False
    ragged_m = True

    @classmethod
    def tile_rows(cls, tile_m: Counts, problem: Problem) -> Counts:
        """Groups are taken to be of random sizes. One that is not empty takes a tile, or wastes half of its last."""
        groups = _groups_with_rows(problem)
        return np.rint(np.maximum(groups, (problem.m + groups * (tile_m - 1) / 2) / tile_m)).astype(int)

    @classmethod
    def matrices_read(cls, problem: Problem) -> tuple[float, float]:
        return 1, _groups_with_rows(problem)

    @classmethod
    def dram_read_mb(cls, schedule: TileSchedule, a_mb: float, b_mb: float, waves: Counts) -> Counts:
        """Over many groups CTAs drift apart along K, so each column of tiles reads what L2 has lost of its band."""
        c, groups = schedule.config, schedule.problem.batch
        bands = np.maximum(groups, schedule.problem.m / np.maximum(c.band, c.tile_m * c.cluster_m))
        a_passes = 1 + (schedule.tiles_n - 1) * np.maximum(0, 1 - schedule.gpu.l2_kept_mb * bands / a_mb)
        return a_mb * a_passes + b_mb * (bands / groups if b_mb / groups > schedule.gpu.l2_kept_mb else 1)

    @classmethod
    def reference(cls, problem: Problem, tensors: Tensors) -> Tensors:
        """Of each group's product with all rows, its own rows. A row in no group is NaN."""
        ends, merged = tensors["offsets"].flatten().int().tolist(), {}
        for slot in OUT_SLOTS[: problem.epilogue.outputs]:
            merged[slot] = tensors[slot].new_full((1, *tensors[slot].shape[1:]), math.nan)
            for group, (begin, end) in enumerate(pairwise([0, *ends])):
                merged[slot][0, begin:end] = tensors[slot][group, begin:end]
        return merged

    def params(self) -> Declared:
        yield from super().params()
        yield Param("offsets", pointer("const int"), lambda call: Address("offsets"))
        yield Param("groups", INT, lambda call: call.problem.batch)
        yield Param("zero_tail", INT, lambda call: call.zero_tail)

    def definitions(self) -> str:
        return groups_source()


def _groups_with_rows(problem: Problem) -> float:
    return problem.batch * (1 - (1 - 1 / problem.batch) ** problem.m)
