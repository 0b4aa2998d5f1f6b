"""Values as the kernels' parameters hold them: tensor maps of matrices, divisors and partitions."""

from dataclasses import dataclass

from tilewright.kernels.dtypes import DType
from tilewright.kernels.operands import Strides
from tilewright.kernels.plan import Address, TensorMap
from tilewright.kernels.problem import ALIGNMENT_BYTES


@dataclass(frozen=True, slots=True)
class View:
    """A batch of matrices in global memory."""

    address: Address
    matrices: int
    rows: int
    cols: int
    strides: Strides

    def transposed(self) -> "View":
        batch, row, col = self.strides
        return View(self.address, self.matrices, self.cols, self.rows, Strides(batch, col, row))

    def tensor_map(self, dtype: DType, box: tuple[int, int], span_bytes: int, as_tf32: bool = False) -> TensorMap:
        """Columns must be contiguous. An axis of extent 1 may have any stride, so it gets one that TMA accepts."""
        line_bytes = self.cols * dtype.bytes + -self.cols * dtype.bytes % ALIGNMENT_BYTES
        row_bytes = self.strides.row * dtype.bytes if self.rows > 1 else line_bytes
        matrix_bytes = self.strides.batch * dtype.bytes if self.matrices > 1 else self.rows * row_bytes
        element = "tf32" if as_tf32 and dtype is DType.FP32 else dtype
        extents = (self.cols, self.rows, self.matrices)
        return TensorMap(self.address, element, extents, (row_bytes, matrix_bytes), (box[1], box[0], 1), span_bytes)


def divisor(value: int) -> tuple[int, int, int]:
    """A `Divisor` of arithmetic.cuh, exact for dividends below 2^31."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


def partition(length: int, parts: int) -> tuple[int, int]:
    """A `Partition` of arithmetic.cuh."""
    return divmod(length, parts)
