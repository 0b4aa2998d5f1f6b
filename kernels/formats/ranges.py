"""The powers of two by which a decoded code differs from its value, and the scales that the kernel can thus take."""

import math

from tilewright.kernels.dtypes import DType
from tilewright.kernels.weight_format import Encoding, WeightFormat

EXPONENT_BIASES = {DType.BF16: 127, DType.FP16: 15, DType.E4M3: 7}
E2M1_BIAS = 1
BF16_HEADROOM = 32
BF16_LAST_BIT = 133  # of a subnormal: it is worth 2 to the minus this


def code_exponent(format: WeightFormat, dtype: DType) -> int:
    """A code's bits in their places in `dtype` are its value divided by 2 to this power."""
    if format.is_integer:
        return BF16_LAST_BIT if dtype is DType.BF16 else 0
    return EXPONENT_BIASES[dtype] - (EXPONENT_BIASES[DType.E4M3] if format.encoding is Encoding.FP8 else E2M1_BIAS)


def folds_exponent(format: WeightFormat, dtype: DType) -> bool:
    """Whether a group's scale takes that power in, which saves a multiplication. fp16 has no room for FP4's."""
    return format.group_size > 0 and not format.zero_points and (dtype is DType.BF16 or format.encoding is Encoding.FP8)


def deferred_exponent(format: WeightFormat, dtype: DType) -> int:
    """The part of the power that the accumulators get instead, so that such a scale does not overflow."""
    return BF16_HEADROOM if dtype is DType.BF16 and (format.is_integer or folds_exponent(format, dtype)) else 0


def scale_limit(format: WeightFormat, dtype: DType) -> float:
    """A group's scale must be smaller than this."""
    folded = code_exponent(format, dtype) - deferred_exponent(format, dtype) if folds_exponent(format, dtype) else 0
    return math.ldexp(2, EXPONENT_BIASES[dtype] - folded)
