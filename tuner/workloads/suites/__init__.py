"""The built-in suites: the tables in this folder, and `layers`, which comes from the configs in `models/`."""

import json
from dataclasses import replace
from pathlib import Path

from tilewright.tuner.workloads.formats.model import read_model
from tilewright.tuner.workloads.formats.table import read_text_table
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.workload import Workload

SUITES = ("dense", "batched", "fused", "scaled", "grouped", "layers", "untuned")
TOKEN_LADDER = tuple(2**power for power in range(14))

_FOLDER = Path(__file__).parent
_MODELS = (("llama3-8b", 1), ("llama3-8b", 8), ("llama3-70b", 1), ("llama3-70b", 8), ("qwen3-8b", 1))  # and ranks


def read_suite(name: str, settings: ReadSettings) -> Workload:
    if name != "layers":
        table = read_text_table((_FOLDER / f"{name}.csv").read_text(), settings)
        assert table is not None
        return table
    workload = Workload()
    for model, tp in _MODELS:
        config = json.loads((_FOLDER / "models" / f"{model}.json").read_text())
        for entry in read_model(config, replace(settings, tokens=settings.tokens or TOKEN_LADDER, tp=(tp,))):
            workload.add(replace(entry, group=model if tp == 1 else f"{model}-tp{tp}"))
    return workload
