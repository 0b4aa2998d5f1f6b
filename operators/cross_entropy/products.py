"""The products of one chunk of rows, with their epilogues.

Where no kernel of ours takes these, torch keeps an fp32 tensor for each step, so they go a block of classes at a time.
"""

from enum import Enum
from functools import lru_cache, reduce
from math import inf
from typing import Any

import torch

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.keywords import split_keywords
from tilewright.kernels.epilogue import math
from tilewright.kernels.epilogue.function import epilogue
from tilewright.kernels.epilogue.operations import MAX_INDEX
from tilewright.kernels.family import best_family
from tilewright.kernels.gpu import Gpu
from tilewright.operators import custom_op, devices, prepare
from tilewright.operators.tensors import check, describe, problem_of

Tensor = torch.Tensor

CLASS_ALIGNMENT = 64  # of a block's start and of a chunk's pitch, since an odd one would keep it from TMA
TORCH_BLOCKS = 32
LEAST_BLOCK_ELEMENTS = 1 << 17

_JOINS: tuple[Any, ...] = torch.logaddexp, torch.add  # of two blocks' results


class Format(Enum):
    """A dtype as an epilogue's compile-time constant."""

    FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@epilogue
def _logits(acc: Any, bias: Any, target: Any, class_weight: Any, smooths: bool, narrow: Format, sums: Format) -> Any:
    # The sums are of the rounded logits, or else a row's probabilities would not add up to 1.
    logit = (acc if bias is None else acc + bias).to(narrow.value)
    results = [math.row_logsumexp(math.where(math.column_index(acc) == target, -inf, logit))]
    if smooths:
        results.append(math.row_sum(logit if class_weight is None else logit * class_weight))
    return logit, *[result.to(sums.value) for result in results]


def logits(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    smooths: bool,
    out: Tensor,
) -> list[Tensor]:
    """Returns each row's log-sum-exp without its target and, if it `smooths`, the row's weighted sum."""
    found, dtype = [], wide(x.dtype)
    if x.dtype is dtype:
        return _wide_logits(x, weight, bias, target, class_weight, smooths, out)
    for block in _blocks(out):
        found.append([x.new_empty(len(x), 1, dtype=dtype) for _ in range(1 + smooths)])
        inputs = {"bias": _part(bias, block), "class_weight": _part(class_weight if smooths else None, block)}
        function = _logits(target=_within(target, block), smooths=smooths, **inputs, **_formats(x.dtype))
        _gemm(x, weight[block].T, function, out[:, block], *found[-1])
    return _joined(found)


def _wide_logits(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    smooths: bool,
    out: Tensor,
) -> list[Tensor]:
    """A log-sum-exp has no more digits than these logits, so each row's maximum is first taken off them."""
    for block in _blocks(out):
        added = _carried(carry=_part(bias, block), unit=None, factor=None, stored=Format(x.dtype))
        _gemm(x, weight[block].T, added, out[:, block])
    out.sub_(out.amax(1, keepdim=True))
    found = []
    for block in torch_blocks(*out.shape):
        inputs = {"target": _within(target, block), "class_weight": _part(class_weight, block), "smooths": smooths}
        found.append(_logits(out[:, block], bias=None, **inputs, **_formats(x.dtype))[1:])
    return _joined(found)


def _joined(found: list[Any]) -> list[Tensor]:
    return [reduce(join, parts) for join, parts in zip(_JOINS, zip(*found, strict=True), strict=False)]


@epilogue
def _carried(acc: Any, carry: Any, unit: Any, factor: Any, stored: Format) -> Any:
    total = acc if carry is None else acc + (carry if unit is None else carry * unit)
    return (total if factor is None else total * factor).to(stored.value)  # so that torch too rounds only here


def of_input(gradient: Tensor, weight: Tensor) -> Tensor:
    out = weight.new_empty(len(gradient), weight.shape[1], dtype=wide(weight.dtype))
    for block in _blocks(gradient):
        added = _carried(carry=out if block.start else None, unit=None, factor=None, stored=Format(out.dtype))
        _gemm(gradient[:, block], weight[block], added, out)
    return out


def of_weight(
    gradient: Tensor, x: Tensor, carry: Tensor | None, unit: Tensor | None, factor: Tensor | None, out: Tensor
) -> None:
    """`out = (gradient.T @ x + carry * unit) * factor`, rounded once. `out` may be the carry's memory."""
    for block in _blocks(gradient):
        inputs = {"carry": _part(carry, block), "unit": _part(unit, block), "factor": _part(factor, block)}
        _gemm(gradient[:, block].T, x, _carried(**inputs, stored=Format(out.dtype)), out[block])


def torch_blocks(rows: int, classes: int) -> list[slice]:
    """Of classes, so that torch's fp32 temporaries are a small part of a chunk."""
    least = max(classes // TORCH_BLOCKS, LEAST_BLOCK_ELEMENTS // rows, 1)
    return _cut(classes, min(round_up(least, CLASS_ALIGNMENT), MAX_INDEX))


def _blocks(chunk: Tensor) -> list[slice]:
    index = devices.gpu_index(chunk.device)
    if chunk.is_meta or (index is not None and _has_kernels(devices.describe(index), chunk.dtype)):
        return _cut(chunk.shape[1], MAX_INDEX)
    return torch_blocks(*chunk.shape)


def _cut(classes: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, classes)) for start in range(0, classes, width)]


@lru_cache
def _has_kernels(gpu: Gpu, dtype: torch.dtype) -> bool:
    square = torch.empty(CLASS_ALIGNMENT, CLASS_ALIGNMENT, dtype=dtype, device="meta")
    args = _described(
        square, square.T, _logits(bias=None, target=0, class_weight=None, smooths=False, **_formats(dtype))
    )
    return best_family(problem_of(args, check(args)).problem, gpu) is not None


def _formats(dtype: torch.dtype) -> dict[str, Format]:
    return {"narrow": Format(dtype), "sums": Format(wide(dtype))}


def _part(by_class: Tensor | None, block: slice) -> Tensor | None:
    return by_class if by_class is None or by_class.dim() == 0 else by_class[block]


def _within(target: Tensor, block: slice) -> Tensor:
    return target - block.start if block.start else target


def _described(a: Tensor, b: Tensor, function: Any, out: Any = None) -> GemmArgs:
    return describe(*split_keywords(a, b, epilogue=function, out=out))


def _gemm(a: Tensor, b: Tensor, function: Any, *out: Tensor) -> None:
    """As `ops.gemm`, from inside a registered operator: nothing else is to see it but the tuner's recorder."""
    args = _described(a, b, function, out if len(out) > 1 else out[0])
    if not a.is_meta:
        prepare.run(args)
    custom_op.show_observers(args)
