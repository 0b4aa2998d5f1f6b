"""Tuning on many GPUs and hosts: workers that take problems from one queue, kept in an Optuna storage."""

from tilewright.tuner.fleet.crew import Fleet
from tilewright.tuner.fleet.gpus import parse_gpus
from tilewright.tuner.fleet.queue import Outcome
from tilewright.tuner.fleet.storage import open_storage

__all__ = ["Fleet", "Outcome", "open_storage", "parse_gpus"]
