"""torch's way to a problem, put through torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.kernels.problem import Problem
from tilewright.operators import fallback
from tilewright.tuner.measure.operand_sets import Slots


def binder(problem: Problem, example: Slots) -> Callable[[Slots], Callable[[], Any]]:
    """Like `fallback.bound`. The baseline is traced first, so that Dynamo sees its tensor operations and no more."""
    from torch.fx.experimental.proxy_tensor import make_fx

    names = [slot for slot, value in example.items() if isinstance(value, torch.Tensor)]

    def eager(*tensors: torch.Tensor) -> fallback.Outputs:
        return fallback.bound(problem, example | dict(zip(names, tensors, strict=True)))()

    torch.compiler.reset()  # past a few problems, Dynamo would stop compiling
    compiled = torch.compile(make_fx(eager)(*map(example.get, names)), dynamic=False, fullgraph=True)
    return lambda slots: partial(compiled, *map(slots.get, names))
