"""The decoder of int4 and int8."""

from tilewright.kernels.dtypes import DType
from tilewright.kernels.formats.decoder import Decoder, format_of
from tilewright.kernels.signature import Signature


class IntegerDecoder(Decoder):
    @classmethod
    def instructions(cls, signature: Signature) -> float:
        format = format_of(signature)
        in_two_parts = format.bits == 8 and signature.dtype is DType.BF16
        shifts = 1 - format.bits / 16
        return shifts + 2 + in_two_parts * (1 + format.zero_points) + (format.group_size > 0)
