"""Picking the shortlist: the few configs that, under the cost model, come nearest to the best on random problems."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from tilewright.kernels.gpu import H100
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.hopper.shortlist import ALIGNED_ONLY, WorkloadClass, entry_of
from tilewright.kernels.problem import Major, Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.tuner.calibration.problems import LEAST_QUANTISED, quantised_somehow, random_problems
from tilewright.tuner.workloads.fusions import with_fusion

MOST_KERNELS = 30  # with the two that sum slices and repack, one weight needs at most 32
MOST_CONFIGS = 60  # each costs a new shape some microseconds
LEADERS = 4  # of each problem, which may be picked
WHOLE_K_EVERY = 10  # problems. These stand for batch-invariant calls
SMALL_EVERY = 7  # problems. Few of the weights that are quantised are small
WORST = 3.0  # times the best, for a config that is illegal too


def _in_fp8(problem: Problem, block_scaled: bool = False) -> Problem:
    return Problem.of(problem.m, problem.n, problem.k, "e4m3", block_scaled=block_scaled)


def _fused_somehow(problem: Problem) -> Problem:
    """Which tiles spill depends on the epilogue and the majors."""
    rng = random.Random(str(problem))
    varied = replace(problem, b_major=rng.choice([Major.K, Major.K, Major.N]))
    return with_fusion(varied, rng.choice(["bias", "bias_gelu", "bias_residual", "residual"]))


VARIANTS: dict[WorkloadClass, Callable[[Problem], Problem]] = {
    WorkloadClass.QUANTISED: quantised_somehow,
    WorkloadClass.QUANTISED_GATED: lambda problem: with_fusion(quantised_somehow(problem), "gated_silu"),
    WorkloadClass.FUSED: _fused_somehow,
    WorkloadClass.TRANSPOSED: lambda problem: replace(problem, b_major=Major.N),
    WorkloadClass.GATED: lambda problem: with_fusion(problem, "gated_silu"),
    WorkloadClass.PROMOTED: lambda problem: with_fusion(_in_fp8(problem), "row_scales"),
    WorkloadClass.BLOCK_SCALED: lambda problem: _in_fp8(problem, block_scaled=True),
}


def problems_of(workload: WorkloadClass, count: int) -> list[Problem]:
    drawn = random_problems(seed=1, round_every=2)
    if workload in (WorkloadClass.QUANTISED, WorkloadClass.QUANTISED_GATED, WorkloadClass.BLOCK_SCALED):
        drawn = (it for place, it in enumerate(drawn) if it.n * it.k >= LEAST_QUANTISED or place % SMALL_EVERY == 0)
    varied = map(VARIANTS.get(workload, lambda problem: problem), drawn)
    return list(islice((problem for problem in varied if WorkloadClass.of(problem) is workload), count))


def pick(problems: Sequence[Problem], cubins: CubinCache) -> list[HopperConfig]:
    """Greedily. Every pick is compiled for each signature, so none spills."""
    configs, losses = _losses(problems)
    picks: list[HopperConfig] = []
    kernels: set[HopperConfig] = set()
    distinct = _one_of_each_signature(problems)
    is_open, least = np.ones(len(configs), bool), np.full(len(problems), np.log(WORST))
    while len(picks) < MOST_CONFIGS and (gains := np.maximum(least - losses, 0).sum(axis=1) * is_open).any():
        place = int(gains.argmax())
        config, is_open[place] = configs[place], False
        kernel = replace(config.compiled(), slices=min(config.slices, 2))  # slices are written without the epilogue
        has_room = kernel in kernels or len(kernels) < MOST_KERNELS
        if has_room and _builds(config, distinct, cubins):
            picks.append(config)
            kernels.add(kernel)
            least = np.minimum(least, losses[place])
    return picks


def entries(picks: Sequence[HopperConfig], problems: Sequence[Problem], cubins: CubinCache) -> list[dict[str, int]]:
    """As the file holds them."""
    unaligned = [replace(it, n=it.n + 1, out_aligned=False) for it in _one_of_each_signature(problems)]
    return [
        entry_of(config, problems[0].dtype) | ({} if _builds(config, unaligned, cubins) else {ALIGNED_ONLY: True})
        for config in picks
    ]


def _one_of_each_signature(problems: Sequence[Problem]) -> list[Problem]:
    return list({select(it).signature: it for it in sorted(problems, key=lambda it: it.k)}.values())


def _builds(config: HopperConfig, problems: Sequence[Problem], cubins: CubinCache) -> bool:
    takers = (it for it in problems if not FAMILY.why_illegal(config, it, H100))
    return not cubins.build(kernel for it in takers for kernel in FAMILY.kernels(config, it, H100))


def _losses(problems: Sequence[Problem]) -> tuple[list[HopperConfig], np.ndarray]:
    """Every problem's leaders, and for each of those and each problem, the log of its time over the best."""

    def suits(config: HopperConfig, index: int) -> bool:
        return not (config.splits_k and index % WHOLE_K_EVERY == 0)

    leaders = (
        islice((config for config, _ in FAMILY.ranked(problem, H100) if suits(config, index)), LEADERS)
        for index, problem in enumerate(problems)
    )
    configs = list(dict.fromkeys(config for some in leaders for config in some))
    times_us = np.full((len(configs), len(problems)), np.inf)
    for index, problem in enumerate(problems):
        runs = [suits(config, index) and not FAMILY.why_illegal(config, problem, H100) for config in configs]
        times_us[runs, index] = FAMILY.predict_us(list(compress(configs, runs)), problem, H100)
    return configs, np.log(np.minimum(times_us / times_us.min(axis=0), WORST))
