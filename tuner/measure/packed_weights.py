"""A quantised weight for measuring: random, and also as the plain 16-bit weight that torch multiplies by instead."""

from dataclasses import replace
from typing import Any

import torch

from tilewright.kernels.formats.packing import Unpacked, dequantize, pack, scale_dtype, values_of_slot
from tilewright.kernels.operands import b_owners
from tilewright.kernels.problem import Problem
from tilewright.kernels.weight_format import Encoding
from tilewright.operators.tensors import torch_dtype

_E8M0_ONE = 127
_CODE_DEVIATION = 1 / 6  # of an integer code, as a share of its range
_FP8_DEVIATION = 64.0


def draw_packed(problem: Problem, deviation: float, generator: torch.Generator) -> torch.Tensor:
    """One matrix's bytes. Its values are about normal, as a model's are, since the card's power depends on them."""
    assert problem.weight_format
    format, dtype, n, k = problem.weight_format, torch_dtype(problem.dtype), problem.n, problem.k
    groups, middle = -(-k // format.group_size) if format.group_size else 1, 2 ** (format.bits - 1)

    def normal(cols: int, mean: float, spread: float) -> torch.Tensor:
        return torch.empty(n, cols, dtype=dtype, device=generator.device).normal_(mean, spread, generator=generator)

    def whole(cols: int, spread: float) -> torch.Tensor:
        return normal(cols, middle, spread).round_().clamp_(0, 2 * middle - 1).to(torch.uint8)

    cols, spread = -(-k * format.bits // 8), 2 * middle * _CODE_DEVIATION
    if format.encoding is Encoding.FP8:
        codes = normal(k, 0, _FP8_DEVIATION).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = whole(cols, spread) | whole(cols, spread) << 4 if format.bits == 4 else whole(cols, spread)
    mean, spread = (_E8M0_ONE, 0.5) if format.encoding is Encoding.MXFP4 else (1, 0.125)
    scales = normal(groups, mean, spread).to(scale_dtype(format, dtype)) if format.group_size else None
    weight = Unpacked(codes, scales, whole(groups, 1) if format.zero_points else None)
    first_row = dequantize(Unpacked._make(None if each is None else each[:1] for each in weight), format, dtype, k)
    row_scales = (deviation / first_row.square().mean().sqrt().clamp(min=1)).expand(n)
    return pack(weight._replace(row_scales=row_scales), format, dtype, k).view(torch.int8)


def unquantised(problem: Problem, slots: dict[str, Any]) -> tuple[Problem, dict[str, Any]]:
    """The same product with a plain weight. Any other problem stays as it is."""
    if not problem.weight_format:
        return problem, slots
    dtype, owners = torch_dtype(problem.dtype), b_owners(problem).items()
    plain = replace(problem, weight_format=None, b_aligned=problem.a_aligned)
    return plain, slots | {slot: values_of_slot(own, slots[slot]).to(dtype) for slot, own in owners}
