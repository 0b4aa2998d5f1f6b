"""From a config to transformers' own model of it, on the meta device. No code of the model's repository is run."""

from collections.abc import Callable
from textwrap import shorten
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from tilewright.kernels.errors import ArgumentError

Note = Callable[[str], None]

_ADVICE = "Run the model under `tuner.record()` instead."
# Fields that choose code or weights, and have no bearing on shapes. So do those that start with an underscore.
_DROPPED = {
    *("auto_map", "custom_pipelines", "trust_remote_code", "attn_implementation", "experts_implementation"),
    *("quantization_config", "compression_config", "use_pretrained_backbone", "dtype", "torch_dtype"),
}
# Where a config names no class: the first of these that has one for it.
_MODEL_CLASSES = (
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.MODEL_MAPPING,
)


def build(document: dict[str, Any], note: Note) -> PreTrainedModel:
    """The whole model in bf16, or its language model if transformers can build only that."""
    fields = _without_code(document)
    try:
        return _build(fields, note)
    except ArgumentError as error:
        if not isinstance(text := fields.get("text_config"), dict):
            raise ArgumentError(f"{error} {_ADVICE}") from None
        reason = error
    try:
        model = _build(text, note)
    except ArgumentError as error:
        raise ArgumentError(f"{error if 'model_type' in text else reason} {_ADVICE}") from None
    note(f"Only the model's text_config was read. {reason}")
    return model


def _without_code(value: Any) -> Any:
    if isinstance(value, dict) and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # as transformers writes what JSON lacks
    if isinstance(value, dict):
        return {key: _without_code(each) for key, each in value.items() if key not in _DROPPED and key[:1] != "_"}
    return [_without_code(each) for each in value] if isinstance(value, list) else value


def _build(fields: dict[str, Any], note: Note) -> PreTrainedModel:
    kind, version = str(fields.get("model_type")), f"transformers {transformers.__version__}"
    architectures = fields.get("architectures")
    name = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    try:
        named = _model_class(name)
        if kind in transformers.CONFIG_MAPPING:
            config_class = transformers.CONFIG_MAPPING[kind]
        elif named:
            config_class = named.config_class
        else:
            raise ArgumentError(f"Expected a model_type that {version} has, but got {kind[:40]}.")
        known = {key: value for key, value in fields.items() if key != "model_type"}
        known.setdefault("pad_token_id", 0)  # no shape depends on it, but a default may lie outside the vocabulary
        config = config_class.from_dict(known, attn_implementation="eager")
        model_class = named if named and named.config_class is config_class else _usual_class(config)
        with torch.device("meta"), no_init_weights():
            model = model_class._from_config(config, dtype=torch.bfloat16)
    except (ArgumentError, MemoryError):
        raise
    except Exception as error:  # each architecture checks its fields in its own way
        reason = shorten(f"{type(error).__name__}: {error}"[:1000], 200).rstrip(".")
        raise ArgumentError(f"Expected a config that {version} can build, but got {reason}.") from None
    if kind not in transformers.CONFIG_MAPPING or name not in ("", model_class.__name__):
        note(f"The layers are those of transformers' {model_class.__name__}. A repository's own code is never run.")
    return model


def _model_class(name: str) -> Any:
    found = getattr(transformers, name, None) if name[:1].isupper() else None
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) and found.config_class else None


def _usual_class(config: PreTrainedConfig) -> Any:
    for classes in _MODEL_CLASSES:
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    stem = type(config).__name__.removesuffix("Config")
    if found := _model_class(f"{stem}ForConditionalGeneration") or _model_class(f"{stem}Model"):
        return found
    raise ArgumentError(f"Expected `architectures` to name the model's class, as {config.model_type} has no usual one.")
