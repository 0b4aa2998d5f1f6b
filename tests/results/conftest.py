"""Every time in these tests is made up."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from tilewright.kernels.gpu import H100
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Problem
from tilewright.results import Home, Key, Record
from tilewright.tuner.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def store(home):
    return Home.at(home).store


@pytest.fixture(scope="session")
def record():
    """Makes a record whose config is legal on an H100, and differs with `stages`."""

    def make(m=16, time_us=10.0, torch_us=12.0, *, stages=3, gpu=H100.name, problem=None, **rest):
        key = Key(gpu, problem or Problem.of(m, 4096, 1024))
        made = Record(key, PortableConfig(stages=stages), time_us, torch_us, measured_at="2026-01-01T00:00:00+00:00")
        return replace(made, **rest)

    return make


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """An empty home that the commands take for the package's own."""
    stand_in = Home.at(tmp_path / "shipped")
    for name in ("store", "dashboard"):
        monkeypatch.setattr(f"tilewright.tuner.commands.{name}.SHIPPED", stand_in)
    return stand_in


@pytest.fixture(scope="session")
def format1():
    """Files as the first release wrote them. They are never regenerated: a new format gets a new folder."""
    return Path(__file__).parent / "data" / "format1"


@pytest.fixture(scope="session")
def unprivileged():
    """The start of a command line that file permissions apply to, even for root."""
    return ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
