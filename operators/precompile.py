"""Compiling, off the caller's thread, the kernels that a weight will need at other M."""

import os
import random
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.operations import MAX_INDEX
from tilewright.kernels.errors import TilewrightError
from tilewright.kernels.family import family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import MAX_EXTENT, Problem
from tilewright.kernels.runtime.pool import Priority
from tilewright.kernels.signature import Signature
from tilewright.operators import dispatch, settings
from tilewright.operators.settings import Options

# A model's next weights are likely to be this many times as wide and as deep as its first: those of the keys and
# values, of an MLP that is three to four times as wide as its input, and of the vocabulary.
_LIKELY_FACTORS = ((1 / 4, 1), (3, 1), (3.5, 1), (4, 1), (1, 3.5), (32, 1))

_Weight = tuple[Problem, Gpu, Options, bool]

_waiting: deque[_Weight] = deque()
_started: set[tuple[Config, Signature, Gpu, Options]] = set()
_listing = threading.Lock()  # a fork waits for it, so that a child inherits no half-finished import or cache
os.register_at_fork(before=_listing.acquire, after_in_parent=_listing.release, after_in_child=_listing.release)
os.register_at_fork(after_in_child=_waiting.clear)


def other_sizes(problem: Problem, gpu: Gpu, options: Options, native: bool) -> None:
    """It returns at once."""
    if options.precompile and not options.frozen and next(_calls((problem.with_m(1), gpu, options, native))) == 0:
        _waiting.append((problem, gpu, options, native))
        threading.Thread(target=_start_next, name="tilewright-precompile", daemon=True).start()


@lru_cache(maxsize=4096)
def _calls(weight: _Weight) -> Iterator[int]:
    return count()


def _start_next() -> None:
    with _listing, suppress(TilewrightError):  # the call that needs the kernel will meet the same error
        _start(*_waiting.popleft())


def _start(problem: Problem, gpu: Gpu, options: Options, native: bool) -> None:
    decode, cubins = problem.with_m(1), settings.cubins(options)
    unsized = Signature.of(problem)
    is_first = not any(started[1:] == (unsized, gpu, options) for started in _started)
    others = [_scaled(problem, *factors) for factors in _LIKELY_FACTORS if is_first]
    for likely in [*others, decode, *(other.with_m(1) for other in others)]:  # a prompt is followed by M = 1
        with suppress(TilewrightError):
            if config := next(dispatch.choices(likely, gpu, options, native=native)).config:
                for kernel in family(config.family).kernels(config, likely, gpu):
                    cubins.prefetch(kernel, Priority.SOON)

    configs = dispatch.candidates(decode, gpu, options, native)
    random.Random().shuffle(configs)  # so that the ranks of a job, which share a cache, start on different kernels
    for config in configs:
        if (config, unsized, gpu, options) not in _started:
            _started.add((config, unsized, gpu, options))
            for sized in (decode, decode.with_m(MAX_INDEX)):  # a small M may take a second kernel that adds slices
                for kernel in family(config.family).kernels(config, sized, gpu):
                    cubins.prefetch(kernel, Priority.IDLE)


def _scaled(problem: Problem, wider: float, deeper: float) -> Problem:
    return replace(problem.widened(wider), k=min(int(problem.k * deeper), MAX_EXTENT))
