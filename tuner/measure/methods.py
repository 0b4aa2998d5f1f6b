"""How times are taken, who may enter a race, and what comes out of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import median
from typing import Self

from tilewright.kernels.config import Config
from tilewright.kernels.operands import operands
from tilewright.kernels.problem import Problem
from tilewright.results.searches import Trial

COLD_BYTES = 200_000_000  # once this much else has been touched, nothing of an operand is left in L2
REST_PER_BUSY = 2  # a card that idles twice as long as it worked stays under its power cap


@dataclass(frozen=True, slots=True)
class Method:
    """Each round, in a new random order, every entrant's graph is replayed once to warm up and once to be timed."""

    rounds: int
    burst_us: float  # about how long a graph runs
    most_calls: int | None = None  # None: whole rotations through the operand sets, however many calls that takes
    rest_s: float | None = None  # before each turn. None: in proportion to the last one, idle time included
    block_s: float = 0.0  # time this long a run of replays, and not a single one

    @property
    def is_brief(self) -> bool:
        """Good for ranking our own kernels, but not for a figure."""
        return self.most_calls is not None

    def calls(self, call_us: float, sets: int) -> int:
        if self.most_calls:
            return min(math.ceil(self.burst_us / call_us), self.most_calls)
        return sets * max(1, round(self.burst_us / call_us / sets))

    def __str__(self) -> str:
        turns = f"blocks of {self.block_s:g} s" if self.block_s else f"bursts of about {self.burst_us / 1000:g} ms"
        rest = f", each after a rest of {self.rest_s * 1000:g} ms" if self.rest_s else ""
        return f"CUDA graphs over cold operands, in {turns}{rest}; the median of {self.rounds} rounds in random order"


SCREEN = Method(rounds=1, burst_us=200, most_calls=24)
HEAT = Method(rounds=3, burst_us=500, most_calls=96)
RACE = Method(rounds=5, burst_us=1000, rest_s=0.025)
SUSTAINED = Method(rounds=3, burst_us=1000, rest_s=0.0, block_s=2.0)


def rough_us(problem: Problem) -> float:
    """About the least that a call takes on a large card: enough to size a burst, or to order problems."""
    moved_bytes = sum(operand.bytes for operand in operands(problem).values() if operand)
    flops_per_us = {1: 14e8, 2: 7e8, 4: 3.5e8, 8: 6e7}[problem.dtype.bytes]
    return max(problem.flops / flops_per_us, moved_bytes / 3e6, 3.0)


class Peer(StrEnum):
    TORCH = "torch"
    CUBLASLT = "cublaslt"  # the best of its proposals
    COMPILED = "torch.compile"


@dataclass(frozen=True, slots=True)
class WithoutPdl:
    config: Config


@dataclass(frozen=True, slots=True)
class Elsewhere:
    """A config on another problem than the one that is loaded, such as the plain product inside a fused one."""

    config: Config
    problem: Problem


Entrant = Config | WithoutPdl | Elsewhere | Peer


@dataclass(frozen=True, slots=True)
class Timing:
    time_us: float
    noise: float = 0.0  # the rounds' standard deviation, estimated from their median one, as a share of the time
    error: float | None = None  # the norm of the result's error over the norm of the reference

    @classmethod
    def of(cls, samples_us: Sequence[float], error: float | None = None) -> Self:
        middle = median(samples_us)
        return cls(middle, 1.4826 * median(abs(sample - middle) for sample in samples_us) / middle, error)


@dataclass(frozen=True, slots=True)
class Standings:
    timings: dict[Entrant, Timing]
    failures: dict[Entrant, str]

    def time_us(self, entrant: Entrant) -> float | None:
        return self.timings[entrant].time_us if entrant in self.timings else None

    def trials(self) -> list[Trial]:
        """Of our configs alone."""
        timed = [Trial(one, timing.time_us) for one, timing in self.timings.items() if isinstance(one, Config)]
        return timed + [Trial(one, failure=why) for one, why in self.failures.items() if isinstance(one, Config)]
