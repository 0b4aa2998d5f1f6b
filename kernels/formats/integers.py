"""The decoder of int4 and int8."""

from tilewright.kernels.dtypes import DType
from tilewright.kernels.formats.decoder import BLOCK_PAIRS, Decoder, format_of
from tilewright.kernels.formats.ranges import folds_exponent
from tilewright.kernels.signature import Signature


class IntegerDecoder(Decoder):
    @classmethod
    def instructions(cls, signature: Signature) -> float:
        format, dtype = format_of(signature), signature.dtype
        shifts = format.bits / 16 if dtype is DType.BF16 else 1 - format.bits / 16
        if folds_exponent(format, dtype):
            return shifts + 2 + 3 * format.block_groups / BLOCK_PAIRS
        return shifts + 2 + (format.group_size > 0) + 2 * format.zero_points * format.block_groups / BLOCK_PAIRS
