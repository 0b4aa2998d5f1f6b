"""The layer's forward and backward passes.

Of the rows, only the first product's are kept. With a row's weight s, its hidden values h, and p = dy @ down, the
gradient of s is the dot product of p and h, and that of h is s * p. So no expert's output is needed again.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.errors import UnsupportedError
from tilewright.operators import settings
from tilewright.operators.moe import products
from tilewright.operators.moe.gate import Gate
from tilewright.operators.moe.routing import Routing, route
from tilewright.operators.torch_internals import outside_autocast


def run(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate: Gate,
) -> Tensor:
    """For checked operands, with one axis of tokens."""
    routing = route(expert_ids, gate_up.shape[0])
    weights = expert_weights.to(torch.promote_types(x.dtype, torch.float32))
    operands = (x, gate_up, down, gate_up_bias, down_bias, weights)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands):
        return _Layer.apply(*operands, *routing, gate)
    hidden = products.project_gated(x, gate_up, gate_up_bias, routing, gate)
    return products.combine(hidden, down, down_bias, weights, routing)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        weights: Tensor,
        offsets: Tensor,
        slots: Tensor,
        rows: Tensor,
        gate: Gate,
    ) -> Tensor:
        routing = Routing(offsets, slots, rows)
        projected = products.project(x, gate_up, gate_up_bias, routing)
        ctx.gate, ctx.transposed = gate, (gate_up.stride(1) == 1, down.stride(1) == 1)
        ctx.options = None if torch.compiler.is_compiling() else settings.current().as_overrides
        kept_x = x if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept_x, gate_up, down, down_bias, weights, projected, offsets, slots, rows)
        return products.combine(gate.forward(projected), down, down_bias, weights, routing)

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.options is None:  # a traced product holds its own options
            return *_gradients(ctx, of_y), None, None, None, None
        if torch.is_grad_enabled():
            raise UnsupportedError("Expected only first derivatives of moe, but got create_graph=True.")
        with settings.overriding(ctx.options), outside_autocast():
            return *_gradients(ctx, of_y), None, None, None, None


def _gradients(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
    x, gate_up, down, down_bias, weights, projected, offsets, slots, rows = ctx.saved_tensors
    wants_x, wants_gate_up, wants_down, wants_gate_up_bias, wants_down_bias, wants_weights = ctx.needs_input_grad[:6]
    of_x = of_gate_up = of_down = of_gate_up_bias = of_down_bias = of_weights = None
    routing = Routing(offsets, slots, rows)
    # In another dtype than the forward pass's, or a compiler would merge the two gathers of x and keep their rows.
    tokens, factors = routing.tokens().int(), routing.by_row(weights)

    of_rows = of_y.index_select(0, tokens)
    unweighted = products.input_gradient(of_rows, down, routing)
    hidden, of_projected = ctx.gate.backward(projected, (factors * unweighted).to(projected.dtype))
    if wants_weights:
        of_weights = (unweighted.to(weights.dtype) * hidden).sum(1)[rows]
        if down_bias is not None:
            experts = torch.searchsorted(offsets, rows, right=True).clamp(max=offsets.shape[0] - 1)
            of_weights = of_weights + (of_y @ down_bias.to(of_y.dtype).mT).gather(1, experts)
        of_weights = routing.masked(of_weights)
    if wants_down:
        of_down = products.weight_gradient(of_rows, (factors * hidden).to(hidden.dtype), ctx.transposed[1], routing)
    if wants_down_bias:
        of_down_bias = products.bias_gradient(of_rows, factors, routing)
    del of_rows, unweighted, hidden  # before the next rows as large are made

    if wants_x:
        of_x = routing.summed(products.input_gradient(of_projected, gate_up, routing))
    if wants_gate_up:
        of_gate_up = products.weight_gradient(of_projected, x.index_select(0, tokens), ctx.transposed[0], routing)
    if wants_gate_up_bias:
        of_gate_up_bias = products.bias_gradient(of_projected, torch.ones_like(factors), routing)
    return of_x, of_gate_up, of_down, of_gate_up_bias, of_down_bias, of_weights
