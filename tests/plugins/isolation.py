"""Every test is seeded, has a home folder of its own, and leaves the global options as it found them."""

import random
import sys
import zlib
from pathlib import Path
from tempfile import mkdtemp

import hypothesis
import numpy as np
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed(request):
    """It follows from the test's name, so it is the same in any order and in any shard."""
    value = zlib.crc32(request.node.nodeid.encode())
    random.seed(value)
    np.random.seed(value)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(value)
    return value


@pytest.fixture(autouse=True)
def home(tmp_path_factory):
    folder = Path(mkdtemp(prefix="home", dir=tmp_path_factory.getbasetemp()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_HOME", str(folder))
        patch.setenv("TILEWRIGHT_PRECOMPILE", "0")  # it would keep every core busy
        yield folder


@pytest.fixture(autouse=True)
def _own_options(home):
    # Tests of the lower packages alone do not pay for importing torch.
    if not hasattr(sys.modules.get("tilewright.operators"), "GlobalOptions"):
        yield
        return
    options = sys.modules["tilewright.operators"].GlobalOptions()
    saved = options.save()
    options.home, options.precompile = home, False
    yield
    options.restore(saved)
