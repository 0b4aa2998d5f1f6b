"""The scripts of docs/examples run to their end. With no GPU they run small, on the host's tensors."""

import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


class HostEvent:
    def __init__(self, enable_timing):
        self.synchronize = lambda: None

    def record(self):
        self.time_s = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time_s - self.time_s) * 1e3


class HostGraph:
    def replay(self):
        pass


@contextmanager
def host_capture(graph):
    yield


@pytest.fixture
def run(device, kernels_only, monkeypatch, capsys):
    stand_ins = {"Event": HostEvent, "CUDAGraph": HostGraph, "graph": host_capture, "get_device_name": str}
    for name, stand_in in (stand_ins | {"synchronize": str}).items() if device.type == "cpu" else ():
        monkeypatch.setattr(torch.cuda, name, stand_in)

    def run(name, *arguments, smaller=None):
        source = (EXAMPLES / name).read_text(encoding="utf-8").replace('"cuda"', f'"{device.type}"')
        for old, new in (smaller or {}).items():
            assert old in source
            source = source.replace(old, new)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        exec(compile(source, name, "exec"), {"__name__": "__main__"})
        return capsys.readouterr().out

    yield run
    torch.set_default_dtype(torch.float32)


def test_dispatch(run):
    assert float(re.search(r"24x48x64: .* relative error (\S+)", run("dispatch.py", "24x48x64"))[1]) < 2**-8


def test_host_time(run, monkeypatch):
    monkeypatch.setattr("tilewright.operators.native.build.load", lambda home: None)
    printed = run("host_time.py", smaller={"300, 21": "2, 1", "256": "64"})
    assert printed.count("ratio") == 11


def test_llama(run):
    smaller = {"4096, 14336, 128256, 32, 8, 128": "64, 64, 64, 4, 2, 16", "ROUNDS = 7": "ROUNDS = 1"}
    printed = run("llama.py", "--layers", "1", "--tokens", "16", "--batch", "2", smaller=smaller)
    assert [float(difference) < 0.02 for difference in re.findall(r"differ by (\S+)", printed)] == [True, True]


def test_quantized(run):
    smaller = {"LLAMA_8B + LLAMA_70B": "[(128, 256)]", "200 << 20": "1", "(128, 256, 2048, 4096)": "(8,)"}
    smaller |= {"ROUNDS = 5": "ROUNDS = 1", "BURST_US = 1000": "BURST_US = 0"}
    assert run("quantized.py", "layers", smaller=smaller).count("times bf16") == 2


def test_fp32_errors(run):
    shapes = "(4096, 4096, 4096), (4096, 4096, 256), (1024, 1024, 2048)"
    printed = run("fp32_errors.py", smaller={shapes: "(8, 8, 128)", "5, 1e11, 0.025": "1, 0, 0"})
    errors = [float(error) for error in re.findall(r"\| (\d\S*) \(", printed)]
    assert len(errors) == 15 and max(errors) < 12
