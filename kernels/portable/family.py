"""The portable family: what it takes, its configs, and the launch of one."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tilewright.kernels.config import FamilyName
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.cuda import epilogue_fields
from tilewright.kernels.family import Family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS, Placement, Strides
from tilewright.kernels.plan import Address, Field, Int64, Kernel, Launch, Plan, Residency, matrix_fields
from tilewright.kernels.portable import cost, space
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.portable.geometry import Geometry, geometry_of, kind_of
from tilewright.kernels.portable.source import KERNEL_NAME, source
from tilewright.kernels.problem import Grouping, Problem
from tilewright.layouts.tiling import Tiling

FIRST_CAPABILITY = 80
FIRST_FP8_CAPABILITY = 89


class Portable(Family[PortableConfig]):
    name = FamilyName.PORTABLE
    config_type = PortableConfig

    def why_unsupported(self, problem: Problem, gpu: Gpu) -> str | None:
        a, b = problem.dtype, problem.b_dtype
        if gpu.capability < FIRST_CAPABILITY:
            return f"it needs sm_{FIRST_CAPABILITY} or later, not sm_{gpu.capability}"
        if a is DType.INT32 or (a is not b and not (a.is_fp8 and b.is_fp8)):
            return f"no instruction multiplies {a} by {b}"
        if (a.is_fp8 or problem.out_dtype.is_fp8) and gpu.capability < FIRST_FP8_CAPABILITY:
            return f"FP8 needs sm_{FIRST_FP8_CAPABILITY} or later, not sm_{gpu.capability}"
        if problem.block_scaled:
            return "its main loop does not apply block scales"
        return None

    def why_illegal(self, config: PortableConfig, problem: Problem, gpu: Gpu) -> str | None:
        return space.why_illegal(geometry_of(config, kind_of(problem), gpu))

    def configs(self, problem: Problem, gpu: Gpu) -> Sequence[PortableConfig]:
        return space.search_space(kind_of(problem), gpu)

    def shortlist(self, problem: Problem, gpu: Gpu) -> Sequence[PortableConfig]:
        return space.shortlist(kind_of(problem), gpu)

    def predict_us(self, configs: Sequence[PortableConfig], problem: Problem, gpu: Gpu) -> np.ndarray:
        kind = kind_of(problem)
        return np.array([cost.predict_us(geometry_of(config, kind, gpu), problem) for config in configs])

    def tiling(self, config: PortableConfig, problem: Problem, gpu: Gpu) -> Tiling:
        return geometry_of(config, kind_of(problem), gpu).tiling

    def kernels(self, config: PortableConfig, problem: Problem, gpu: Gpu) -> tuple[Kernel, ...]:
        geometry = geometry_of(config, kind_of(problem), gpu)
        return (_kernel(geometry, _has_ragged_lines(geometry, problem)),)

    def plan(
        self,
        config: PortableConfig,
        problem: Problem,
        gpu: Gpu,
        placement: Placement,
        resident: Residency,
        zero_tail: bool = False,
    ) -> Plan:
        (kernel,) = self.kernels(config, problem, gpu)
        grid = min(cost.tile_count(config, problem), resident(kernel))
        return Plan((Launch(kernel, grid, (*_parameters(problem, placement), int(zero_tail))),))


def _has_ragged_lines(geometry: Geometry, problem: Problem) -> bool:
    """Whether a slice of an aligned tensor ends inside a copy. Such copies take thrice the instructions."""
    tiles = ((geometry.a, problem.m), (geometry.b, problem.n))
    return any((problem.k if tile.k_major else rows) % tile.copy_elements for tile, rows in tiles)


@lru_cache(maxsize=1024)
def _kernel(geometry: Geometry, ragged_lines: bool) -> Kernel:
    return Kernel(KERNEL_NAME, source(geometry, ragged_lines), geometry.gpu.arch, geometry.threads, geometry.smem_bytes)


def _parameters(problem: Problem, placement: Placement) -> tuple[Field, ...]:
    """`Parameters` of kernel.cuh."""
    fields = [*_operand_fields("a", placement["a"], problem.m, problem.k)]
    for slot in B_SLOTS[: problem.planes]:
        batch, along_k, along_n = placement[slot]
        fields += _operand_fields(slot, Strides(batch, along_n, along_k), problem.n, problem.k)
    for slot in OUT_SLOTS[: problem.epilogue.outputs]:
        fields += matrix_fields(Address(slot), placement[slot])
    offsets = Int64(0) if problem.grouping is Grouping.NONE else Address("offsets")
    return (*fields, *epilogue_fields(problem, placement), offsets, problem.m, problem.n, problem.k, problem.batch)


def _operand_fields(slot: str, strides: Strides, rows: int, depth: int) -> tuple[Field, ...]:
    """An axis of extent 1 may have any stride, but even a copy that reads nothing should have an aligned address."""
    return matrix_fields(Address(slot), Strides(strides.batch, strides.row * (rows > 1), strides.col * (depth > 1)))


FAMILY = Portable()
