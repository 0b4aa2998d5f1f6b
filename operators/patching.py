"""Routing a model's linear layers through our kernels, and back."""

from dataclasses import dataclass
from types import MethodType
from typing import Any, Self

import torch
from torch import nn

from tilewright.kernels.errors import ArgumentTypeError
from tilewright.operators.api import gemm, linear


@dataclass(frozen=True, slots=True)
class Patch:
    """The layers that one call of `patch` changed. Leaving a `with` block on it undoes it."""

    layers: dict[str, nn.Module]  # by their names in the model

    def undo(self) -> None:
        for layer in self.layers.values():
            if getattr(vars(layer).get("forward"), "__func__", None) in (_linear_forward, _conv1d_forward):
                del layer.forward

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<patch of {len(self.layers)} layers>"


def patch(model: nn.Module) -> Patch:
    """Routes each `nn.Linear` and transformers' `Conv1D` through our kernels. Parameters, types and hooks all stay.

    A layer whose `forward` is not its class's own, such as a quantised one, is left alone.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"Expected a torch.nn.Module to patch, but got {type(model).__name__}.")
    layers = {}
    for name, layer in model.named_modules():
        if "forward" not in vars(layer) and (forward := _replacement(type(layer).forward)):
            layer.forward = MethodType(forward, layer)
            layers[name] = layer
    return Patch(layers)


def _replacement(forward: Any) -> Any:
    if forward is nn.Linear.forward:
        return _linear_forward
    origin = (getattr(forward, "__module__", None), getattr(forward, "__qualname__", None))
    return _conv1d_forward if origin == ("transformers.pytorch_utils", "Conv1D.forward") else None


def _linear_forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    return linear(input, self.weight, self.bias)


def _conv1d_forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    return gemm(x, self.weight, bias=self.bias)


# A method is pickled by its name, so a pickled model loads unpatched.
_linear_forward.__name__ = _conv1d_forward.__name__ = "forward"
