"""Tuning on many GPUs and hosts: workers that take problems from one queue, kept in an Optuna storage."""

from tilewright.tuner.fleet.coordinator import Coordinator
from tilewright.tuner.fleet.gpus import parse_gpus
from tilewright.tuner.fleet.storage import open_storage
from tilewright.tuner.fleet.worker import TuneEach

__all__ = ["Coordinator", "TuneEach", "open_storage", "parse_gpus"]
