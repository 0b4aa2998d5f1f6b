"""A few layers of a config's model, with random weights that can leave the card and come back."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tilewright.tuner.bench.models.cases import Case
from tilewright.tuner.workloads.models.building import build
from tilewright.tuner.workloads.models.worker import COUNTS_LAYERS

CONSTANTS_SPREAD = 0.1  # norms' weights of 1 and biases of 0 would hide a fusion that lost them


def build_model(case: Case, device: torch.device) -> PreTrainedModel:
    """In bf16, with transformers' default attention. Dropout is off, so that results can be compared."""
    outline = build(case.config, note=lambda sentence: None)
    _cut(outline.config, case.layers)
    with device:
        model = type(outline)._from_config(outline.config, dtype=torch.bfloat16, attn_implementation=None)
    return model.eval()


def _cut(config: PreTrainedConfig, layers: int) -> None:
    """Keeps each stack's first layers, and their entries in the lists that have one for each layer."""
    fields = dict(vars(config))
    depths = {name: value for name, value in fields.items() if COUNTS_LAYERS.fullmatch(name) and type(value) is int}
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            _cut(value, layers)
        elif name in depths:
            setattr(config, name, min(value, layers))
        elif isinstance(value, list) and "layer" in name and len(value) in depths.values():
            setattr(config, name, value[:layers])


class RandomWeights:
    """Each has the mean and spread that it was initialised with, and the same values after every `fill`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._entries: list[tuple[torch.Tensor, int, Any, Any]] = []
        for tensor in (each.detach() for each in tensors if each.is_floating_point()):
            spread, mean = map(float, torch.std_mean(tensor, correction=0))
            self._entries.append((tensor, tensor.untyped_storage().nbytes(), mean, spread or CONSTANTS_SPREAD))
        self.fill()

    def fill(self) -> None:
        torch.manual_seed(0)
        for tensor, size, mean, spread in self._entries:
            tensor.untyped_storage().resize_(size)
            tensor.normal_(mean, spread)

    def release(self) -> None:
        """The tensors stay the objects that the compiled code knows."""
        for tensor, *_ in self._entries:
            tensor.untyped_storage().resize_(0)
