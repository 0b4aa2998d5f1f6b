"""Results of 32 bits and more keep their digits through an epilogue, in kernels and on torch."""

import pytest
import torch
from harness import compiled_sample
from torch.nn import functional

import tilewright.operators as ops
from tilewright.kernels.config import FamilyName
from tilewright.kernels.epilogue.on_torch import evaluate
from tilewright.kernels.epilogue.program import Program

LEAST, MOST = -(2**31), 2**31 - 1


@ops.epilogue
def shifted(acc, zero):
    return ops.math.floor((acc - zero) / 3)


def integer_cases(sums, device):
    """Arguments of `gemm`, and what they make of the sums."""
    large = torch.randint(-(2**30), 2**30, sums.shape)
    bias, c = large[0].int().to(device), large.int().to(device)
    return [
        ({"activation": "relu"}, sums.relu()),
        ({"bias": bias}, sums + large[0]),
        ({"c": c, "alpha": 16, "beta": -1}, 16 * sums - large),
        ({"c": c, "alpha": 129, "beta": 3}, (129 * sums + 3 * large).clamp(LEAST, MOST)),
        ({"alpha": -0.5}, -sums.div(2, rounding_mode="trunc")),
        ({"epilogue": shifted(zero=2**24 + 1)}, (sums - 2**24 - 1) // 3),
    ]


def operands(device):
    a, b = torch.full((16, 1041), 127, dtype=torch.int8), torch.full((16, 1041), 127, dtype=torch.int8)
    a[8:] = torch.randint(-128, 128, (8, 1041))
    b[12:] = -127
    sums = a.long() @ b.long().T
    assert sums[0, 0] == 16790289
    return a.to(device), b.to(device).T, sums


def multiply(family, card, a, b, sliced=False, **arguments):
    problem = ops.explain(a, b, **arguments).problem
    wanted = lambda config: (getattr(config, "slices", 1) > 1) == sliced  # noqa: E731
    (config,) = compiled_sample(family, problem, card.gpu, 1, where=wanted)
    return ops.gemm(a, b, config=config, **arguments).cpu()


def test_int32_results_are_exact_and_saturate(family, card, device):
    a, b, sums = operands(device)
    for arguments, expected in integer_cases(sums, device):
        assert torch.equal(multiply(family, card, a, b, **arguments), expected.int()), list(arguments)


@pytest.mark.parametrize("family", [FamilyName.HOPPER], indirect=True)
def test_the_sum_of_slices_is_as_precise(family, card, device):
    a, b, sums = operands(device)
    arguments, expected = integer_cases(sums, device)[3]
    assert torch.equal(multiply(family, card, a, b, sliced=True, **arguments), expected.int())
    check_gelu(family, card, device, sliced=True)


@pytest.mark.parametrize("family", [FamilyName.PORTABLE], indirect=True)
def test_an_fp64_result_holds_integer_sums(family, card, device):
    a, b, sums = operands(device)
    assert torch.equal(multiply(family, card, a, b, alpha=0.5, out_dtype=torch.float64), sums.double() / 2)


def test_gelu_into_fp32_is_accurate(family, card, device):
    check_gelu(family, card, device)


def check_gelu(family, card, device, sliced=False):
    x = torch.linspace(0.05, 1, 64).bfloat16()
    a, b = torch.zeros(64, 1024, dtype=x.dtype), torch.ones(16, 1024, dtype=x.dtype)
    a[:, 0] = x
    found = multiply(family, card, a.to(device), b.to(device).T, sliced, activation="gelu", out_dtype=torch.float32)
    torch.testing.assert_close(found[:, 0].double(), functional.gelu(x.double()), rtol=2**-22, atol=0)


@pytest.mark.parametrize("out_dtype", [None, torch.int32])
def test_torch_keeps_int32_sums_exact(out_dtype):
    sums, bias = torch.tensor([16790289, -(2**30) - 1], dtype=torch.int32), torch.tensor(2**24 + 1, dtype=torch.int32)
    (found,) = evaluate(Program.parse("element:int32;add acc0 in0;t0"), [sums], [bias], out_dtype)
    assert torch.equal(found.int(), sums + bias)


def test_torch_saturates_as_kernels_do_and_keeps_fp32_for_narrow_results():
    program, sums = Program.parse(";mul acc0 4.0;t0"), torch.tensor([2**30, -(2**30), 5], dtype=torch.int32)
    assert evaluate(program, [sums], [], torch.int32)[0].int().tolist() == [MOST, LEAST, 20]
    assert evaluate(program, [sums], [], torch.bfloat16)[0].dtype is torch.float32
