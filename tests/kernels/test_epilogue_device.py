"""The device code of each epilogue operation, and of each conversion, against torch."""

import math

import pytest
import torch
from harness import CUBINS, launch

from tilewright.kernels.common.epilogue.precision import math_source, real_dtype
from tilewright.kernels.cuda import constants, prelude
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue import on_torch
from tilewright.kernels.epilogue.operations import ARITY
from tilewright.kernels.plan import Kernel
from tilewright.kernels.problem import Problem

THREADS = 256
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.0, 3.0, 1e-20, 1e20, -1e20, math.inf, -math.inf, math.nan]
# These err by a few units in the last place of 1, or of their argument, rather than of their result.
ABSOLUTE_ERROR = {"sin", "cos", "gelu", "gelu_tanh", "silu", "sigmoid"}


def elementwise(card, declarations, statements, given, made):
    """A kernel in which `x` and `y` are this thread's input and output, a row of `THREADS * gridDim.x` apart."""
    source = f"""{prelude()}\n{declarations}
struct Parameters {{ const {given}* x; {made}* y; }};
extern "C" __global__ void elementwise(const __grid_constant__ Parameters parameters) {{
  pdl_wait();
  const int row = {THREADS} * gridDim.x, own = {THREADS} * blockIdx.x + threadIdx.x;
  const auto x = parameters.x + own;
  const auto y = parameters.y + own;
  {statements}
}}"""
    return Kernel("elementwise", source, card.gpu.arch, THREADS)


def operations(card, out_dtype, edit=str):
    problem = Problem.of(1, 1, 1, out_dtype=out_dtype)
    real = real_dtype(problem)
    calls = (f"op::{op}({', '.join(f'x[{term} * row]' for term in range(arity))})" for op, arity in ARITY.items())
    statements = "\n".join(f"y[{index} * row] = {call};" for index, call in enumerate(calls))
    return elementwise(card, constants(Real=real) + edit(math_source(problem)), statements, real, real)


def computed(card, device, out_dtype, given, edit=str):
    found = torch.empty(len(ARITY), given.shape[1], dtype=given.dtype, device=device)
    launch(card, operations(card, out_dtype, edit), given.to(device), found, grid=given.shape[1] // THREADS)
    return dict(zip(ARITY, found.cpu(), strict=True))


def arguments(dtype):
    """Every pair of special values, then a sweep over where activations bend, then wide magnitudes."""
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=torch.float64)] * 2).T
    bends = torch.stack([torch.linspace(-20, 20, 1024), torch.randn(1024) * 3])
    wide = torch.stack([torch.randn(768) * 10 ** torch.empty(768).uniform_(-6, 6), torch.randn(768)])
    xy = torch.cat([pairs, bends, wide], dim=1)
    return torch.cat([xy, torch.randn(1, xy.shape[1])]).to(dtype)


@pytest.mark.parametrize("out_dtype", [DType.BF16, DType.FP32, DType.FP64])
def test_every_operation_agrees_with_torch(card, device, out_dtype):
    dtype = torch.float64 if out_dtype is DType.FP64 else torch.float32
    given, epsilon = arguments(dtype), torch.finfo(dtype).eps

    x, wrong = given[0].double(), {}
    for (op, arity), results in zip(ARITY.items(), computed(card, device, out_dtype, given).values(), strict=True):
        expected = on_torch.apply(op, *given[:arity].double()).to(dtype)
        absolute = 4 * epsilon * x.abs().clamp(1, 8).nan_to_num() if op in ABSOLUTE_ERROR else torch.finfo(dtype).tiny
        agrees = torch.isclose(results, expected, rtol=8 * epsilon, atol=0, equal_nan=True)
        agrees |= (results - expected).abs() <= absolute
        if op in ("sin", "cos") and out_dtype is DType.BF16:
            agrees |= x.isfinite() & (x.abs() > 2**28)  # the stated range
        if op == "ndtr":
            agrees |= (results - expected).abs() <= 12 * epsilon
        if op == "gelu":  # the limit, where torch gives infinity times 0
            agrees |= x.isinf() & torch.isclose(results.double(), x.relu())
        if not agrees.all():
            place = int((~agrees).nonzero()[0])
            wrong[op] = f"{given[:arity, place].tolist()} gave {results[place]}, not {expected[place]}"
    assert not wrong


