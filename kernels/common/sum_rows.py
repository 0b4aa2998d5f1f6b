"""The kernel that gathers rows by an index, and adds up each run of them."""

from functools import cache
from typing import NamedTuple

from tilewright.kernels.common.elementwise import ElementwiseKernel, elementwise_kernel
from tilewright.kernels.common.vectors import VECTOR, vector_source
from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.params import FAST_DIVMOD, Param, Params, int_param, slot_param
from tilewright.kernels.plan import Plan, Residency
from tilewright.kernels.problem import MAX_EXTENT

FIRST_CAPABILITY = 80  # that converts to bf16
SLOTS = {"source": "const Vector", "indices": "const int", "weights": "const void", "out": "Vector"}  # all dense


class SumRows(NamedTuple):
    rows: int
    terms: int  # in each sum
    source_rows: int
    cols: int
    dtype: DType
    has_wide_weights: bool  # fp32, or else `dtype`. They may be null, for weights of 1

    @property
    def items(self) -> int:
        return self.rows * self.cols // VECTOR

    def suits(self, gpu: Gpu) -> bool:
        has_vectors = self.dtype.bits == 16 and self.cols % VECTOR == 0
        fits = 0 < self.items <= MAX_EXTENT and self.source_rows <= MAX_EXTENT
        return has_vectors and fits and gpu.capability >= FIRST_CAPABILITY

    def plan(self, gpu: Gpu, resident: Residency) -> Plan:
        return Plan((sum_rows_kernel(self.dtype, gpu).launch(self, self.items, resident),))


@cache
def sum_rows_kernel(dtype: DType, gpu: Gpu) -> ElementwiseKernel[SumRows]:
    params: list[Param[SumRows]] = [
        *map(slot_param, SLOTS, SLOTS.values()),
        *map(int_param, ("terms", "source_rows", "has_wide_weights", "items")),
        Param("row_vectors", FAST_DIVMOD, lambda call: call.cols // VECTOR),
    ]
    return elementwise_kernel("sum_rows", vector_source(dtype), Params(params), gpu)
