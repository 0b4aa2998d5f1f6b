"""A problem, with the options in force that bear on measuring it."""

from dataclasses import dataclass
from typing import Self

from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.results.record import Key


@dataclass(frozen=True, slots=True)
class Job:
    problem: Problem
    cubins: CubinCache
    pdl: bool
    sm_limit: int | None

    @classmethod
    def of(cls, key: Key) -> Self:
        from tilewright.operators import dispatch, settings  # importing torch must not delay a `Worker`'s start

        return cls(key.problem, dispatch.cubins(), settings.current().pdl, key.sm_limit)
