"""Compiling, off the caller's thread, the kernels that a weight will need at other M."""

import os
import random
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from tilewright.kernels.config import Config
from tilewright.kernels.errors import TilewrightError
from tilewright.kernels.family import family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import MAX_EXTENT, Problem
from tilewright.kernels.runtime.pool import Priority
from tilewright.operators import dispatch, settings
from tilewright.operators.settings import Options

_Weight = tuple[Problem, Gpu, Options, bool]  # the problem has M = 1

_waiting: deque[_Weight] = deque()
_started: set[tuple[Config, Problem, Gpu, Options]] = set()  # the problems here have no sizes
_listing = threading.Lock()  # a fork waits for it, so that a child inherits no half-finished import or cache
os.register_at_fork(before=_listing.acquire, after_in_parent=_listing.release, after_in_child=_listing.release)
os.register_at_fork(after_in_child=_waiting.clear)


def other_sizes(problem: Problem, gpu: Gpu, options: Options, native: bool) -> None:
    """It returns at once."""
    if options.precompile and not options.frozen:
        _enqueue((problem.with_m(1), gpu, options, native))


@lru_cache(maxsize=4096)
def _enqueue(weight: _Weight) -> None:
    _waiting.append(weight)
    threading.Thread(target=_start_next, name="tilewright-precompile", daemon=True).start()


def _start_next() -> None:
    with _listing, suppress(TilewrightError):  # the call that needs the kernel will meet the same error
        _start(*_waiting.popleft())


def _start(problem: Problem, gpu: Gpu, options: Options, native: bool) -> None:
    unsized, cubins = replace(problem, n=1, k=1, batch=1), settings.cubins(options)
    new = [
        it for it in dispatch.candidates(problem, gpu, options, native) if (it, unsized, gpu, options) not in _started
    ]
    if not new:
        return
    _started.update((config, unsized, gpu, options) for config in new)
    decode = next(dispatch.choices(problem, gpu, options, native=native)).config  # a prompt is followed by M = 1
    random.Random().shuffle(new)  # so that the ranks of a job, which share a cache, start on different kernels
    for config in [decode, *new] if decode else new:
        for sized in (problem, problem.with_m(MAX_EXTENT)):  # a small M may take a second kernel that adds slices
            for kernel in family(config.family).kernels(config, sized, gpu):
                cubins.prefetch(kernel, Priority.SOON if config is decode else Priority.IDLE)
