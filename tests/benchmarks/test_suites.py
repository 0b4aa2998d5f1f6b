"""The built-in suites on a GPU, raced as `tilewright bench` races them. The times shown are the card's, not the host's.

An ordinary test run takes the first problem of each suite, and `--benchmark-only` takes them all.
"""

from dataclasses import asdict

import pytest

from tilewright.tuner.bench.running import bench_each
from tilewright.tuner.measure.subprocess.client import SubprocessTimer
from tilewright.tuner.workloads import read_workloads
from tilewright.tuner.workloads.suites import SUITES

_card_time_s = [0.0]


def card_clock():
    """pytest-benchmark times by reading a clock before and after. This one moves by what the card was busy for."""
    return _card_time_s[0]


def pytest_generate_tests(metafunc):
    most = None if metafunc.config.getoption("benchmark_only") else 1
    cases = {
        f"{suite}-{entry.group}-{place}-{entry.problem.m}x{entry.problem.n}x{entry.problem.k}": entry
        for suite in SUITES
        for place, entry in enumerate(list(read_workloads(suite))[:most])
    }
    metafunc.parametrize("entry", cases.values(), ids=list(cases))


@pytest.fixture(scope="module")
def timer():
    with SubprocessTimer() as timer:
        yield timer


@pytest.mark.gpu
@pytest.mark.benchmark(timer=card_clock)
def test_gemm(benchmark, timer, entry):
    def race():
        (bench_row,) = bench_each(timer, [entry])
        assert bench_row.own.time_us, bench_row.own.unsupported
        _card_time_s[0] += bench_row.own.time_us / 1e6
        return bench_row.own

    benchmark.group = entry.group
    measurement = benchmark.pedantic(race)  # one round, which is the median of the race's own
    benchmark.extra_info["tilewright"] = {"gpu": asdict(timer.gpu), "measurement": measurement.to_json()}
