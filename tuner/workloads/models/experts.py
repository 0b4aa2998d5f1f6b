"""The problems of a layer of experts, found by running `ops.moe` on the meta device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tilewright.operators as ops
from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import SCALE_BLOCK, Problem
from tilewright.operators import counters
from tilewright.operators.quantized.held import Held
from tilewright.operators.tensors import torch_dtype
from tilewright.operators.torch_internals import TorchDispatchMode
from tilewright.tuner.workloads.models.layer import Layer, Quantization


class _Passing(TorchDispatchMode):
    """Under any mode a product takes the custom op, which shows its problem."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operator(*args, **kwargs or {})


def problems_of(first: Layer, second: Layer, tokens: int, dtype: DType, trains: bool) -> Iterator[tuple[str, Problem]]:
    """Each with the group of the weight that it belongs to. They are those of a training step, or of a forward pass."""
    assert first.gate
    like: dict[str, Any] = {"dtype": torch_dtype(DType.FP32 if first.in_fp32 else dtype), "device": "meta"}
    x, weights = (torch.empty(tokens, width, **like) for width in (first.k, first.experts_per_token))
    gate_up, down = _weight(first, like), _weight(second, like)
    biases: dict[str, Any] = {
        f"{it.role}_bias": torch.empty(it.experts, it.n, **like) for it in (first, second) if first.gate.biased
    }
    activation = first.gate.activation
    gate: dict[str, Any] = {"activation": activation if isinstance(activation, str) else ops.ClampedSwiglu(*activation)}
    gate |= {"interleaved": first.gate.interleaved}
    operands = x, gate_up, down, weights, *biases.values()
    leaves = [each.requires_grad_(trains) for each in operands if type(each) is Tensor]
    forward: list[Problem] = []
    gradients: list[Problem] = []
    with torch.set_grad_enabled(trains), _Passing():
        with counters.observing(forward.append):
            y = ops.moe(x, gate_up, down, weights.long(), weights, **biases | gate)
        if trains:
            with counters.observing(gradients.append):
                torch.autograd.grad(y, leaves, torch.empty_like(y))
    yield from ((first.group, each) for each in forward[:-1])
    yield from ((second.group, each) for each in forward[-1:])
    for each in gradients:
        yield (first if first.n * first.k in (each.n * each.k, each.m * each.n) else second).group, each


def _weight(layer: Layer, like: dict[str, Any]) -> Tensor:
    stored = torch.empty(layer.experts, *(layer.n, layer.k)[:: 1 if layer.k_major else -1], **like)
    weight, format = stored if layer.k_major else stored.mT, layer.quantization
    if isinstance(format, Quantization):
        return ops.quantize(weight, "fp8", group_size=SCALE_BLOCK * (format.scales == "block"), activations="fp8")
    if not format:
        return weight
    packed = ops.quantize(weight, format.encoding, group_size=format.group_size, zero_points=format.zero_points)
    if not (layer.is_reordered and format.group_size):
        return packed
    order = torch.empty(layer.experts, layer.k, dtype=torch.int32, device="meta")
    return ops.QuantizedWeight(*Held.of(replace(packed._held.plain(order.device), order=order), packed.dtype))
