"""The device code of each epilogue operation, and of each conversion, against torch."""

import math

import pytest
import torch
from harness import CUBINS, launch

from tilewright.kernels.cuda import constants, prelude, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue import on_torch
from tilewright.kernels.epilogue.program import ARITY
from tilewright.kernels.plan import Kernel

THREADS = 256
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.0, 3.0, 1e-20, 1e20, -1e20, math.inf, -math.inf, math.nan]
# These err by a few units in the last place of 1, or of their argument, rather than of their result.
ABSOLUTE_ERROR = {"sin", "cos", "gelu", "gelu_tanh", "silu", "sigmoid"}


def elementwise(card, declarations, statements, given, made):
    """A kernel in which `x` and `y` are this thread's input and output, a row of `THREADS * gridDim.x` apart."""
    source = f"""{prelude()}\n{declarations}
struct Parameters {{ const {given}* x; {made}* y; }};
extern "C" __global__ void elementwise(const __grid_constant__ Parameters parameters) {{
  wait_for_earlier_kernels();
  const int row = {THREADS} * gridDim.x, own = {THREADS} * blockIdx.x + threadIdx.x;
  const auto x = parameters.x + own;
  const auto y = parameters.y + own;
  {statements}
}}"""
    return Kernel("elementwise", source, card.gpu.arch, THREADS)


def operations(card, real):
    calls = (f"op::{op}({', '.join(f'x[{term} * row]' for term in range(arity))})" for op, arity in ARITY.items())
    statements = "\n".join(f"y[{index} * row] = {call};" for index, call in enumerate(calls))
    return elementwise(card, constants(Real=real) + read_sources(on_torch.__file__, "math"), statements, real, real)


def arguments(dtype):
    """Every pair of special values, then a sweep over where activations bend, then wide magnitudes."""
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=torch.float64)] * 2).T
    bends = torch.stack([torch.linspace(-20, 20, 1024), torch.randn(1024) * 3])
    wide = torch.stack([torch.randn(768) * 10 ** torch.empty(768).uniform_(-6, 6), torch.randn(768)])
    xy = torch.cat([pairs, bends, wide], dim=1)
    return torch.cat([xy, torch.randn(1, xy.shape[1])]).to(dtype)


@pytest.mark.parametrize("real", [DType.FP32, DType.FP64])
def test_every_operation_agrees_with_torch(card, device, real):
    dtype = getattr(torch, real.torch_name)
    given, epsilon = arguments(dtype), torch.finfo(dtype).eps
    found = torch.empty(len(ARITY), given.shape[1], dtype=dtype, device=device)
    launch(card, operations(card, real), given.to(device), found, grid=given.shape[1] // THREADS)

    x, wrong = given[0].double(), {}
    for (op, arity), results in zip(ARITY.items(), found.cpu(), strict=True):
        expected = on_torch.apply(op, *given[:arity].double()).to(dtype)
        absolute = 4 * epsilon * x.abs().clamp(1, 8).nan_to_num() if op in ABSOLUTE_ERROR else torch.finfo(dtype).tiny
        agrees = torch.isclose(results, expected, rtol=8 * epsilon, atol=0, equal_nan=True)
        agrees |= (results - expected).abs() <= absolute
        if op in ("sin", "cos") and real is DType.FP32:
            agrees |= x.isfinite() & (x.abs() > 2**28)  # the stated range
        if op == "gelu":
            agrees |= x.isinf() & torch.isclose(
                results.double(), x.relu()
            )  # the limit, where torch gives infinity times 0
        if not agrees.all():
            place = int((~agrees).nonzero()[0])
            wrong[op] = f"{given[:arity, place].tolist()} gave {results[place]}, not {expected[place]}"
    assert not wrong


def test_no_fp32_operation_needs_a_call_or_a_stack(emulator):
    """Either would make ptxas serialise every wgmma of the kernel."""
    report = CUBINS.get(operations(emulator, DType.FP32)).report
    assert report.count("stack frame") == report.count(" 0 bytes stack frame") == 1


@pytest.mark.parametrize("narrow", [DType.BF16, DType.FP16, DType.E4M3, DType.E5M2])
def test_conversions_agree_with_torch(card, device, narrow):
    if narrow.is_fp8 and card.gpu.capability < 89:
        pytest.skip("FP8 needs sm_89.")
    dtype, count = getattr(torch, narrow.torch_name), 256**narrow.bytes
    codes = torch.arange(count).to(torch.int16 if narrow.bytes == 2 else torch.uint8).view(dtype)
    widened = torch.empty(count, device=device)
    kernel = elementwise(card, "", "*y = widen(*x);", narrow, "fp32")
    launch(card, kernel, codes.to(device), widened, grid=count // THREADS)
    torch.testing.assert_close(widened.cpu(), codes.float(), rtol=0, atol=0, equal_nan=True)

    exact = codes.double()[torch.randperm(count)[:THREADS]]
    half_step = 2 ** exact.abs().log2().floor() * torch.finfo(dtype).eps / 2
    given = torch.cat([exact + half_step * steps for steps in (0, 0.9, 1, 1.1)] + [exact * 1000]).float()
    narrowed = torch.empty(len(given), dtype=dtype, device=device)
    kernel = elementwise(card, "", f"*y = narrow<{narrow}>(*x);", "fp32", narrow)
    launch(card, kernel, given.to(device), narrowed, grid=len(given) // THREADS)
    largest = torch.finfo(dtype).max if narrow.is_fp8 else math.inf
    expected = given.clamp(-largest, largest).to(dtype).float()
    torch.testing.assert_close(narrowed.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)
