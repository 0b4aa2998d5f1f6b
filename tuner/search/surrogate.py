"""A small Gaussian process on the cost model's log error, over every config of a space at once."""

from statistics import median

import numpy as np

from tilewright.tuner.search.space import Space

# The covariance's parts, as shares of the error's variance.
OFFSET = 4.0  # the model is off by the same factor everywhere
ADDITIVE = 1.0  # each knob has an error of its own
JOINT = 0.6  # and so has each neighbourhood of settings
NOISE = 0.05
REACH = 2.5  # of a neighbourhood, in knobs

PRIOR_DEVIATION = 0.04  # of the error, until measurements say otherwise
PRIOR_WEIGHT = 16  # in measurements
WORST_SURPRISE = 0.2  # a config far slower than foreseen says little more than one somewhat slower


class Surrogate:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._log_predicted = np.log(space.predicted_us)
        self._variance = np.full(len(space), OFFSET + ADDITIVE + JOINT)
        self._rows: dict[int, int] = {}  # by place in the space
        self._covariances = np.empty((0, len(space)))  # of each claimed config with all
        self._factors = np.empty((0, len(space)))  # the same, less what earlier rows explain
        self._errors: dict[int, float] = {}

    def claim(self, place: int) -> None:
        """A config that will be measured. Doubt about its neighbours falls now, which spreads a batch out."""
        row = self._rows[place] = len(self._rows)
        if row == len(self._factors):
            room = ((0, row + 64), (0, 0))
            self._covariances, self._factors = np.pad(self._covariances, room), np.pad(self._factors, room)
        distances = self._space.distances(self._space.configs[place].knobs())
        shared = 1 - distances / max(len(self._space.knobs), 1)
        self._covariances[row] = OFFSET + ADDITIVE * shared + JOINT * np.exp(-distances / REACH)
        unexplained = self._covariances[row] - _mixed(self._factors[:row, place], self._factors[:row])
        self._factors[row] = unexplained / np.sqrt(unexplained[place] + NOISE)
        self._variance -= self._factors[row] ** 2

    def observe(self, place: int, time_us: float) -> None:
        self._errors[place] = np.log(time_us) - self._log_predicted[place]

    def log_times(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each config's log time."""
        deviations = np.sqrt(np.maximum(self._variance, 0))
        if not self._errors:
            return self._log_predicted, PRIOR_DEVIATION * deviations
        places, errors = list(self._errors), np.array(list(self._errors.values()))
        rows, usual = [self._rows[place] for place in places], median(self._errors.values())
        excess = np.maximum(errors - usual, 0)
        surprises = errors - usual - excess + WORST_SURPRISE * np.log1p(excess / WORST_SURPRISE)
        weights = np.zeros(len(self._rows))
        weights[rows] = np.linalg.solve(self._covariances[np.ix_(rows, places)] + NOISE * np.eye(len(rows)), surprises)
        variance = (surprises @ weights[rows] + PRIOR_WEIGHT * PRIOR_DEVIATION**2) / (len(rows) + PRIOR_WEIGHT)
        means = self._log_predicted + usual + _mixed(weights, self._covariances[: len(weights)])
        return means, np.sqrt(variance) * deviations


def _mixed(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`weights @ rows` without BLAS, whose spinning threads would take the compilers' cores."""
    return np.einsum("i,ij->j", weights, rows)
