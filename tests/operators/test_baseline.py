"""torch as the fallback and as the tuner's rival. On a GPU these reach its fused and 8-bit kernels."""

from functools import partial

import pytest
import torch
from calling import assert_right
from harness import Case
from torch.nn import functional

from tilewright.kernels.dtypes import DType
from tilewright.kernels.operands import operands
from tilewright.kernels.posing import View, problem_of
from tilewright.operators import api, baseline
from tilewright.operators.form import named, result_dtype

M, N, K = 32, 256, 512


def on_torch(a, b, **arguments):
    form, values, _ = api.describe(a, b, **arguments)
    given = named(form, values)
    (out,) = baseline.run(form.formula, given, result_dtype(form, given), form.fast_accum)
    return out


@pytest.fixture
def factors(draw):
    a, b = draw(M, K), draw(N, K).T
    return a, b, a.double() @ b.double()


def test_terms_and_a_wide_output(draw, factors):
    (a, b, exact), bias, c = factors, draw(N), draw(M, N)
    assert_right(on_torch(a, b, bias=bias, activation="gelu"), functional.gelu(exact + bias), roundings=3)
    assert_right(on_torch(a, b, c=c, bias=bias, beta=2), exact + 2 * c + bias, roundings=3)
    assert_right(on_torch(a, b, out_dtype=torch.float32), exact, torch.float32)
    assert torch.equal(on_torch(a.mul(4).char(), b.mul(4).char()), (16 * exact).int())


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("shapes", [((), ()), ((M, 1), (1, N)), ((M, 1), ()), ((M, 4), (4, 2))], ids=str)
def test_fp8_scales(draw, factors, shapes, fast_accum):
    a, b, _ = factors
    scale_a, scale_b = (draw(*shape, dtype=torch.float32) + 2 for shape in shapes)
    spread_a, spread_b = scale_a, scale_b
    if shapes[1] == (4, 2):
        spread_a = scale_a.repeat_interleave(128, 1)
        spread_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    fp8 = (each.to(torch.float8_e4m3fn) for each in (a, b))
    found = on_torch(*fp8, scale_a=scale_a, scale_b=scale_b, fast_accum=fast_accum)
    assert_right(found, (a.double() * spread_a) @ (b.double() * spread_b), roundings=2)


bf16 = partial(View.dense, DType.BF16)
PROBLEMS = {
    "batch": lambda: problem_of(bf16(3, M, K), bf16(3, N, K).mT),
    "residual": lambda: problem_of(bf16(M, K), bf16(N, K).mT, bf16(M, N), bias=bf16(N)),
    "gated": lambda: problem_of(bf16(M, K), bf16(N, K).mT, gated=True, activation="silu"),
    "groups of rows": lambda: problem_of(bf16(M, K), bf16(3, N, K).mT, offsets=View.dense(DType.INT32, 3)),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_rival_computes_the_problem_that_it_is_raced_on(card, device, name):
    problem = PROBLEMS[name]()
    case, slots = Case(problem, card), {}
    for slot, operand in operands(problem).items():
        dtype = getattr(torch, operand.dtype.torch_name)
        slots[slot] = torch.empty_strided(operand.shape, operand.strides, dtype=dtype, device=device)
        if slot in case.values:
            slots[slot].copy_(case.values[slot])
    (found,), (exact,) = baseline.bound(problem, slots)(), case.expected
    assert_right(found.cpu().reshape(exact.shape), exact, roundings=4)
