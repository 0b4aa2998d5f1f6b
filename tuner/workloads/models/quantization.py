"""Which layers a `quantization_config` quantises, where kernels take the result: 8-bit weights and inputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import SCALE_BLOCK
from tilewright.tuner.workloads.models.layer import Layer, Quantization

_IGNORE_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_EVERY_LAYER = ["Linear"]
_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]
_DTYPES: dict[Any, DType] = {(8, "float", True): DType.E4M3, (8, "int", True): DType.INT8}  # bits, type, symmetric
_WRAPPERS = re.compile(r"^((model|language_model)\.)*")


@dataclass(frozen=True, slots=True)
class Scheme:
    rules: list[tuple[list[str], Quantization | None]]  # the first whose targets match a layer holds
    ignored: list[str]
    has_experts: bool

    def of(self, path: str, layer: Layer) -> Quantization | None:
        if layer.role in ("router", "shared_router", "head") or (layer.experts and not self.has_experts):
            return None  # checkpoints leave routers and heads as they are, often without saying so
        if layer.experts:  # a checkpoint has modules for each expert
            path = f"{layer.block}.0.{'down' if layer.role == 'down' else 'up'}_proj"
        if _matches(path, self.ignored):
            return None
        return next((found for targets, found in self.rules if "Linear" in targets or _matches(path, targets)), None)


def read_scheme(config: Any, expert_dtype: Any, note: Callable[[str], None]) -> Scheme:
    """`expert_dtype` stands beside the `quantization_config` where experts have a format of their own."""
    try:
        config = config | (config.get("quantization") or {})  # older ModelOpt files nest their fields
        method = str(config.get("quant_algo") or config.get("quant_method") or "unnamed").lower()
        if groups := config.get("config_groups"):
            rules = [([*map(str, group.get("targets", _EVERY_LAYER))], _of_group(group)) for group in groups.values()]
            rules.sort(key=lambda rule: "Linear" in rule[0])  # a name or a pattern goes before the class
        else:
            rules = [(_EVERY_LAYER, _of_method(method, config))]
        ignored = [str(name) for key in _IGNORE_LISTS for name in config.get(key) or []]
        for pattern in (*ignored, *(target for targets, _ in rules for target in targets)):
            if pattern.startswith("re:"):
                re.compile(pattern[3:])
    except (AttributeError, TypeError, re.error) as error:
        raise ArgumentError(f"Expected a quantization_config, but it is damaged: {error}.") from None
    if not all(found for _, found in rules):
        note(f"No kernel takes the weights of the quantization_config ({method[:40]}), so they were read unquantised.")
    if not (has_experts := expert_dtype in (None, "fp8")):
        note(f"No kernel takes the expert_dtype ({str(expert_dtype)[:40]}), so the experts were read unquantised.")
    return Scheme(rules, ignored, has_experts)


def _of_method(method: str, config: dict[str, Any]) -> Quantization | None:
    if method == "fp8" and config.get("weight_block_size"):
        return Quantization(DType.E4M3, "block") if config["weight_block_size"] == _BLOCK else None
    scales = {"fp8": "tensor", "fbgemm_fp8": "row", "fp8_per_channel_per_token": "row"}.get(method)
    return Quantization(DType.E4M3, scales) if scales else None


def _of_group(group: dict[str, Any]) -> Quantization | None:
    """A group of compressed-tensors, whose fields ModelOpt writes too."""
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    kinds = {(each.get("num_bits"), each.get("type", "int"), each.get("symmetric", True)) for each in (weights, inputs)}
    dtype = _DTYPES.get(kinds.pop())
    strategies = {each.get("strategy") or "tensor" for each in (weights, inputs)}
    if kinds or not dtype:
        return None
    if weights.get("block_structure") == _BLOCK and dtype.is_fp8:
        return Quantization(dtype, "block")
    if strategies <= {"tensor", "channel", "token"}:
        return Quantization(dtype, "tensor" if strategies == {"tensor"} else "row")
    return None


def _matches(path: str, patterns: list[str]) -> bool:
    """Patterns name a checkpoint's modules, which transformers may wrap in `model` and `language_model` otherwise."""
    bare = _WRAPPERS.sub("", path)
    spellings = (path, bare, f"model.{bare}", f"language_model.{bare}", f"language_model.model.{bare}")
    for pattern in patterns:
        if pattern.startswith("re:"):
            found = any(re.match(pattern[3:], each) for each in spellings)
        elif "*" in pattern:
            found = any(fnmatchcase(each, pattern) or fnmatchcase(each, f"{pattern}.*") for each in spellings)
        else:
            found = f".{_WRAPPERS.sub('', pattern)}." in f".{bare}."
        if found:
            return True
    return False
