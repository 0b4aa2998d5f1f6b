"""Host time of choosing a kernel, and of a repeated call beside torch's."""

from itertools import count

import pytest
import torch

import tilewright.operators as ops
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.operators import dispatch, settings
from tilewright.operators.dispatch import Origin
from tilewright.results.record import Record

ROUNDS = 100


def store_winner(problem):
    config = dispatch.choose(problem, H100).config
    settings.home().store.add(Record(settings.key_of(problem, H100), config, 10.0, torch_us=20.0))


@pytest.mark.benchmark(group="choosing")
@pytest.mark.parametrize("origin", [Origin.TUNED, Origin.NEAREST, Origin.MODEL])
def test_choosing_a_kernel(benchmark, origin):
    """But for the tuned one, each round has a shape that dispatch has not seen."""
    ops.GlobalOptions().fallback = False
    for m in (1000, 2000):
        store_winner(Problem.of(m, 3000, 5000))
    shapes = {
        Origin.TUNED: lambda step: (1000, 3000, 5000),
        Origin.NEAREST: lambda step: (1001 + step, 3000, 5000),
        Origin.MODEL: lambda step: (1001 + step, 3008 + 8 * step, 5000),
    }
    problems = (Problem.of(*shapes[origin](step)) for step in count())
    choice = benchmark.pedantic(dispatch.choose, setup=lambda: ((next(problems), H100), {}), rounds=ROUNDS)
    assert choice.origin is origin


@pytest.mark.gpu
@pytest.mark.benchmark(group="a repeated call")
@pytest.mark.parametrize("multiply", [ops.gemm, torch.mm], ids=["ops.gemm", "torch.mm"])
def test_a_repeated_call(benchmark, multiply):
    """The product is so small that the card keeps up, and the host never waits for room in its queue."""
    ops.GlobalOptions().fallback = False
    a, b = torch.ones(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    out = benchmark.pedantic(multiply, (a, b), rounds=ROUNDS, iterations=100, warmup_rounds=1)
    assert out.eq(64).all()
