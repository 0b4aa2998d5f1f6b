"""One real measuring process on a fake card serves most tests, since starting one takes seconds."""

from concurrent.futures import Future
from contextlib import nullcontext

import fake_card
import pytest

import tilewright.operators  # noqa: F401  (so that each test's options are its own)
from tilewright.kernels.runtime import identity
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.nvrtc import Cubin
from tilewright.tuner.cli import main
from tilewright.tuner.measure.subprocess.client import SubprocessTimer


@pytest.fixture
def no_compiles(monkeypatch):
    """The fake card runs no cubin."""
    monkeypatch.setattr(identity, "machine_code", bytes)
    built = Future()
    built.set_result(Cubin(b"", ""))
    monkeypatch.setattr(CubinCache, "start", lambda self, kernel: built)
    monkeypatch.setattr(CubinCache, "get", lambda self, kernel: built.result())


@pytest.fixture
def change_kernels(no_compiles, monkeypatch):
    return lambda: monkeypatch.setattr(identity, "machine_code", lambda image: b"other instructions")


@pytest.fixture(scope="package")
def _shared_timer():
    with SubprocessTimer(opener=fake_card.opener(fake_card.SCRIPT), hang_s=60) as timer:
        yield timer


@pytest.fixture
def timer(_shared_timer, no_compiles, monkeypatch):
    """The commands use it too."""
    for user in ("session", "commands.bench", "commands.sweep", "commands.doctor"):
        monkeypatch.setattr(f"tilewright.tuner.{user}.SubprocessTimer", lambda index=0: nullcontext(_shared_timer))
    return _shared_timer


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        found = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
