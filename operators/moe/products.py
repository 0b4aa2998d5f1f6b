"""The layer's products. Hopper's kernels take the gate into their epilogues, and elsewhere torch applies it."""

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.arguments.keywords import split_keywords
from tilewright.kernels.problem import ALIGNMENT_BYTES, SCALE_BLOCK
from tilewright.operators import call, counters, custom_op, devices
from tilewright.operators.moe import epilogues
from tilewright.operators.moe.gate import CLAMPED, Gate, hidden
from tilewright.operators.moe.routing import Routing
from tilewright.operators.quantized.product import launched_calls
from tilewright.operators.quantized.weight import QuantizedWeight
from tilewright.operators.tensors import describe


def project(x: Tensor, gate_up: Tensor, bias: Tensor | None, routing: Routing, gate: Gate, keeps: bool) -> list[Tensor]:
    """Each row's hidden values, and if it `keeps` them, its gate and up values too."""
    outs = [x.new_empty(len(routing.tokens), gate_up.shape[1] // 2) for _ in range(3 if keeps else 1)]
    # Halves that cut a block of a quantised weight, or that each had an order, would be dequantised copies.
    has_halves = not isinstance(gate_up, QuantizedWeight) or (
        gate_up.shape[1] % (2 * SCALE_BLOCK) == 0 and not gate_up.is_reordered
    )
    how: dict[str, Any]
    if not _fuses_gate(x) or not (gate.interleaved or has_halves):
        both = _split(multiply(x, gate_up.mT, routing, bias=bias, gather_a=routing.tokens), gate)
        for out, values in zip(
            outs, (hidden(_widened(both[0]), _widened(both[1]), **gate.settings), *both), strict=False
        ):
            out.copy_(values)
        return outs
    if gate.interleaved:
        fused = epilogues.of_interleaved(keeps=keeps, is_fp16=x.dtype is torch.float16, **gate.settings)
        how = {"bias": bias, "epilogue": fused}
    elif bias is None and not keeps and gate.activation != CLAMPED:
        how = {"gated": True, "activation": gate.activation}
    else:
        biases = {} if bias is None else dict(zip(("gate_bias", "up_bias"), bias[:, None].chunk(2, 2), strict=True))
        how = {"gated": True, "epilogue": epilogues.of_halves(keeps=keeps, **biases, **gate.settings)}
    _run(x, gate_up.mT, routing, gather_a=routing.tokens, out=outs, **how)
    return outs


def through_gate(
    of_y: Tensor, down: Tensor, kept: list[Tensor], weights: Tensor, routing: Routing, gate: Gate
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the first product's gradient, the weighted hidden values, and its weight's gradient."""
    rows, inner = kept[0].shape
    of_projected, weighted = of_y.new_empty(rows, 2 * inner), of_y.new_empty(rows, inner)
    outs = *_split(of_projected, gate), weighted, weights.new_empty(rows, 1)
    backward = epilogues.backward(weight=weights, **gate.settings)
    if _fuses_gate(of_y):
        _run(of_y, down, routing, gather_a=routing.tokens, epilogue=backward(gate=kept[0], up=kept[1]), out=outs)
    else:
        unweighted = _widened(multiply(of_y, down, routing, gather_a=routing.tokens))
        for out, values in zip(outs, backward(unweighted, gate=_widened(kept[0]), up=_widened(kept[1])), strict=True):
            out.copy_(values)
    return of_projected, weighted, outs[-1]


def multiply(rows: Tensor, b: Tensor, routing: Routing, **like_gemm: Any) -> Tensor:
    """Each row by its expert's b. The rows of no expert are left unwritten."""
    out = rows.new_empty(len(routing.tokens), b.shape[2])
    _run(rows, b, routing, out=out, **like_gemm)
    return out


def sum_by_expert(
    left: Tensor, right: Tensor, routing: Routing, by_token: int | None, transposed: bool = False
) -> Tensor:
    """`left[rows].T @ right[rows]` for each expert's rows. The operand at place `by_token` has one for each token.

    A gradient that is laid out as its `transposed` weight is needs no copy.
    """
    if transposed:
        return sum_by_expert(right, left, routing, None if by_token is None else 1 - by_token).mT
    out = left.new_empty(len(routing.offsets), left.shape[1], right.shape[1])
    _run(left.mT, right, routing, out=out, **{} if by_token is None else {f"gather_{'ab'[by_token]}": routing.tokens})
    return out


def bias_gradient(of_outputs: Tensor, factors: Tensor, routing: Routing, by_token: bool) -> Tensor:
    """The sum of each expert's rows, each times its factor. As a product it needs no atomics."""
    aligned = factors.to(of_outputs.dtype).repeat(1, ALIGNMENT_BYTES // of_outputs.dtype.itemsize)
    return sum_by_expert(of_outputs, aligned, routing, 0 if by_token else None)[..., 0].contiguous()


def by_every_bias(of_y: Tensor, bias: Tensor) -> Tensor:
    """The dot product of each token's gradient with each expert's bias."""
    out = of_y.new_empty(len(of_y), len(bias))
    _run(of_y, bias.to(of_y.dtype).mT, None, out=out)
    return out


def _run(a: Tensor, b: Tensor, routing: Routing | None, **like_gemm: Any) -> None:
    call_key, values = split_keywords(a, b, offsets=routing.offsets if routing else None, **like_gemm)
    for args in launched_calls(describe(call_key, values)) if counters.observers else ():
        custom_op.show_observers(args)
    if not a.is_meta:
        call.run(call_key, values)


def _fuses_gate(x: Tensor) -> bool:
    """Off a GPU it poses a Hopper card's problems, so that they can be recorded."""
    index = devices.gpu_index(x.device)
    return x.dtype.itemsize == 2 and (index is None or devices.describe(index).is_hopper)


def _split(projected: Tensor, gate: Gate) -> tuple[Tensor, ...]:
    return (projected[:, ::2], projected[:, 1::2]) if gate.interleaved else projected.chunk(2, 1)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
