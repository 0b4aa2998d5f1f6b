"""Fitting the Hopper cost model to sweeps: first its constants, and then its correction."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self, cast

import numpy as np
import torch
from scipy.optimize import least_squares, minimize

from tilewright.kernels.config import Config
from tilewright.kernels.family import AFTER_KERNEL_SHARE
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.correction import REACH, Network, features
from tilewright.kernels.hopper.cost import Estimate
from tilewright.kernels.hopper.traffic import Traffic
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.operators.torch_estimate import Roofline
from tilewright.results.searches import Sweep
from tilewright.results.spacing import Spacing, score_us
from tilewright.tuner.measure.replay import settled, settled_times_us

CONTENDING = 0.15  # a config this much slower than the best has 1/e of its weight
USUAL_ERROR = 0.03  # larger ones count linearly
PRIOR_PULL = 0.002  # holds a constant that no sweep bears on near where it started
UNITS = 32
WEIGHT_DECAY = 0.03  # chosen by leaving problems out
_STEP = 1e-6
SMALL_KERNEL_US = 1.0
MOST_DRAM_SHARE = 0.88
TORCH_QUANTILE = 0.25  # a loss to torch costs more than a missed win


@dataclass(frozen=True, slots=True)
class Evidence:
    traffic: Traffic
    times_us: np.ndarray
    after_kernel_share: float = 0.0

    @classmethod
    def of(cls, sweep: Sweep) -> Self:
        """Its scores."""
        times_us, share = settled_times_us(sweep), AFTER_KERNEL_SHARE * (sweep.spacing is Spacing.AFTER_KERNEL)
        return cls(traffic_of(sweep, list(times_us)), np.array(list(times_us.values())), share)

    @classmethod
    def of_all(cls, sweeps: Sequence[Sweep]) -> list[Self]:
        """Back-to-back times count too. They tell the spacing's effect from the card's, where cards differ in it."""
        found = list(map(cls.of, sweeps))
        for sweep, scores in zip(sweeps, found[:], strict=True):
            if all(chained_us := [timing.back_to_back_us for timing in settled(sweep).values()]):
                found.append(cls(scores.traffic, np.array(chained_us)))
        is_mixed = len({each.after_kernel_share for each in found}) > 1
        return found if is_mixed else [cls(each.traffic, each.times_us) for each in found]

    def estimate(self, constants: CostConstants) -> Estimate:
        return Estimate(self.traffic, constants, self.after_kernel_share)

    @property
    def weights(self) -> np.ndarray:
        """They add up to 1, so that each problem counts alike."""
        weights = np.exp(-np.log(self.times_us / self.times_us.min()) / CONTENDING)
        return weights / weights.sum()


def traffic_of(sweep: Sweep, configs: Sequence[Config]) -> Traffic:
    return Traffic.of(cast(Sequence[HopperConfig], configs), sweep.key.problem, sweep.gpu)


def fit_constants(evidence: Sequence[Evidence], start: CostConstants) -> CostConstants:
    """Robust least squares on the logarithms of both the times and the constants."""
    prior, scales = np.log(astuple(start)), np.sqrt(_weights(evidence))

    def residuals(logs: np.ndarray) -> np.ndarray:
        """Of one set of constants, or of a row of each of several."""
        errors = _log_errors(evidence, CostConstants(*np.exp(logs).T[..., None]))
        softened = errors / np.sqrt((1 + np.hypot(1, errors / USUAL_ERROR)) / 2)
        return np.concatenate([scales * softened, PRIOR_PULL * (logs - prior)], axis=-1)

    def jacobian(logs: np.ndarray) -> np.ndarray:
        """All its columns in one pass, since the time of an estimate is mostly Python's."""
        return ((residuals(logs + _STEP * np.eye(len(logs))) - residuals(logs)) / _STEP).T

    found = least_squares(residuals, prior, jacobian, bounds=(prior - 4, prior + 2), ftol=3e-4, max_nfev=40)
    return CostConstants(*(float(f"{value:.4g}") for value in np.exp(found.x)))


def fit_correction(evidence: Sequence[Evidence], constants: CostConstants) -> Network:
    named = [features(each.estimate(constants)) for each in evidence]
    inputs = np.concatenate([np.array(list(each.values())).T for each in named])
    varies = np.ptp(inputs, axis=0) > 0
    names, inputs = np.array(list(named[0]))[varies], inputs[:, varies]
    means, deviations = inputs.mean(axis=0), inputs.std(axis=0) + 1e-3
    scaled, weights = torch.tensor((inputs - means) / deviations), torch.tensor(_weights(evidence))
    errors, rng = torch.tensor(_log_errors(evidence, constants)), np.random.default_rng(0)
    hidden = torch.tensor(rng.normal(0, 0.1, (len(means) + 1, UNITS)), requires_grad=True)
    output = torch.tensor(rng.normal(0, 0.05, UNITS + 1), requires_grad=True)
    optimiser = torch.optim.LBFGS([hidden, output], max_iter=400, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        logs = REACH * torch.tanh((scaled @ hidden[:-1] + hidden[-1]).relu() @ output[:-1] + output[-1])
        misfit = weights @ (1 + ((logs - errors) / USUAL_ERROR) ** 2).sqrt()
        total = misfit + WEIGHT_DECAY * (hidden[:-1].square().sum() + output[:-1].square().sum())
        total.backward()
        return total

    optimiser.step(loss)
    slopes, biases = hidden.detach().numpy()[:-1] / deviations[:, None], hidden.detach().numpy()[-1]
    unscaled = np.vstack([slopes, biases - means @ slopes])
    return Network(names, unscaled.round(4), output.detach().numpy().round(4))


def fit_torch(sweeps: Sequence[Sweep], start: Roofline) -> Roofline:
    """To a low quantile of its scores."""
    timed = [(it, _torch_score_us(it)) for it in sweeps]

    def loss(logs: np.ndarray) -> float:
        roofline = Roofline(*np.exp(logs))
        errors = np.log([time_us / roofline.time_us(it.key.problem, it.gpu) for it, time_us in timed])
        return float(np.maximum(TORCH_QUANTILE * errors, (TORCH_QUANTILE - 1) * errors).sum())

    # Left free, this share passes what any kernel reaches, and the estimate gives torch the large weights of decode.
    limits = [
        (value - 2, np.log(MOST_DRAM_SHARE) if name == "dram_share" else value + 2)
        for name, value in zip(start._fields, np.log(start), strict=True)
    ]
    found = minimize(loss, np.clip(np.log(start), *np.transpose(limits)), method="Powell", bounds=limits)
    return Roofline(*(float(f"{value:.4g}") for value in np.exp(found.x)))


def _torch_score_us(sweep: Sweep) -> float:
    """torch's kernels do not overlap, so a small one between them only adds its own time."""
    assert sweep.torch_us
    if sweep.spacing is Spacing.BACK_TO_BACK:
        return score_us(sweep.torch_us + SMALL_KERNEL_US, sweep.torch_us)
    return score_us(sweep.torch_us, sweep.torch_back_to_back_us)


def _weights(evidence: Sequence[Evidence]) -> np.ndarray:
    return np.concatenate([each.weights for each in evidence]) / len(evidence)


def _log_errors(evidence: Sequence[Evidence], constants: CostConstants) -> np.ndarray:
    return np.concatenate([np.log(each.times_us / each.estimate(constants).total_us) for each in evidence], axis=-1)
