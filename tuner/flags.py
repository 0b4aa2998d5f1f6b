"""From what a user types, on the command line or in Python, to a tuning session."""

import math
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TypeVar

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.family import GENERATED
from tilewright.tuner.fleet import parse_gpus
from tilewright.tuner.search.samplers import SamplerName
from tilewright.tuner.search.study import MOST_TRIALS
from tilewright.tuner.session import Session

Name = TypeVar("Name", bound=StrEnum)

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_AMOUNT = r"(\d{1,9}(?:\.\d{1,9})?)\s*(s|min|m|h|$)\s*"


def session_of(
    trials: int,
    budget: float | str | None,
    retune: bool,
    sampler: str,
    family: str | None,
    replay: bool,
    gpus: str | Sequence[int] | None,
    storage: str | None,
) -> Session:
    if type(trials) is not int or not 1 <= trials <= MOST_TRIALS:
        raise ArgumentError(f"Expected trials to be a whole number from 1 to {MOST_TRIALS}, but got {trials!r}.")
    family_name = None if family is None else one_of(GENERATED, family, "family")
    budget_s = None if budget is None else parse_budget_s(budget)
    indices = (
        None
        if gpus is None
        else parse_gpus(",".join(map(str, gpus)) if isinstance(gpus, list | tuple | range) else str(gpus))
    )
    return Session(
        trials, one_of(SamplerName, sampler, "sampler"), family_name, budget_s, retune, replay, indices, storage
    )


def parse_budget_s(budget: float | str) -> float:
    """From seconds, or from text such as `90s`, `10m` or `1h30m`."""
    seconds = budget if isinstance(budget, int | float) else 0.0
    if isinstance(budget, str) and re.fullmatch(f"(?:{_AMOUNT}){{1,3}}", text := budget.strip().lower()):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_AMOUNT, text))
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"Expected a budget above zero, such as 90s, 10m or 1h30m, but got {budget!r}.")
    return seconds


def one_of(names: Iterable[Name], given: str, what: str) -> Name:
    known = {name.value: name for name in names}
    if given not in known:
        raise ArgumentError(f"Expected the {what} to be one of {', '.join(known)}, but got {given!r}.")
    return known[given]
