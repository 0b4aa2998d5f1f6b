"""The weight's gradient between chunks.

In fp32 it would be as large as the bf16 logits of 2K rows, and bf16 would round it too coarsely. So a bf16 gradient's
own memory holds it as fp16, which has three more bits, with a power of two as the unit of each class. The unit comes
from `sum(|logit's gradient| * max|x|)` over the rows so far, which no element can exceed.
"""

import torch

from tilewright.operators.cross_entropy import products

Tensor = torch.Tensor

MOST_FP16_CARRIES = 12  # together they add about 5% to the error of the final rounding to bf16
FP16_CEILING = 2.0**15  # half of fp16's range, which leaves room for the roundings that a bound does not count
LEAST_UNIT = 2.0**-110  # terms that underflow in a bound cannot add up to the ceiling

_FP32_EXPONENT = 0x7F800000


def power_of_two_below(positive: Tensor) -> Tensor:
    return (positive.view(torch.int32) & _FP32_EXPONENT).view(torch.float32)


def empty_carry(weight: Tensor, carries: int) -> tuple[Tensor, Tensor]:
    """The values, with a row for each class even if there are none, and their units if they have any."""
    dtype = products.wide(weight.dtype)
    if carries == 0:
        return weight.new_empty(weight.shape[0], 0), weight.new_empty(0, dtype=dtype)
    if weight.dtype is torch.bfloat16 and carries <= MOST_FP16_CARRIES:
        return weight.new_empty(weight.shape), weight.new_empty(weight.shape[0], 1, dtype=dtype)
    return weight.new_empty(weight.shape, dtype=dtype), weight.new_empty(0, dtype=dtype)


class Carry:
    def __init__(self, values: Tensor, units: Tensor) -> None:
        self._is_scaled = units.numel() > 0
        self._values, self._units = values.view(torch.float16) if self._is_scaled else values, units
        self._is_empty, self._least_units = True, torch.full_like(units, LEAST_UNIT)

    def reach(self, x: Tensor) -> Tensor | None:
        """What each row's gradient counts for in the bound, if there is to be one."""
        return torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True, dtype=torch.float32) if self._is_scaled else None

    def add(self, gradient: Tensor, x: Tensor, bound: Tensor | None) -> None:
        so_far, self._is_empty = None if self._is_empty else self._values, False
        if bound is None:
            return products.of_weight(gradient, x, so_far, None, None, self._values)
        units = power_of_two_below(self._least_units.add_(bound[:, None], alpha=2 / FP16_CEILING))
        before = None if so_far is None else self._units
        products.of_weight(gradient, x, so_far, before, units.reciprocal(), self._values)
        self._units.copy_(units)


def finish(values: Tensor, units: Tensor, gradient: Tensor, x: Tensor, factor: Tensor, out: Tensor) -> None:
    """Adds the last chunk, whose rows are padded. `out` may be `values`."""
    gradient = gradient[:, : len(values)]
    if units.numel() > 0:
        return products.of_weight(gradient, x, values.view(torch.float16), units, factor, out)
    products.of_weight(gradient, x, values if values.numel() > 0 else None, None, factor, out)
