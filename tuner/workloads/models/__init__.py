"""The linear layers of a model, from its Hugging Face `config.json`.

A worker process builds the model on the meta device (`building`) and lists its layers (`inspection`). Those are then
split over ranks and joined (`serving`), and become calls (`layer`).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.models.layer import Layer
from tilewright.tuner.workloads.models.serving import joined, sharded
from tilewright.tuner.workloads.models.worker import layers_of
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.spelling import parse_dtype
from tilewright.tuner.workloads.workload import Workload


def is_model_config(document: Any) -> bool:
    return isinstance(document, dict) and bool({"model_type", "architectures", "hidden_size"} & document.keys())


def read_model(config: dict[str, Any], settings: ReadSettings) -> Workload:
    _check(settings)  # before the seconds that the model takes to build
    parts = (config["text_config"], config) if isinstance(config.get("text_config"), dict) else (config,)
    named = (part.get(name) for part in parts for name in ("dtype", "torch_dtype"))
    dtype = settings.dtype or parse_dtype(str(next(filter(None, named), DType.BF16)))
    layers, notes = layers_of(config, quantized=settings.dtype is None, as_run=settings.transformers)
    workload = read_layers(layers, replace(settings, dtype=dtype))
    for sentence in notes:
        workload.note(sentence)
    return workload


def read_layers(layers: Sequence[Layer], settings: ReadSettings) -> Workload:
    """One pass for each token count and tensor-parallel size, on one rank, grouped by the layer's name."""
    _check(settings)
    workload = Workload()
    for tp in dict.fromkeys(settings.tp):
        local = sharded(layers, tp, workload.note)
        local = joined(local) if settings.fused and not settings.transformers else local
        counts = Counter(replace(layer, block="") for layer in sorted(local, key=Layer.order))
        for tokens, (layer, count) in product(dict.fromkeys(settings.tokens), counts.items()):
            for call in layer.calls(tokens, settings.dtype or DType.BF16)[: 3 if settings.backward else 1]:
                workload.add_call(call, count, layer.group)
    return workload


def _check(settings: ReadSettings) -> None:
    if not settings.tokens or min(settings.tokens) < 1 or min(settings.tp, default=0) < 1:
        raise ArgumentError(
            "Expected token counts and ranks of 1 or more for a model, such as --tokens 1,16,4096 --tp 1."
        )
