"""From what a user types, on the command line or in Python, to a campaign."""

import math
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TypeVar

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.family import GENERATED
from tilewright.tuner.fleet import parse_gpus
from tilewright.tuner.search.names import SamplerName
from tilewright.tuner.tuning.effort import Effort
from tilewright.tuner.tuning.workload import Campaign

Name = TypeVar("Name", bound=StrEnum)

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_AMOUNT = r"(\d{1,9}(?:\.\d{1,9})?)\s*(s|min|m|h|$)\s*"


def campaign_of(
    trials: int,
    budget: float | str | None,
    retune: bool,
    sampler: str,
    family: str | None,
    replay: bool,
    gpus: str | Sequence[int] | None,
    storage: str | None,
) -> Campaign:
    family_name = None if family is None else one_of(GENERATED, family, "family")
    effort = Effort(trials, sampler=one_of(SamplerName, sampler, "sampler"), family=family_name)
    budget_s = None if budget is None else parse_budget_s(budget)
    indices = (
        None
        if gpus is None
        else parse_gpus(",".join(map(str, gpus)) if isinstance(gpus, list | tuple | range) else str(gpus))
    )
    return Campaign(effort, budget_s, retune, replay, indices, storage)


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
