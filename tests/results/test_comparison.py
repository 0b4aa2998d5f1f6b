"""`bench --compare` fails on a regression, and only on one."""

import random
from dataclasses import replace

import pytest

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.results.comparison import Verdict, compare
from tilewright.results.runs import Measurement, Run


def row(time_us=100.0, torch_us=110.0, m=16, group="decode", **rest):
    unsupported = None if time_us else "no kernel"
    return Measurement(
        Problem.of(m, 64, 64), group, time_us=time_us, torch_us=torch_us, unsupported=unsupported, **rest
    )


def run(*rows):
    return Run("made up", H100, rows)


CASES = {
    "equal": (row(), row(), Verdict.SAME),
    "within the least change": (row(), row(102.9), Verdict.SAME),
    "slower": (row(), row(103.1), Verdict.SLOWER),
    "faster": (row(), row(96.0), Verdict.FASTER),
    "within the noise": (row(noise=0.03), row(114.0, noise=0.04), Verdict.SAME),
    "beyond the noise": (row(noise=0.03), row(116.0, noise=0.04), Verdict.SLOWER),
    "a slower machine": (row(), row(120.0, 132.0), Verdict.SAME),
    "slower than a slower machine": (row(), row(130.0, 132.0), Verdict.SLOWER),
    "a faster machine": (row(), row(50.0, 55.0), Verdict.SAME),
    "a faster torch": (row(), row(100.0, 80.0), Verdict.SAME),
    "slower, with no torch": (row(torch_us=None), row(110.0), Verdict.SLOWER),
    "a lost kernel": (row(), row(None), Verdict.NOW_UNSUPPORTED),
    "a new kernel": (row(None), row(), Verdict.NOW_SUPPORTED),
    "still no kernel": (row(None), row(None), Verdict.SAME),
}


@pytest.mark.parametrize(("old", "new", "verdict"), CASES.values(), ids=CASES)
def test_the_verdict_on_one_problem(old, new, verdict):
    found = compare(run(old), run(new))
    assert [change.verdict for change in found.problems] == [verdict]
    assert len(found.regressions) == (verdict in (Verdict.SLOWER, Verdict.NOW_UNSUPPORTED))


def test_a_regression_prints_its_figures():
    (change,) = compare(run(row()), run(row(110.0))).regressions
    assert str(change) == "16x64x64 bf16: slower, 100.00 to 110.00 us (+10.0%, tolerance 3.0%)"


def test_a_group_shows_a_drift_that_no_problem_does():
    old = [row(m=m, group=group) for m, group in enumerate(["decode"] * 9 + ["large"] * 9, 1)]
    new = [replace(each, time_us=102.0) if each.group == "large" else each for each in old]
    assert [(change.group, change.problem) for change in compare(run(*old), run(*new)).regressions] == [("large", None)]


def test_noise_alone_is_no_regression():
    def noisy():
        times_us = [(random.gauss(100, 0.5), random.gauss(110, 0.5)) for _ in range(74)]
        return run(*(row(*pair, m, str(m % 7), noise=0.005) for m, pair in enumerate(times_us, 1)))

    assert [compare(noisy(), noisy()).regressions for _ in range(20)] == [[]] * 20


def test_problems_are_matched_by_value_in_any_order():
    old = run(row(10.0, m=1), row(20.0, m=2), row(30.0, m=3))
    found = compare(old, run(row(99.0, m=4), row(20.0, m=2, group="renamed"), row(10.0, m=1)))
    assert [(change.problem.m, change.slowdown) for change in found.problems] == [(2, 1.0), (1, 1.0)]


def test_runs_with_nothing_in_common_do_not_pass():
    with pytest.raises(ArgumentError, match="a problem in common"):
        compare(run(row(m=1)), run(row(m=2)))
