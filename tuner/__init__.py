"""Workloads, search, timing, benchmarking and the command line. `record` and `tune` are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.tuner.api import tune
    from tilewright.tuner.workloads.recording import record

__all__ = ["record", "tune"]

_HOMES = {"record": "workloads.recording", "tune": "api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
