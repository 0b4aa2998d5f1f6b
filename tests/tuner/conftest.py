"""One real measuring process on a fake card serves most tests, since starting one takes seconds."""

from concurrent.futures import Future
from contextlib import nullcontext

import fake_card
import pytest

import tilewright.operators  # noqa: F401  (so that each test's options are its own)
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.nvrtc import Cubin
from tilewright.tuner.cli import main
from tilewright.tuner.measure.worker import Worker


@pytest.fixture
def no_compiles(monkeypatch):
    """The fake card runs no cubin."""
    built = Future()
    built.set_result(Cubin(b"", ""))
    monkeypatch.setattr(CubinCache, "start", lambda self, kernel: built)
    monkeypatch.setattr(CubinCache, "get", lambda self, kernel: built.result())


@pytest.fixture(scope="package")
def _shared_worker():
    with Worker(opener=fake_card.opener(fake_card.SCRIPT), hang_s=60) as worker:
        yield worker


@pytest.fixture
def worker(_shared_worker, no_compiles, monkeypatch):
    """The commands use it too."""
    for user in ("tuning.workload", "commands.bench", "commands.sweep", "commands.doctor"):
        monkeypatch.setattr(f"tilewright.tuner.{user}.Worker", lambda index=0: nullcontext(_shared_worker))
    return _shared_worker


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        found = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
