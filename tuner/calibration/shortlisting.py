"""Picking the shortlist: the few configs that, under the cost model, come nearest to the best on random problems."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import cast

import numpy as np

from tilewright.kernels.gpu import H100
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.hopper.shortlist import ALIGNED_ONLY, WorkloadClass, entry_of
from tilewright.kernels.hopper.tilings import tiling_of, with_most_stages
from tilewright.kernels.problem import Major, Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.tma.selection import Selection
from tilewright.results.searches import Sweep
from tilewright.tuner.calibration.problems import LEAST_QUANTISED, quantised_somehow, random_problems
from tilewright.tuner.workloads.fusions import with_fusion

MOST_KERNELS = 30  # with the two that sum slices and repack, one weight needs at most 32
MOST_CONFIGS = 60  # each costs a new shape some microseconds
LEADERS = 4  # of each problem, which may be picked
WHOLE_K_EVERY = 10  # problems. These stand for batch-invariant calls
LEAST_SWEEPS = 2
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
    WorkloadClass.QUANTISED_NARROW: quantised_somehow,
    WorkloadClass.QUANTISED_WIDE: quantised_somehow,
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
    varied = map(VARIANTS.get(workload, lambda problem: problem), drawn)
    likely = (it for place, it in enumerate(varied) if place % SMALL_EVERY == 0 or not _is_small_for_its_format(it))
    return list(islice((problem for problem in likely if WorkloadClass.of(problem) is workload), count))


def _is_small_for_its_format(problem: Problem) -> bool:
    return bool(problem.weight_format or problem.block_scaled) and problem.n * problem.k < LEAST_QUANTISED


def timed_kernels(sweeps: Iterable[Sweep]) -> set[HopperConfig]:
    """Those that several sweeps hold. A model that was fitted on few kernels is too hopeful about the others."""
    counts = Counter(kernel for it in sweeps for kernel in {_kernel(cast(HopperConfig, c)) for c in it.outcomes()})
    return {kernel for kernel, count in counts.items() if count >= LEAST_SWEEPS}


def pick(problems: Sequence[Problem], cubins: CubinCache, among: Set[HopperConfig] = frozenset()) -> list[HopperConfig]:
    """Greedily, `among` these kernels if there are any. Every pick is compiled for each signature, so none spills."""
    configs, losses = _losses(problems, among)
    picks: list[HopperConfig] = []
    kernels: set[HopperConfig] = set()
    distinct = _one_of_each_signature(problems)
    is_open, least = np.ones(len(configs), bool), np.full(len(problems), np.log(WORST))
    while len(picks) < MOST_CONFIGS and (gains := np.maximum(least - losses, 0).sum(axis=1) * is_open).any():
        place = int(gains.argmax())
        config, is_open[place] = configs[place], False
        kernel = _kernel(config)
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


def _kernel(config: HopperConfig) -> HopperConfig:
    """As a shortlist counts them. Stages follow from the signature, and slices are written without the epilogue."""
    return replace(config.compiled(), stages=0, slices=min(config.slices, 2))


def _one_of_each_signature(problems: Sequence[Problem]) -> list[Problem]:
    return list({select(it).signature: it for it in sorted(problems, key=lambda it: it.k)}.values())


def _builds(config: HopperConfig, problems: Sequence[Problem], cubins: CubinCache) -> bool:
    takers = ((own, it) for it in problems if (own := _as_listed(config, it)))
    return not cubins.build(kernel for own, it in takers for kernel in FAMILY.kernels(own, it, H100))


def _as_listed(config: HopperConfig, problem: Problem) -> HopperConfig | None:
    """What its entry stands for with this problem, whose signature decides the stages."""
    own = _restaged(config, select(problem))
    return own if own and not FAMILY.why_illegal(own, problem, H100) else None


@cache
def _restaged(config: HopperConfig, selection: Selection) -> HopperConfig | None:
    return with_most_stages(config, selection, H100) if tiling_of(config, selection) else None


def _losses(problems: Sequence[Problem], among: Set[HopperConfig]) -> tuple[list[HopperConfig], np.ndarray]:
    """Every problem's leaders, and for each of those and each problem, the log of its time over the best."""

    def suits(config: HopperConfig, index: int) -> bool:
        return not (config.splits_k and index % WHOLE_K_EVERY == 0)

    def may_lead(config: HopperConfig, index: int) -> bool:
        # The block-scaled sweeps are too small to show what a band costs whose A outgrows L2.
        is_tall = problems[index].block_scaled and config.band > HopperConfig.band
        return suits(config, index) and not is_tall and (not among or _kernel(config) in among)

    leaders = (
        islice((config for config, _ in FAMILY.ranked(problem, H100) if may_lead(config, index)), LEADERS)
        for index, problem in enumerate(problems)
    )
    configs = list({replace(config, stages=0): config for some in leaders for config in some}.values())
    times_us = np.full((len(configs), len(problems)), np.inf)
    for index, problem in enumerate(problems):
        own = [_as_listed(config, problem) if suits(config, index) else None for config in configs]
        times_us[list(map(bool, own)), index] = FAMILY.predict_us(list(filter(None, own)), problem, H100)
    return configs, np.log(np.minimum(times_us / times_us.min(axis=0), WORST))
