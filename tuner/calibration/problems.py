"""Seeded random problems, so that neither the cost model nor the shortlist is made for a suite."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np

from tilewright.kernels.problem import Major, Problem
from tilewright.tuner.workloads import read_workloads
from tilewright.tuner.workloads.fusions import with_fusion

MOST_ROWS = 8192
SIDES = (256, 32768)  # of a weight
MOST_WEIGHTS = 150e6  # elements
SIDE_STEP = 128
BRIEF_FLOPS = 3e11  # a longer call teaches no more, and takes longer to time
PLAIN_SWEEPS = 28


def random_problems(seed: int, round_every: int = 0) -> Iterator[Problem]:
    """Layers in bf16, log-uniform in each size. None has the weight of a problem on which speed is stated."""
    rng = random.Random(seed)

    def log_uniform(least: int, most: int, step: int = 1) -> int:
        return step * round(math.exp(rng.uniform(math.log(least), math.log(most))) / step)

    for drawn in count(1):
        m, n, k = log_uniform(1, MOST_ROWS), log_uniform(*SIDES, SIDE_STEP), log_uniform(*SIDES, SIDE_STEP)
        if round_every and drawn % round_every == 0:  # as the sizes of real batches and models mostly are
            m, n, k = _rounded(m, bits=2), _rounded(n, bits=3), _rounded(k, bits=3)
        if n * k <= MOST_WEIGHTS and (n, k) not in _suites_weights():
            yield Problem.of(m, n, k)


def calibration_problems() -> list[Problem]:
    """Plain problems over a ladder of M, and then one for each other term of the cost model."""
    drawn = random_problems(seed=0)
    ladder = np.geomspace(4, MOST_ROWS, PLAIN_SWEEPS).round().astype(int).tolist()
    return [
        *(next(it for other in drawn if (it := other.with_m(m)).flops < BRIEF_FLOPS) for m in ladder),
        replace(Problem.of(2304, 2560, 2816), a_major=Major.M, b_major=Major.N),
        Problem.of(1500, 3001, 1283),
        Problem.of(384, 320, 96, batch=120),
        with_fusion(Problem.of(3000, 2816, 896), "bias_gelu"),
        with_fusion(Problem.of(700, 2688, 2560), "gated_silu"),
        with_fusion(Problem.of(1800, 5120, 3328, "e4m3"), "row_scales"),
        Problem.of(1800, 5120, 3328, "e4m3", block_scaled=True),
        Problem.of(48, 5120, 6656, "e4m3", block_scaled=True),
    ]


def _rounded(size: int, bits: int) -> int:
    unit = 1 << max(0, size.bit_length() - bits)
    return unit * round(size / unit)


@cache
def _suites_weights() -> set[tuple[int, int]]:
    return {(problem.n, problem.k) for problem in read_workloads("dense", "untuned").problems}
