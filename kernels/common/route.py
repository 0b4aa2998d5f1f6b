"""The kernel that sorts a layer's slots by expert. A slot is one of a token's choices."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilewright.kernels.common.elementwise import THREADS, ElementwiseKernel, elementwise_kernel
from tilewright.kernels.cuda import constants, groups_source
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.operands import WORKSPACE
from tilewright.kernels.params import FAST_DIVMOD, Param, Params, int_param, pointer, slot_param
from tilewright.kernels.plan import Address, Launch, Plan, Residency
from tilewright.layouts.atoms import WARP

SLOTS = ("ids", "offsets", "tokens", "rows")
MOST_EXPERTS = 1024  # whose counts fit in shared memory
MOST_SLOTS = 2**20  # each CTA reads the counts of all, so the time grows with the square
MOST_STEPS = 8  # the slots that a thread holds
COUNT_BYTES = 4


class Route(NamedTuple):
    slots: int
    top: int
    experts: int
    has_wide_ids: bool  # int64, or else int32
    only_counts: bool = False

    @property
    def steps(self) -> int:
        return min(MOST_STEPS, -(-self.slots // THREADS))

    @property
    def chunks(self) -> int:
        return -(-self.slots // (self.steps * THREADS))

    @property
    def counted_chunks(self) -> int:
        return self.chunks if self.chunks > 1 else 0

    def plan(self, gpu: Gpu, resident: Residency) -> Plan:
        kernel, params = route_kernel(gpu)
        resident(kernel)
        passes = [self._replace(only_counts=True), self] if self.counted_chunks else [self]
        launches = tuple([Launch(kernel, self.chunks, params.fields(each)) for each in passes])
        return Plan(launches, self.counted_chunks * (self.experts + 1) * COUNT_BYTES)


@cache
def route_kernel(gpu: Gpu) -> ElementwiseKernel[Route]:
    params: list[Param[Route]] = [
        *(slot_param(slot, "const void" if slot == "ids" else "int") for slot in SLOTS),
        Param("of_chunks", pointer("int"), lambda call: Address(WORKSPACE) if call.counted_chunks else None),
        *map(int_param, ("slots", "experts", "has_wide_ids", "only_counts", "steps", "counted_chunks")),
        Param("top", FAST_DIVMOD, lambda call: call.top),
    ]
    smem_bytes = (THREADS // WARP + 1) * (MOST_EXPERTS + 1) * COUNT_BYTES
    definitions = constants(MOST_EXPERTS=MOST_EXPERTS, MOST_STEPS=MOST_STEPS, SMEM_BYTES=smem_bytes) + groups_source()
    helper = elementwise_kernel("route", definitions, Params(params), gpu)
    return helper._replace(kernel=replace(helper.kernel, smem_bytes=smem_bytes))
