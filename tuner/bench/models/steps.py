"""A case as something to run: its inputs, what is compiled, and the same step in fp32."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch.nn import functional
from transformers import StaticCache

import tilewright.operators as ops
from tilewright.kernels.errors import SetupError, UnsupportedError
from tilewright.operators import settings
from tilewright.operators.native import build
from tilewright.tuner.bench.models.building import RandomWeights, build_model
from tilewright.tuner.bench.models.cases import Case, Kind
from tilewright.tuner.bench.models.ways import Setup, Way

STEPS_BETWEEN_REWINDS = 2  # a timed replay follows one that warms up
IMAGE_BATCH = 32

Outputs = Sequence[Any]  # tensors, or None for the gradient of a parameter that is not used


class Step(ABC):
    weights: RandomWeights

    @abstractmethod
    def prepared(self, setup: Setup) -> Callable[[], Outputs]:
        """It compiles when it is first called."""

    @abstractmethod
    def in_fp32(self) -> Outputs:
        """What the first step after `rewind` should give."""

    def rewind(self) -> None:  # noqa: B027
        """Undoes what the steps so far have changed."""


class Prefill(Step):
    """A forward pass over whole sequences. A decoder gives the last token's logits, as it does in `generate`."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.model = build_model(case, device)
        self.weights = RandomWeights(self.model.parameters())
        self.inputs = self._taken(use_cache=False) | self._samples(case.batch, case.length)

    def prepared(self, setup: Setup) -> Callable[[], Outputs]:
        if setup.way is Way.PATCH:
            ops.patch(self.model)
        elif setup.way is Way.ENABLE:
            if setup.is_eager:  # a program would have the native launch cache after its first seconds
                with suppress(SetupError):
                    build.load(settings.home())
            ops.enable()
        model = _compiled(self.model, setup)
        return lambda: self._run(model, self.inputs)

    def in_fp32(self) -> Outputs:
        return self._run(deepcopy(self.model).float(), _widened(self.inputs))

    @torch.no_grad()
    def _run(self, model: Any, inputs: dict[str, Any]) -> Outputs:
        return [model(**inputs, **self._taken(logits_to_keep=1))[0]]

    def _taken(self, **keywords: Any) -> dict[str, Any]:
        """Those that this architecture, in this release of transformers, has a parameter for."""
        names = inspect.signature(self.model.forward).parameters
        return {name: value for name, value in keywords.items() if name in names}

    def _samples(self, batch: int, length: int) -> dict[str, Any]:
        model, config = self.model, self.model.config
        if model.main_input_name == "pixel_values":
            size = getattr(config, "image_size", 224)
            shape = (IMAGE_BATCH, config.num_channels, *(size if isinstance(size, Sequence) else (size, size)))
            return {"pixel_values": torch.randn(shape, device=model.device, dtype=model.dtype)}
        if model.main_input_name != "input_ids":
            raise UnsupportedError(f"Expected a model of tokens or images, but it takes {model.main_input_name}.")
        # Models of RoBERTa's kind count positions from after the padding token.
        length -= getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
        tokens = torch.randint(config.get_text_config().vocab_size, (batch, length), device=model.device)
        return dict.fromkeys(["input_ids", "decoder_input_ids"][: 1 + config.is_encoder_decoder], tokens)


class Decode(Prefill):
    """One more token of each sequence, with a static cache that is nearly full."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        if not self.model.can_generate() or self.model.config.is_encoder_decoder:
            raise UnsupportedError(f"{type(self.model).__name__} is no decoder, so it has no decode step.")
        tokens, seen = self.inputs["input_ids"], case.length - STEPS_BETWEEN_REWINDS
        self._cache = StaticCache(self.model.config, max_cache_len=case.length)
        cached = {"past_key_values": self._cache, "use_cache": True}
        self._run(self.model, {"input_ids": tokens[:, :seen], **cached})
        self._filled = deepcopy(self._cache)
        position = torch.tensor([seen], device=device)
        positions = self._taken(position_ids=position.repeat(case.batch, 1), cache_position=position)
        self.inputs = {"input_ids": tokens[:, seen : seen + 1].contiguous(), **cached, **positions}

    def in_fp32(self) -> Outputs:
        cache = deepcopy(self._filled)
        for layer in cache.layers:
            vars(layer).update(_widened(vars(layer)))
        return self._run(deepcopy(self.model).float(), self.inputs | {"past_key_values": cache})

    def rewind(self) -> None:
        for layer, filled in zip(self._cache.layers, self._filled.layers, strict=True):
            _restore(vars(layer), vars(filled))


class Training(Prefill):
    """The forward and backward passes, with no optimiser. A model with no loss on tokens gets a random gradient."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self._of_output = None
        if self.model.get_output_embeddings() is not None and self._taken(labels=None):
            self.inputs["labels"] = self.inputs["input_ids"].clone()
        else:
            self._of_output = torch.randn_like(super()._run(self.model, self.inputs)[0])

    def _run(self, model: Any, inputs: dict[str, Any]) -> Outputs:
        output, parameters = model(**inputs)[0], [each for each in model.parameters() if each.requires_grad]
        of_output = None if self._of_output is None else self._of_output.to(output.dtype)
        return torch.autograd.grad(output, parameters, of_output, allow_unused=True)


class Loss(Step):
    """A language model's head and loss, forward and backward. Our side is `ops.linear_cross_entropy`, uncompiled."""

    def __init__(self, case: Case, device: torch.device) -> None:
        rows, classes, width = case.batch * case.length, case.config["vocab_size"], case.config["hidden_size"]
        x, weight = (torch.randn(count, width, device=device, dtype=torch.bfloat16) for count in (rows, classes))
        self._operands = x.requires_grad_(), weight.mul_(width**-0.5).requires_grad_()
        self.weights = RandomWeights(self._operands)
        self._target = torch.randint(classes, (rows,), device=device)

    def prepared(self, setup: Setup) -> Callable[[], Outputs]:
        loss = ops.linear_cross_entropy if setup.way else _compiled(_loss, setup)
        return lambda: torch.autograd.grad(loss(*self._operands, self._target), self._operands)

    def in_fp32(self) -> Outputs:
        x, weight = (each.detach().float().requires_grad_() for each in self._operands)
        return torch.autograd.grad(_loss(x, weight, self._target), (x, weight))


STEPS: dict[Kind, Callable[[Case, torch.device], Step]] = {
    Kind.DECODE: Decode,
    Kind.PREFILL: Prefill,
    Kind.TRAINING: Training,
    Kind.LOSS: Loss,
}


def _compiled(function: Any, setup: Setup) -> Any:
    return torch.compile(function, backend=setup.backend, dynamic=False) if setup.backend else function


def _loss(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def _widened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _widened(each) for name, each in value.items()}
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.float()
    return torch.float32 if value is torch.bfloat16 else value


def _restore(state: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Tensors keep their addresses, which a CUDA graph holds."""
    for name, value in saved.items():
        if isinstance(value, torch.Tensor):
            state[name].copy_(value)
        elif isinstance(value, dict):
            _restore(state[name], value)
        elif isinstance(value, int):
            state[name] = value
