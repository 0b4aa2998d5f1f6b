"""The `gpu` mark, and the record that a run on a GPU leaves behind."""

import json
from collections import Counter
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tilewright.kernels.errors import SetupError
from tilewright.kernels.family import GENERATED, family
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime import driver, identity
from tilewright.kernels.runtime.cache import CubinCache

RECORD_FORMAT = 1
_ON_GPU = ("on_gpu", True)  # a property of a test's reports, which is how it reaches xdist's controller


@cache
def why_no_gpu():
    try:
        driver.describe(0)
    except SetupError as error:
        return str(error)
    import torch

    return None if torch.cuda.is_available() else "This build of torch has no CUDA."


def count_as_gpu_test(item):
    item.user_properties.append(_ON_GPU)


def fingerprints(gpu):
    """Of one kernel of each family, which dates the run: no single hash stands for all that the tests compile."""
    problem = Problem.of(4096, 4096, 4096)
    takers = [family(name) for name in GENERATED if not family(name).why_unsupported(problem, gpu)]
    with TemporaryDirectory() as folder:
        cubins = CubinCache(Path(folder))
        return {it.name: identity.fingerprint(it.shortlist(problem, gpu)[0], problem, gpu, cubins) for it in takers}


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-record",
        type=Path,
        help="the file to which a run on a GPU appends its outcome (default: results/gpu_tests.jsonl)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped without one")
    if not hasattr(config, "workerinput"):
        path = config.getoption("gpu_record") or config.rootpath / "results" / "gpu_tests.jsonl"
        config.pluginmanager.register(Recorder(path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if reason := why_no_gpu():
            pytest.skip(f"Needs a GPU. {reason}")
        count_as_gpu_test(item)


class Recorder:
    def __init__(self, path):
        self.path = path
        self.outcomes = {}

    def pytest_runtest_logreport(self, report):
        if _ON_GPU in map(tuple, report.user_properties) and (report.when == "call" or not report.passed):
            self.outcomes[report.nodeid] = "xfailed" if hasattr(report, "wasxfail") else report.outcome

    def pytest_sessionfinish(self, session):
        if not self.outcomes:
            return
        record = {
            "format": RECORD_FORMAT,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "gpu": driver.describe(0).name,
            "driver": driver.driver_version(),
            "fingerprints": fingerprints(driver.describe(0)),
            "level": session.config.getoption("test_level").name,
            "outcomes": Counter(self.outcomes.values()),
            "failed": sorted(test for test, outcome in self.outcomes.items() if outcome == "failed"),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
