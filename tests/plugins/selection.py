"""How much is tested: `--test-level` sets the size of samples, and `--shard` splits a run."""

import argparse
import os
import re
from enum import Enum

import pytest


class Level(Enum):
    L0 = 0  # every commit
    L1 = 1  # nightly
    L2 = 2  # before a release

    def pick(self, l0, l1, l2):
        return (l0, l1, l2)[self.value]


def parse_level(text):
    if text not in Level.__members__:
        raise argparse.ArgumentTypeError(f"expected L0, L1 or L2, but got {text!r}")
    return Level[text]


def parse_shard(text):
    parts = re.fullmatch(r"(\d+)/(\d+)", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"expected i/n with i from 1 to n, but got {text!r}")
    return int(parts[1]), int(parts[2])


def pytest_addoption(parser):
    parser.addoption(
        "--test-level",
        type=parse_level,
        default=os.environ.get("TILEWRIGHT_TEST_LEVEL") or "L0",
        help="L0, L1 or L2: how much of the config space is sampled (default: TILEWRIGHT_TEST_LEVEL, else L0)",
    )
    parser.addoption("--shard", type=parse_shard, default="1/1", help="i/n: run every n-th test, from the i-th")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("shard")
    config.hook.pytest_deselected(items=[item for place, item in enumerate(items) if place % count != index - 1])
    items[:] = items[index - 1 :: count]


@pytest.fixture(scope="session")
def level(pytestconfig):
    """`level.pick(3, 30, 300)` is a count for this run's level."""
    return pytestconfig.getoption("test_level")
