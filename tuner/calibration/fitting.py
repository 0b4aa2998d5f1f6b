"""Fitting the Hopper cost model's constants to sweeps."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self, cast

import numpy as np
from scipy.optimize import least_squares

from tilewright.kernels.config import Config
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.cost import Constants, Work
from tilewright.kernels.hopper.kind import kind_of
from tilewright.kernels.hopper.table import Table
from tilewright.results.searches import Sweep
from tilewright.tuner.measure.replay import settled_times_us

CONTENDING = 0.25  # a config this much slower than the best has 1/e of its weight
USUAL_ERROR = 0.03  # larger ones count linearly
PRIOR_PULL = 0.004  # holds a constant that no sweep bears on near where it started


@dataclass(frozen=True, slots=True)
class Evidence:
    work: Work
    times_us: np.ndarray

    @classmethod
    def of(cls, sweep: Sweep) -> Self:
        times_us = settled_times_us(sweep)
        return cls(work_of(sweep, list(times_us)), np.array(list(times_us.values())))

    @property
    def weights(self) -> np.ndarray:
        """They add up to 1, so that each problem counts alike."""
        weights = np.exp(-np.log(self.times_us / self.times_us.min()) / CONTENDING)
        return weights / weights.sum()


def work_of(sweep: Sweep, configs: Sequence[Config]) -> Work:
    problem = sweep.key.problem
    return Work(Table.of(cast(Sequence[HopperConfig], configs), kind_of(problem)), problem, sweep.gpu)


def fit(evidence: Sequence[Evidence], start: Constants) -> Constants:
    """Robust least squares on the logarithms of both the times and the constants."""
    prior = np.log(astuple(start))
    scales = np.sqrt(np.concatenate([each.weights for each in evidence]) / len(evidence))
    measured = np.log(np.concatenate([each.times_us for each in evidence]))

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = Constants(*np.exp(logs))
        errors = np.log(np.concatenate([each.work.predict_us(constants) for each in evidence])) - measured
        softened = errors / np.sqrt((1 + np.hypot(1, errors / USUAL_ERROR)) / 2)
        return np.concatenate([scales * softened, PRIOR_PULL * (logs - prior)])

    found = least_squares(residuals, prior, bounds=(prior - 4, prior + 1.5), ftol=1e-3, max_nfev=25)
    return Constants(*(float(f"{value:.4g}") for value in np.exp(found.x)))
