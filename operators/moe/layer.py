"""The layer's forward and backward passes, on real tensors or on the meta device.

Of the rows, only the first product's are kept. With a row's weight s, its hidden values h, and p = dy @ down, the
gradient of s is the dot product of p and h, and that of h is s * p. So no expert's output is needed again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.operators.gather import sum_rows
from tilewright.operators.moe import products
from tilewright.operators.moe.gate import Gate
from tilewright.operators.moe.routing import Routing, route


class Operands(NamedTuple):
    """Checked, and with one axis of tokens. All but the last may have gradients."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    expert_weights: Tensor
    expert_ids: Tensor


def forward(given: Operands, gate: Gate, keeps: bool) -> list[Tensor]:
    """The result, and if it `keeps` them for `backward`, the routing and each row's gate and up values."""
    routing = route(given.expert_ids, given.gate_up.shape[0])
    hidden, *kept = products.project(given.x, given.gate_up, given.gate_up_bias, routing, gate, keeps)
    outputs = products.multiply(hidden, given.down.mT, routing, bias=given.down_bias)
    y = sum_rows(outputs, routing.rows, given.expert_weights)
    return [y, *routing, *kept] if keeps else [y]


def backward(of_y: Tensor, given: Operands, kept: list[Tensor], gate: Gate, wanted: Sequence[bool]) -> list[Tensor]:
    """The gradients that are wanted, in the order of the operands."""
    x, gate_up, down, _, down_bias, expert_weights, expert_ids = given
    routing, of_y, names = Routing(*kept[:3]), of_y.contiguous(), dict(zip(Operands._fields, wanted, strict=False))
    weights = routing.by_row(expert_weights.to(torch.promote_types(x.dtype, torch.float32)))
    of_projected, weighted, of_weights = products.through_gate(of_y, down, kept[3:], weights, routing, gate)
    found = {}
    if names["down"]:
        found["down"] = products.sum_by_expert(of_y, weighted, routing, 0, is_transposed(down))
    del weighted  # before the next rows are made
    if names["down_bias"]:
        found["down_bias"] = products.bias_gradient(of_y, weights, routing, by_token=True)
    if names["expert_weights"]:
        of_weights = routing.by_slot(of_weights)
        if down_bias is not None:
            experts = expert_ids.long().clamp(0, len(down_bias) - 1)
            of_weights = of_weights + products.by_every_bias(of_y, down_bias).gather(1, experts)
        found["expert_weights"] = of_weights.where(routing.rows >= 0, 0)
    if names["x"]:
        found["x"] = sum_rows(products.multiply(of_projected, gate_up, routing), routing.rows)
    if names["gate_up"]:
        found["gate_up"] = products.sum_by_expert(of_projected, x, routing, 1, is_transposed(gate_up))
    if names["gate_up_bias"]:
        found["gate_up_bias"] = products.bias_gradient(of_projected, torch.ones_like(weights), routing, by_token=False)
    return [found[name].to(getattr(given, name).dtype) for name in Operands._fields if name in found]


def is_transposed(weight: Tensor) -> bool:
    """Its gradient is then too."""
    return weight.stride(1) == 1
