"""The kernel that writes a packed weight's values, for a backward pass. It shares the main loop's decoders."""

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilewright.kernels.common.elementwise import ElementwiseKernel
from tilewright.kernels.cuda import constants, index_function, prelude, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.formats.blocks import dealt
from tilewright.kernels.formats.floats import FloatDecoder
from tilewright.kernels.formats.integers import IntegerDecoder
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.operands import Strides
from tilewright.kernels.params import FAST_DIVMOD, INT, Param, Params, matrix
from tilewright.kernels.plan import Address, Kernel, Launch, Plan, Residency
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.views import MatrixView
from tilewright.kernels.weight_format import BLOCK_DEPTH, ROW_SCALE_BYTES, STRIP_ROWS, WeightFormat
from tilewright.layouts import Layout
from tilewright.layouts.atoms import WARPGROUP

SLOTS = ("packed", "values")
VECTOR = 8  # the elements that a thread stores at once. It must divide K

_STAGED_PITCH = BLOCK_DEPTH + VECTOR  # so that the rows of a warp fall on different banks


class Dequantizing(NamedTuple):
    """Into a dense (experts, N, K)."""

    format: WeightFormat
    decoded_dtype: DType
    dtype: DType
    experts: int
    n: int
    k: int
    expert_stride: int  # of the packed bytes

    @property
    def strips(self) -> int:
        return -(-self.n // STRIP_ROWS)

    @property
    def strip_blocks(self) -> int:
        return -(-self.k // BLOCK_DEPTH)

    @property
    def blocks(self) -> int:
        return self.experts * self.strips * self.strip_blocks

    def view(self, slot: str, dtype: DType, expert_stride: int, cols: int) -> MatrixView:
        return MatrixView(Address(slot), dtype, self.experts, self.n, cols, Strides(expert_stride, cols, 1))

    def plan(self, gpu: Gpu, resident: Residency) -> Plan:
        kernel, params = dequantize_kernel(self.format, self.decoded_dtype, self.dtype, gpu)
        return Plan((Launch(kernel, min(self.blocks, resident(kernel)), params.fields(self)),))


@cache
def dequantize_kernel(format: WeightFormat, decoded: DType, dtype: DType, gpu: Gpu) -> ElementwiseKernel[Dequantizing]:
    def packed(call: Dequantizing) -> MatrixView:
        return call.view("packed", DType.INT8, call.expert_stride, format.row_bytes(call.k))

    params = Params[Dequantizing](
        [
            Param("packed", matrix("const u8"), packed),
            Param("values", matrix("Out"), lambda call: call.view("values", dtype, call.n * call.k, call.k)),
            Param("blocks", INT, lambda call: call.blocks),
            Param("strips", FAST_DIVMOD, lambda call: call.strips),
            Param("strip_blocks", FAST_DIVMOD, lambda call: call.strip_blocks),
            Param("n", INT, lambda call: call.n),
            Param("k", INT, lambda call: call.k),
        ]
    )
    sizes = constants(THREADS=WARPGROUP, Out=dtype, STRIP_ROWS=STRIP_ROWS, BLOCK_DEPTH=BLOCK_DEPTH)
    sizes += constants(STRIP_HEAD_BYTES=STRIP_ROWS * ROW_SCALE_BYTES, BLOCK_BYTES=format.block_bytes)
    sizes += (
        constants(VECTOR=VECTOR, STAGED_PITCH=_STAGED_PITCH) + "DEVICE int warpgroup_thread() { return threadIdx.x; }\n"
    )
    thread, value = dealt(Layout((STRIP_ROWS, BLOCK_DEPTH), (_STAGED_PITCH, 1)))
    sizes += index_function("staged_at", thread=thread, value=value)
    signature = Signature.of(Problem.of(1, STRIP_ROWS, BLOCK_DEPTH, decoded, weight_format=format))
    tile: Any = SimpleNamespace(signature=signature)  # all that a decoder reads of a tile
    decoder, own = (IntegerDecoder, "integers") if format.is_integer else (FloatDecoder, "floats")
    pieces = [prelude(), sizes, decoder(tile).definitions(), params.source()]
    source = "\n".join([*pieces, read_sources(__file__, "decoder", own, "dequantize")])
    smem_bytes = decoded.size_bytes(STRIP_ROWS * _STAGED_PITCH)
    return ElementwiseKernel(Kernel("tilewright_dequantize", source, gpu.arch, WARPGROUP, smem_bytes), params)