def ulps(found, exact):
    spacing = 2 ** exact.abs().clamp(min=2.0**-126).log2().floor() * 2.0**-23
    return ((found.double() - exact).abs() / spacing).where(exact.float().isfinite(), 0)


def any_floats(count):
    values = torch.randint(-(2**31), 2**31, (3, count)).int().view(torch.float32)
    return values.where(values.isfinite(), 1.0)


def with_errors(steps):
    """The emulator's approximate instructions are exact. This moves their results as far as a GPU's may stray."""
    nudge = f"""DEVICE float nudge(float x) {{
      return abs(x) > 0x1p-126f && abs(x) < 0x1p127f ? __int_as_float(__float_as_int(x) + {steps}) : x;
    }}
    #define quick_div(...) nudge(quick_div(__VA_ARGS__))
    #define quick_sqrt(...) nudge(quick_sqrt(__VA_ARGS__))
    """

    def edit(source):
        before, after = source.split("DEVICE float refined")
        return f"{before}{nudge}DEVICE float refined{after}"

    return edit


@pytest.mark.parametrize("steps", [0, -2, 2])
def test_fp32_quotients_roots_and_sines_are_within_an_ulp(card, device, steps):
    given = any_floats(8192)
    given[0, :2048] = (torch.arange(2048) * math.pi / 2).float()  # where a sine or a cosine nearly vanishes
    found = computed(card, device, DType.FP32, given, with_errors(steps))
    for op in ("div", "sqrt", "sin", "cos"):
        exact = on_torch.apply(op, *given[: ARITY[op]].double())
        errors = ulps(found[op], exact)
        assert errors[exact.abs() >= 2.0**-100].max() < (0.501 if op in ("div", "sqrt") else 1) and errors.max() <= 2, (
            op
        )


# What torch's CUDA kernels compute, which its CPU kernels only approximate.
FORMULAS = {
    "gelu": lambda x: x * 0.5 * (1 + torch.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))),
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "softplus": lambda x: torch.where(x > 20, x, torch.log1p(torch.exp(x))),
}
WITHOUT_CANCELLATION = {
    "gelu": lambda x: x * torch.special.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def test_fp32_activations_are_as_accurate_as_torchs_in_every_range(card, device):
    edges = torch.tensor([-87, -40, -10, -5, -3, -1, -0.1, -1e-6, 1e-6, 0.1, 1, 3, 10, 100])
    x = torch.lerp(edges[:-1, None], edges[1:, None], torch.rand(len(edges) - 1, 1024))
    found = computed(card, device, DType.FP32, x.flatten().repeat(3, 1))
    for op, formula in FORMULAS.items():
        exact = WITHOUT_CANCELLATION.get(op, formula)(x.double())
        theirs = on_torch.apply(op, x.to(device)).cpu() if device.type == "cuda" else formula(x)
        ours, theirs = (ulps(results.view_as(x), exact) for results in (found[op], theirs))
        assert (ours.amax(1) <= 1.25 * theirs.amax(1) + 1).all(), op
        assert (ours.mean(1) <= 1.25 * theirs.mean(1) + 0.25).all(), op


@pytest.mark.parametrize("out_dtype", [DType.BF16, DType.FP32])
def test_no_fp32_operation_needs_a_call_or_a_stack(emulator, out_dtype):
    """Either may make ptxas serialise every wgmma of the kernel."""
    report = CUBINS.get(operations(emulator, out_dtype)).report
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
