"""The linear layers of a model, from its Hugging Face `config.json`.

A worker process builds the model on the meta device (`building`) and lists its layers (`inspection`). Those are then
split over ranks and joined (`serving`), and become calls (`layer`), or the problems of `ops.moe` (`experts`).
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Problem
from tilewright.tuner.workloads.calls import problem_of
from tilewright.tuner.workloads.entry import Entry
from tilewright.tuner.workloads.models.layer import Layer
from tilewright.tuner.workloads.models.serving import joined, sharded
from tilewright.tuner.workloads.models.worker import layers_of
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.spelling import parse_dtype
from tilewright.tuner.workloads.workload import Workload

_DTYPES_OF_MOE = (DType.BF16, DType.FP16, DType.FP32, DType.FP64)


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
        counts = Counter(_units(sorted(local, key=Layer.order), settings))
        for tokens, (unit, count) in product(dict.fromkeys(settings.tokens), counts.items()):
            _add(workload, unit, tokens, count, settings)
    return workload


def _units(layers: Sequence[Layer], settings: ReadSettings) -> Iterator[tuple[Layer, ...]]:
    """Each layer alone, but for the two weights of experts that run as `ops.moe`."""
    pairs: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.suits_moe and (settings.fused or settings.transformers):
            pairs[layer.block].append(layer)
    for layer in layers:
        unit = pair if len(pair := pairs.get(layer.block, [])) == 2 else [layer]
        if layer is unit[0]:
            yield tuple(replace(each, block="") for each in unit)


def _add(workload: Workload, unit: tuple[Layer, ...], tokens: int, count: int, settings: ReadSettings) -> None:
    dtype, of_moe = settings.dtype or DType.BF16, list[tuple[str, Problem]]()
    if len(unit) == 2 and dtype in _DTYPES_OF_MOE:
        from tilewright.tuner.workloads.models.experts import problems_of  # it imports torch

        for trains in (False, True)[: 1 + settings.backward]:
            of_moe += problems_of(unit[0], unit[1], tokens, dtype, trains)
        for group, problem in of_moe:
            workload.add(Entry(problem, count, group))
    # Under `ops.enable` transformers runs its own grouped products, unless we hold the weights.
    if not of_moe or (settings.transformers and not unit[0].quantization):
        for layer in unit:
            for call in layer.calls(tokens, dtype)[: 3 if settings.backward else 1]:
                if not of_moe or (layer.group, problem_of(call)) not in of_moe:
                    workload.add_call(call, count, layer.group)


def _check(settings: ReadSettings) -> None:
    if not settings.tokens or min(settings.tokens) < 1 or min(settings.tp, default=0) < 1:
        raise ArgumentError(
            "Expected token counts and ranks of 1 or more for a model, such as --tokens 1,16,4096 --tp 1."
        )
