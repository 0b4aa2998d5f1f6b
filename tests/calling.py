"""Operands and comparisons for tests that call the operators."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.nn import functional

import tilewright.operators as ops
from tilewright.kernels.arguments.keywords import split_keywords
from tilewright.operators import fallback
from tilewright.operators.tensors import describe

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def draw(*shape, device, dtype=torch.bfloat16):
    """Quarters between -1 and 1. Every dtype holds them, and sums of their products are exact in any order."""
    return (torch.randint(-4, 5, shape, device=device) / 4).to(dtype)


def assert_right(found, exact, dtype=torch.bfloat16, roundings=1):
    """`found` is the fp64 tensor `exact`, but for rounding to `dtype`."""
    assert (found.dtype, found.shape, found.device) == (dtype, exact.shape, exact.device)
    size, eps = float(exact.detach().abs().mean().nan_to_num()), torch.finfo(dtype).eps
    working_eps = 2**-44 if dtype is torch.float64 else 2**-18
    rounded_earlier = 2 * eps * (roundings - 1)
    atol = (size + 1) * working_eps + size * rounded_earlier
    torch.testing.assert_close(found.double(), exact, rtol=roundings * eps / 2 + working_eps, atol=atol)


@contextmanager
def on_our_kernels(calls):
    """Exactly that many calls are made inside it, and torch runs none of them."""
    before = ops.stats().families
    yield
    made = {family: count - before[family] for family, count in ops.stats().families.items()}
    assert (sum(made.values()), made["torch"]) == (calls, 0)


def on_torch(a, b, **arguments):
    (out,) = fallback.run(describe(*split_keywords(a, b, **arguments)))
    return out
