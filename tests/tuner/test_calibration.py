"""Fitting the cost model, and picking a shortlist under it."""

from dataclasses import replace

import numpy as np
import pytest

from tilewright.kernels.gpu import H100
from tilewright.kernels.hopper import cost
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.hopper.shortlist import ALIGNED_ONLY
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.results.record import Key
from tilewright.results.searches import Sweep
from tilewright.tuner.calibration import fitting, shortlisting
from tilewright.tuner.calibration.problems import calibration_problems, untuned_problems
from tilewright.tuner.workloads import read_workloads

PROBLEMS = [Problem.of(8, 9216, 5120), Problem.of(300, 2560, 1152), Problem.of(5000, 3328, 2816)]


def test_no_problem_of_a_suite_is_fitted_on():
    suites = read_workloads("dense", "untuned", "batched", "fused", "scaled", "grouped").problems
    fitted_on = [*calibration_problems(), *untuned_problems()]
    assert not {(it.n, it.k) for it in fitted_on} & {(it.n, it.k) for it in suites}


def test_a_fit_finds_the_rate_of_a_card_with_slower_memory():
    slower, evidence = replace(cost.fitted(), dram_rate=cost.fitted().dram_rate / 2), []
    for problem in PROBLEMS:
        work = fitting.work_of(Sweep(Key(H100.name, problem), H100, ""), FAMILY.configs(problem, H100)[::20])
        evidence.append(fitting.Evidence(work, cost.Estimate(work, slower).total_us))
    assert fitting.fit_constants(evidence, cost.fitted()).dram_rate == pytest.approx(slower.dram_rate, rel=0.02)


def test_a_correction_learns_what_the_estimate_lacks_and_carries_it_to_another_problem():
    def slow_when_swapped(problem):
        work = fitting.work_of(Sweep(Key(H100.name, problem), H100, ""), FAMILY.configs(problem, H100)[::20])
        return fitting.Evidence(work, cost.Estimate(work, cost.fitted()).total_us * (1 + 0.15 * work.c.swap))

    network = fitting.fit_correction(list(map(slow_when_swapped, PROBLEMS)), cost.fitted())
    unseen = slow_when_swapped(Problem.of(900, 5120, 1536))
    estimate = cost.Estimate(unseen.work, cost.fitted())
    assert estimate.total_us * network.factors(estimate) == pytest.approx(unseen.times_us, rel=0.02)


def test_a_pick_that_spills_only_with_an_unaligned_output_is_marked(monkeypatch, tmp_path):
    picks = FAMILY.shortlist(PROBLEMS[2], H100)[:2]
    spilling = FAMILY.kernels(picks[0], Problem.of(5000, 3329, 2816), H100)
    monkeypatch.setattr(CubinCache, "build", lambda self, kernels: set(kernels) & set(spilling))
    entries = shortlisting.entries(picks, PROBLEMS, CubinCache(tmp_path))
    assert [ALIGNED_ONLY in entry for entry in entries] == [True, False]


def test_a_shortlist_passes_over_a_kernel_that_spills(monkeypatch, tmp_path):
    def pick(spilling):
        monkeypatch.setattr(CubinCache, "build", lambda self, kernels: set(kernels) & set(spilling))
        return shortlisting.pick(PROBLEMS, CubinCache(tmp_path))

    picks = pick(())
    for problem in PROBLEMS[1:]:  # the first stands for a batch-invariant call
        legal = [config for config in picks if not FAMILY.why_illegal(config, problem, H100)]
        assert np.min(FAMILY.predict_us(legal, problem, H100)) == pytest.approx(FAMILY.ranked(problem, H100)[0][1])
    assert picks[0] not in pick(FAMILY.kernels(picks[0], PROBLEMS[0], H100))
