"""How near each sampler comes to a sweep's best config, by replay."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.kernels.config import Config
from tilewright.kernels.family import family
from tilewright.results.searches import Sweep
from tilewright.tuner.measure.replay import Playback, settled_times_us
from tilewright.tuner.search.samplers import SamplerName
from tilewright.tuner.search.space import Space
from tilewright.tuner.search.study import LEADERS, TRIALS, Search, fastest

Predict = Callable[[Sweep, Sequence[Config]], np.ndarray]  # each config's microseconds on the sweep's problem

NEAR = 0.03
_USES_CHANCE = (SamplerName.RANDOM, SamplerName.TPE)


@dataclass(frozen=True, slots=True)
class Score:
    sampler: SamplerName
    trials: int
    regrets: tuple[float, ...]  # of each search: its winner's time over the sweep's best, less 1

    def row(self) -> dict[str, str | float]:
        percents = 100 * np.array(self.regrets)
        return {
            "sampler": self.sampler.value,
            "trials": self.trials,
            "searches": len(percents),
            "median_percent": float(np.median(percents)),
            "p95_percent": float(np.percentile(percents, 95)),
            "worst_percent": float(percents.max()),
            "share_within_3_percent": float(np.mean(percents <= 100 * NEAR)),
        }


def shipped_model(sweep: Sweep, configs: Sequence[Config]) -> np.ndarray:
    return family(configs[0].family).predict_us(configs, sweep.key.problem, sweep.gpu)


def compare_samplers(
    sweeps: Iterable[Sweep],
    predict: Predict = shipped_model,
    trials: Sequence[int] = (TRIALS,),
    samplers: Sequence[SamplerName] = tuple(SamplerName),
    seeds: int = 3,
) -> list[Score]:
    """For a fair figure, `predict` must come from a model that was fitted without the sweep that it is given."""
    regrets: dict[tuple[SamplerName, int], list[float]] = {(name, count): [] for count in trials for name in samplers}
    for sweep in sweeps:
        playback, times_us, space = Playback(sweep), settled_times_us(sweep), _space(sweep, predict)
        for (name, count), found in regrets.items():
            for seed in range(seeds if name in _USES_CHANCE else 1):
                search = Search(space, name, count, seed=seed)
                search.run(playback.screen)
                leaders = fastest(search.trials)[:LEADERS]
                found.append(min(times_us.get(config, np.inf) for config in leaders) / min(times_us.values()) - 1)
    return [Score(name, count, tuple(found)) for (name, count), found in regrets.items()]


def _space(sweep: Sweep, predict: Predict) -> Space:
    configs = list(sweep.outcomes())
    predicted_us = np.asarray(predict(sweep, configs), float)
    order = predicted_us.argsort(kind="stable")
    return Space([configs[place] for place in order], predicted_us[order])
