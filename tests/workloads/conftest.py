from pathlib import Path

import pytest

from tilewright.tuner.workloads import ReadSettings, read_workloads


@pytest.fixture
def data():
    """`llama/` holds three recordings of one H100 run of a one-layer Llama, and the calls that the run made."""
    return Path(__file__).parent / "data"


@pytest.fixture
def read(tmp_path):
    """The workload in a file with this content, whose name gives no hint of its format."""

    def read(content, **settings):
        path = tmp_path / "given"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_workloads(path, settings=ReadSettings(**settings))

    return read
