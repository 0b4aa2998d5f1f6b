"""What the operators cost the host."""

import gc
import json
import subprocess
import sys

import pytest

import tilewright.operators as ops
from tilewright.operators import launch_cache

IMPORTS = """
import json, sys, torch
before = set(sys.modules)
import tilewright.operators as ops
a = torch.ones(8, 8, requires_grad=True)
ops.gemm(a, a).sum().backward()
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
ops.dispatch.choose(Problem.of(100, 4096, 4096), H100)
print(json.dumps(sorted(set(sys.modules) - before)))
"""


def test_the_import_and_calls_import_nothing_heavy():
    done = subprocess.run([sys.executable, "-P", "-c", IMPORTS], capture_output=True, text=True, check=True)
    heavy = {"optuna", "pandas", "sympy", "plotly", "scipy", "transformers", "torch._dynamo", "tilewright.tuner"}
    assert not heavy & set(json.loads(done.stdout))


@pytest.mark.usefixtures("kernels_only")
def test_memory_stays_flat_while_shapes_keep_changing(level, card, monkeypatch, draw):
    """A million calls at L2. Nothing is launched, since only the host is under test."""
    monkeypatch.setattr(card, "launcher", lambda *_: lambda stream: None)
    launch_cache.forget()
    monkeypatch.setattr(launch_cache, "MOST_LAUNCHES", 32)
    shapes, repeats = level.pick((200, 2), (5000, 2), (25_000, 20))
    memory, weight = draw(24 * 8 * (2 * shapes + 8)), draw(48, 64)

    def blocks_after(pitches):
        for pitch in pitches:
            x = memory.as_strided((17 + pitch % 8, 64), (64 + 8 * pitch, 1))
            for _ in range(repeats):
                ops.linear(x, weight)
        gc.collect()
        return sys.getallocatedblocks()

    settled = blocks_after(range(shapes))
    assert blocks_after(range(shapes, 2 * shapes)) - settled < 200
