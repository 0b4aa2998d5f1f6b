"""Optuna samplers that pick whole configs from the legal list. Few mixtures of knobs are legal, so none is guessed."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import optuna
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from tilewright.kernels.config import Config
from tilewright.tuner.search.space import Space
from tilewright.tuner.search.surrogate import Surrogate

PLACE = "place"  # a trial's one parameter: its config's place in the space
OPTIMISM = 2.0  # in standard deviations
# A model that is right about all that it favours may still be wrong about a whole schedule that it does not.
EXPLORE_EVERY = 4  # picks
EXPLORATION_BONUS = 0.25  # in log time, for a value of a switch that no pick has had
SWITCH_VALUES = 4  # a knob with no more than these is a switch

Distributions = dict[str, BaseDistribution]


class SamplerName(StrEnum):
    GP = "gp"
    MODEL = "model"
    TPE = "tpe"
    RANDOM = "random"


DEFAULT_SAMPLER = SamplerName.GP


def knob_distributions(space: Space) -> Distributions:
    return {name: CategoricalDistribution(np.unique(column).tolist()) for name, column in space.knobs.items()}


def knob_trial(
    config: Config, distributions: Distributions, time_us: float | None, failure: str | None = None
) -> FrozenTrial:
    """A finished trial whose parameters are a config's knobs."""
    return optuna.create_trial(
        state=TrialState.FAIL if time_us is None else TrialState.COMPLETE,
        value=time_us,
        params={name: value for name, value in config.knobs().items() if name in distributions},
        distributions=distributions,
        user_attrs={"config": str(config)} | ({"failure": failure} if failure else {}),
    )


class ListSampler(BaseSampler):
    """It proposes its hints, and then the untried config with the lowest score. No config comes twice."""

    def __init__(self, space: Space, hints: Iterable[Config] = (), seed: int = 0) -> None:
        self.space = space
        self._hints = list(dict.fromkeys(space.places[hint] for hint in hints if hint in space.places))
        self._tried = np.zeros(len(space), bool)
        self._begin(seed)

    @abstractmethod
    def _scores(self) -> np.ndarray: ...

    def _begin(self, seed: int) -> None:
        """A subclass's own set-up."""

    def _claim(self, place: int) -> None:
        """This config will be measured."""

    def _observe(self, place: int, time_us: float) -> None:
        """This config was measured."""

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        return {}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> int:
        untried = np.flatnonzero(~self._tried)
        place = self._hints.pop(0) if self._hints else int(untried[self._scores()[untried].argmin()])
        self._tried[place] = True
        self._claim(place)
        return place

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if values and len(self.space) > 1:  # Optuna asks no sampler about a space of one
            self._observe(trial.params[PLACE], values[0])


class ModelOrder(ListSampler):
    def _scores(self) -> np.ndarray:
        return self.space.predicted_us


class RandomOrder(ListSampler):
    def _begin(self, seed: int) -> None:
        self._order = np.random.default_rng(seed).permutation(len(self.space))

    def _scores(self) -> np.ndarray:
        return self._order


class NearestToTpe(ListSampler):
    """Optuna's TPE over the knobs, which knows nothing of the cost model. The nearest legal config is measured."""

    def _begin(self, seed: int) -> None:
        self._knobs, self._tpe = knob_distributions(self.space), optuna.create_study(sampler=TPESampler(seed=seed))
        self._tie_breaks = 1e-3 * np.random.default_rng(seed).random(len(self.space))  # the list's order is the model's

    def _scores(self) -> np.ndarray:
        proposal = self._tpe.ask(self._knobs)
        self._tpe.tell(proposal, state=TrialState.FAIL)  # TPE learns from the config that ran in its place
        return self.space.distances(proposal.params) + self._tie_breaks

    def _observe(self, place: int, time_us: float) -> None:
        self._tpe.add_trial(knob_trial(self.space.configs[place], self._knobs, time_us))


class CorrectedModel(ListSampler):
    """The cost model, corrected by a Gaussian process on its errors, and hopeful where that process is in doubt."""

    def _begin(self, seed: int) -> None:
        self._surrogate = Surrogate(self.space)
        switches = [column for column in self.space.knobs.values() if len(np.unique(column)) <= SWITCH_VALUES]
        self._switches = np.array(switches).reshape(-1, len(self.space))
        self._is_new = np.ones(self._switches.shape, bool)

    def _scores(self) -> np.ndarray:
        means, deviations = self._surrogate.log_times()
        explores = (self._tried.sum() + 1) % EXPLORE_EVERY == 0
        return means - OPTIMISM * deviations - (EXPLORATION_BONUS * self._is_new.any(axis=0) if explores else 0)

    def _claim(self, place: int) -> None:
        self._surrogate.claim(place)
        self._is_new &= self._switches != self._switches[:, [place]]

    def _observe(self, place: int, time_us: float) -> None:
        self._surrogate.observe(place, time_us)


SAMPLERS: dict[SamplerName, type[ListSampler]] = {
    SamplerName.GP: CorrectedModel,
    SamplerName.MODEL: ModelOrder,
    SamplerName.TPE: NearestToTpe,
    SamplerName.RANDOM: RandomOrder,
}
