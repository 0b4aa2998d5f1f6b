"""What the operators cost the host."""

import gc
import json
import subprocess
import sys

import pytest

import tilewright.operators as ops
from tilewright.operators import launch_cache

# Each child imports afresh. The first compiles bytecode, and a busy machine may slow any of them.
IMPORTS = """
import json, os, sys, time, torch
torch_s = time.thread_time()
before, sys.dont_write_bytecode, sys.pycache_prefix = set(sys.modules), False, sys.argv[1]
for _ in range(4):
    if os.fork() == 0:
        start = time.thread_time()
        import tilewright.operators as ops
        import_s = time.thread_time() - start
        a = torch.ones(8, 8, requires_grad=True)
        ops.gemm(a, a).sum().backward()
        from tilewright.kernels.gpu import H100
        from tilewright.kernels.problem import Problem
        ops.dispatch.choose(Problem.of(100, 4096, 4096), H100)
        print(json.dumps([import_s / torch_s, sorted(set(sys.modules) - before)]), flush=True)
        os._exit(0)
    os.wait()
"""


def test_the_import_is_quick_and_calls_import_nothing_heavy(tmp_path):
    done = subprocess.run([sys.executable, "-P", "-c", IMPORTS, tmp_path], capture_output=True, text=True, check=True)
    share_of_torchs_time, modules = min(map(json.loads, done.stdout.splitlines()))
    assert not {"optuna", "pandas", "sympy", "plotly", "scipy", "torch._dynamo", "tilewright.tuner"} & set(modules)
    assert share_of_torchs_time < 0.1  # 150 ms where torch takes 1.5 s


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
