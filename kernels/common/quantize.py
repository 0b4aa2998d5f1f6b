"""The kernel that rounds activations to FP8, with a scale for each row or for each block of a row."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilewright.kernels.common.elementwise import THREADS, ElementwiseKernel, elementwise_kernel
from tilewright.kernels.cuda import constants
from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.params import FAST_DIVMOD, INT, Param, Params, pointer
from tilewright.kernels.plan import Address, Plan, Residency
from tilewright.kernels.problem import ALIGNMENT_BYTES, SCALE_BLOCK
from tilewright.layouts.atoms import WARP

SLOTS = ("source", "codes", "scales")
CHUNK = ALIGNMENT_BYTES  # the elements whose codes a thread stores at once. It must divide K
FIRST_CAPABILITY = 89  # that converts to FP8

_SCALE_BYTES = 4
_HELD_CHUNKS = 4  # of a row, by each thread


class Quantizing(NamedTuple):
    """Of a dense matrix. The scales are column-major, as the products read them fastest."""

    rows: int
    k: int
    dtype: DType
    by_block: bool
    power_of_two: bool

    @property
    def row_spans(self) -> int:
        return -(-self.k // SCALE_BLOCK) if self.by_block else 1

    @property
    def scale_pitch(self) -> int:
        return self.rows + -self.rows % (ALIGNMENT_BYTES // _SCALE_BYTES)

    def plan(self, gpu: Gpu, resident: Residency) -> Plan:
        kernel = quantize_kernel(self.dtype, self.by_block, self.power_of_two, gpu)
        return Plan((kernel.launch(self, self.rows * self.row_spans * _team(self.by_block), resident),))


@cache
def quantize_kernel(dtype: DType, by_block: bool, power_of_two: bool, gpu: Gpu) -> ElementwiseKernel[Quantizing]:
    params: list[Param[Quantizing]] = [
        Param("source", pointer("const Element"), lambda _: Address("source")),
        Param("codes", pointer("e4m3"), lambda _: Address("codes")),
        Param("scales", pointer("float"), lambda _: Address("scales")),
        Param("spans", INT, lambda call: call.rows * call.row_spans),
        Param("row_spans", FAST_DIVMOD, lambda call: call.row_spans),
        Param("row_chunks", INT, lambda call: call.k // CHUNK),
        Param("scale_pitch", INT, lambda call: call.scale_pitch),
    ]
    held = 1 if by_block else _HELD_CHUNKS
    definitions = constants(Element=dtype, CHUNK=CHUNK, TEAM=_team(by_block), HELD=held, POWER_OF_TWO=power_of_two)
    built = elementwise_kernel("quantize", definitions, Params(params), gpu)
    return built._replace(kernel=replace(built.kernel, smem_bytes=THREADS // WARP * _SCALE_BYTES))


def _team(by_block: bool) -> int:
    return SCALE_BLOCK // CHUNK if by_block else THREADS
