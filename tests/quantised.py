"""Quantised weights for tests, with scales of so few bits that every sum of a product is exact."""

import torch

from tilewright.kernels.formats.packing import Unpacked, pack, scale_dtype
from tilewright.kernels.weight_format import Encoding, WeightFormat

FORMATS = [
    WeightFormat.parse(text)
    for text in (
        *("int4", "int4-zp", "int4-g32", "int4-g32-zp", "int4-g64-zp", "int4-g128", "int4-g128-zp"),
        *("int8", "int8-zp", "int8-g64", "int8-g128-zp", "fp8", "fp8-g32", "fp8-g128", "mxfp4-g32", "nvfp4-g16"),
    )
]


def draw_weight(format, dtype, rows, k, generator):
    """`rows` is (N,), or (experts, N)."""

    def whole(end, *shape):
        return torch.randint(end, (*rows, *shape), generator=generator, dtype=torch.uint8)

    groups = -(-k // format.group_size) if format.group_size else 1
    codes, scales = whole(256, -(-k * format.bits // 8)), None
    if format.bits == 4 and k % 2:
        codes[..., -1] &= 15
    if format.encoding is Encoding.FP8:  # from 1 to 15, and either sign
        codes = codes & 0x9F | 0x40
    if format.encoding is Encoding.MXFP4:
        scales = 126 + whole(3, groups)
    elif format.group_size:
        scales = ((1 + whole(3, groups)) / 2).to(scale_dtype(format, dtype))
    zero_points = whole(2**format.bits, groups) if format.zero_points else None
    unit = 2.0 ** -(8 if format.encoding is Encoding.INT8 else 4)
    return Unpacked(codes, scales, zero_points, unit * 0.5 ** whole(3).float())


def draw_packed(problem, matrices, generator):
    """As B's slot holds it."""
    format, dtype = problem.weight_format, getattr(torch, problem.dtype.torch_name)
    weight = draw_weight(format, dtype, (matrices, problem.n), problem.k, generator)
    return pack(weight, format, dtype, problem.k).view(torch.int8).mT
