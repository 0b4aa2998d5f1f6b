"""What lies between an expert's two products, and its derivative, on torch's operators."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

# Each activation, and its backward pass as a function of the gradient and the input.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "relu": (functional.relu, lambda gradient, x: aten.threshold_backward(gradient, x, 0)),
    "gelu": (functional.gelu, aten.gelu_backward),
    "gelu_tanh": (
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda gradient, x: aten.gelu_backward(gradient, x, approximate="tanh"),
    ),
    "silu": (functional.silu, aten.silu_backward),
}


class ClampedSwiglu(NamedTuple):
    """gpt-oss's gate: `g * sigmoid(alpha * g) * (u + 1)`, with g at most `limit`, and u within `limit` of 0."""

    alpha: float = 1.702
    limit: float = 7.0


class Gate(NamedTuple):
    activation: str | ClampedSwiglu
    interleaved: bool

    def forward(self, projected: Tensor) -> Tensor:
        gate, up = self._factors(*self._split(projected))
        return gate * up

    def backward(self, projected: Tensor, of_hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The forward pass's result again, and the gradient of `projected`."""
        gate, up = self._split(projected)
        gate_factor, up_factor = self._factors(gate, up)
        of_gate, of_up = of_hidden * up_factor, of_hidden * gate_factor
        if isinstance(self.activation, str):
            of_gate = ACTIVATIONS[self.activation][1](of_gate, gate)
        else:
            alpha, limit = self.activation
            of_gate = aten.silu_backward(of_gate, alpha * gate).where(gate <= limit, 0)
            of_up = of_up.where(up.abs() <= limit, 0)
        return gate_factor * up_factor, torch.stack([of_gate, of_up], 2 if self.interleaved else 1).flatten(1)

    def _split(self, projected: Tensor) -> tuple[Tensor, ...]:
        return (projected[:, ::2], projected[:, 1::2]) if self.interleaved else projected.chunk(2, 1)

    def _factors(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.activation, str):
            return ACTIVATIONS[self.activation][0](gate), up
        alpha, limit = self.activation
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate), up.clamp(-limit, limit) + 1
