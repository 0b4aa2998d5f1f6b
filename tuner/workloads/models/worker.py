"""The process in which transformers reads a config. It is offline, and its time and memory are bounded."""

import gc
import os
import re
import resource
import signal
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any

from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.models.layer import Layer

MAX_LAYERS = 1000
MAX_CPU_SECONDS = 30
MAX_MEMORY_BYTES = 4 << 30
MAX_NESTING = 20

_IDLE_SECONDS = 20  # for which the process waits for another config
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "TRANSFORMERS_VERBOSITY": "critical",
    "PYTHONWARNINGS": "ignore",
    "CUDA_VISIBLE_DEVICES": "",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),  # each thread's buffers count as memory
}
COUNTS_LAYERS = re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|depth")


def layers_of(config: dict[str, Any], *, quantized: bool, as_run: bool) -> tuple[list[Layer], list[str]]:
    """The layers, and notes on what they leave out."""
    for name, value in _fields(config):
        if COUNTS_LAYERS.fullmatch(name) and isinstance(value, int) and value > MAX_LAYERS:
            raise ArgumentError(f"Expected at most {MAX_LAYERS:,} layers, but {name[:40]} is {value:,}.")
    try:
        return _pool().submit(_work, config, quantized, as_run, MAX_CPU_SECONDS).result()
    except (BrokenProcessPool, MemoryError):
        _pool().shutdown(kill_workers=True)
        _pool.cache_clear()
        raise ArgumentError(
            f"Expected a model that is built in {MAX_CPU_SECONDS} s and {MAX_MEMORY_BYTES >> 30} GiB without its "
            "weights, but this one takes more."
        ) from None


def _fields(value: Any, name: str = "", nesting: int = 0) -> Iterator[tuple[str, Any]]:
    if nesting > MAX_NESTING:
        raise ArgumentError(f"Expected a config nested at most {MAX_NESTING} deep, but got a deeper one.")
    yield name, value
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else (("", each) for each in value):
            yield from _fields(each, key, nesting + 1)


@cache
def _pool() -> Any:
    from loky import ProcessPoolExecutor  # unlike multiprocessing's, it never re-runs the user's script

    return ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, initializer=_start, env=_ENVIRONMENT)


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a second traceback
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some models print, and standard output is for results
    gc.set_threshold(1_000_000)  # or else a fifth of the time goes to collections during imports
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = MAX_MEMORY_BYTES if hard == resource.RLIM_INFINITY else min(MAX_MEMORY_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _work(config: dict[str, Any], quantized: bool, as_run: bool, cpu_seconds: float) -> tuple[list[Layer], list[str]]:
    from tilewright.tuner.workloads.models.inspection import inspect_config  # it imports torch and transformers

    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, even in a call of C code
    try:
        return inspect_config(config, quantized, as_run)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
