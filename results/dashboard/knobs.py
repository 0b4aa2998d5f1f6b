"""Which knobs mattered in a search."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tilewright.results.searches import Trial

MIN_TRIALS = 8


def importance(trials: Sequence[Trial]) -> dict[str, float]:
    """For each knob that varied, the share of the variance in log time that its value explains by itself.

    This is epsilon squared, which discounts what a knob with many values would explain by chance. Knobs move
    together in a legal config, so the shares may add up to more than one.
    """
    timed = [(trial.config.knobs(), math.log(trial.time_us)) for trial in trials if trial.time_us]
    total = _squares([time for _, time in timed]) if len(timed) >= MIN_TRIALS else 0
    if total < 1e-12:
        return {}
    shares = {}
    for name in dict.fromkeys(name for knobs, _ in timed for name in knobs):
        by_value = defaultdict(list)
        for knobs, time in timed:
            by_value[knobs.get(name)].append(time)
        if 1 < len(by_value) < len(timed):
            variance_left = sum(map(_squares, by_value.values())) / (len(timed) - len(by_value))
            shares[name] = max(0.0, 1 - variance_left / (total / (len(timed) - 1)))
    return shares


def _squares(values: list[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)
