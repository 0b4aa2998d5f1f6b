"""What is run: the built-in suites, and the steps of a user's config.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.formats.error_context import error_context
from tilewright.tuner.workloads.models import is_model_config
from tilewright.tuner.workloads.reading import MAX_LOADED_BYTES

LAYERS = 4
DECODE_BATCHES = (1, 32)
CACHE_TOKENS = 512
BATCH_TOKENS = 4096  # of a prefill or a training step
LONGEST_SEQUENCE = 2048

Document = dict[str, Any]


class Kind(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"
    TRAINING = "training"
    LOSS = "loss"


@dataclass(frozen=True, slots=True)
class Case:
    model: str
    config: Document = field(hash=False)  # as in a config.json
    kind: Kind
    batch: int
    length: int  # of each sequence, or in decode of its cache
    layers: int = LAYERS

    @property
    def step(self) -> str:
        if self.kind is Kind.LOSS:
            return f"{self.batch * self.length}x{self.config['vocab_size']}x{self.config['hidden_size']}"
        return f"{self.kind} {self.batch}x{self.length}, {self.layers} layer{'s' * (self.layers > 1)}"

    @property
    def name(self) -> str:
        return f"{self.model}, {self.step}"

    @property
    def group(self) -> str:
        """What decode gains depends on the model's width, so its means are taken by model."""
        return f"{self.kind} {self.model}" if self.kind is Kind.DECODE else self.kind.value


_FOLDER = Path(__file__).parent / "configs"
_LOSS = Case("linear_cross_entropy", {"vocab_size": 128256, "hidden_size": 4096}, Kind.LOSS, 1, 8192)
# Each suite's models, by their files in `configs/`, and its other cases.
SUITES = {"models": (("llama3-8b", "qwen3-1.7b", "bert-large"), (_LOSS,))}


def read_cases(suite: str, paths: Sequence[str], layers: int = LAYERS, groups: Sequence[str] = ()) -> list[Case]:
    """The steps of the configs in `paths`, or else the suite's. `groups` may name kinds of step too."""
    names, others = ((), ()) if paths else SUITES[suite]
    configs = {name: _read_config(_FOLDER / f"{name}.json") for name in names}
    for given in dict.fromkeys(paths):
        with error_context(given):
            path = Path(given).expanduser().absolute()
            path = path / "config.json" if path.is_dir() else path
            name = path.parent.name if path.name == "config.json" else path.stem
            configs[given if name in configs else name] = _read_config(path)
    cases = [replace(case, layers=layers) for name, config in configs.items() for case in steps_of(name, config)]
    cases = sorted([*cases, *others], key=lambda case: list(Kind).index(case.kind))
    known = dict.fromkeys(word for case in cases for word in (case.kind.value, case.group))
    if unknown := [group for group in groups if group not in known]:
        raise ArgumentError(f"Expected groups among {', '.join(known)}, but got {unknown[0]!r}.")
    return [case for case in cases if not groups or case.group in groups or case.kind in groups]


def steps_of(model: str, config: Document) -> list[Case]:
    parts = [part for part in (config.get("text_config"), config) if isinstance(part, dict)]
    limits = [part.get(name) for part in parts for name in ("max_position_embeddings", "n_positions")]
    length = min([LONGEST_SEQUENCE, *(limit for limit in limits if type(limit) is int and limit > 0)])
    decodes = [Case(model, config, Kind.DECODE, batch, min(CACHE_TOKENS, length)) for batch in DECODE_BATCHES]
    whole = [Case(model, config, kind, BATCH_TOKENS // length, length) for kind in (Kind.PREFILL, Kind.TRAINING)]
    return [*decodes, *whole] if _may_generate(config) else whole


def _may_generate(config: Document) -> bool:
    """As far as the class's name tells, which saves starting processes to find out."""
    name = str(config.get("architectures") or "ForCausalLM")
    generates = any(ending in name for ending in ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    return generates and not config.get("is_encoder_decoder")


def _read_config(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_LOADED_BYTES + 1)
        if len(content) > MAX_LOADED_BYTES:
            raise ArgumentError(f"Expected a config.json of at most {MAX_LOADED_BYTES >> 20} MiB, but got more.")
        config = json.loads(content)
    except OSError as error:
        raise ArgumentError(f"Expected a config.json or its folder, but got: {error.strerror}.") from None
    except ArgumentError:
        raise
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"Expected JSON, but it is damaged: {error}.") from None
    if not is_model_config(config):
        raise ArgumentError("Expected a model's config.json, but it has no model_type or architectures.")
    return config
