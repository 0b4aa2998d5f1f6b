"""The host's time for a call, beside torch's. The shape is so small that the GPU always keeps up."""

import statistics
import time
from contextlib import nullcontext

import torch
from torch.nn import functional

start = time.perf_counter()
import tilewright.operators as ops  # noqa: E402
from tilewright.operators import settings  # noqa: E402
from tilewright.operators.native import build  # noqa: E402

print(f"import, after torch: {(time.perf_counter() - start) * 1e3:.0f} ms")

CALLS, ROUNDS = 300, 21  # a round must fit in the driver's queue of launches


def tensors(*shape: int) -> list[torch.Tensor]:
    return list(torch.randn(CALLS, *shape, dtype=torch.bfloat16, device="cuda"))


def round_us(function, calls, around=nullcontext) -> float:
    torch.cuda.synchronize()
    with around():
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        return (time.perf_counter() - start) / len(calls) * 1e6


def compare(name: str, ours, torchs, *arguments: list[torch.Tensor], around=nullcontext) -> None:
    """Every call has other tensors than the last."""
    calls = list(zip(*arguments, strict=True))
    torch.testing.assert_close(ours(*calls[0]).clone(), torchs(*calls[0]), rtol=0.03, atol=1)
    rounds = [(round_us(ours, calls, around), round_us(torchs, calls)) for _ in range(ROUNDS)]
    our_us, torch_us = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {our_us:.1f} us, torch {torch_us:.1f} us, ratio {our_us / torch_us:.2f}")


ops.GlobalOptions().restore({"fallback": False, "precompile": False})
xs, weights, biases, outs = tensors(32, 256), tensors(256, 256), tensors(256), tensors(32, 256)
bs = [weight.T for weight in weights]
fp8_xs, fp8_bs = ([each.to(torch.float8_e4m3fn) for each in some] for some in (xs, bs))
scale = torch.ones((), device="cuda")
offsets = torch.tensor([8, 32], dtype=torch.int32, device="cuda")


@ops.epilogue
def scaled_residual(acc, skip, factor):
    return acc * factor + skip


compare("gemm", ops.gemm, torch.mm, xs, bs)
compare("linear", ops.linear, functional.linear, xs, weights)
compare("linear with a bias", ops.linear, functional.linear, xs, weights, biases)
compare("out=", lambda a, b, out: ops.gemm(a, b, out=out), lambda a, b, out: torch.mm(a, b, out=out), xs, bs, outs)
compare(
    "c and alpha",
    lambda a, b, c: ops.gemm(a, b, c, alpha=0.5),
    lambda a, b, c: torch.addmm(c, a, b, alpha=0.5),
    xs,
    bs,
    outs,
)
compare(
    "FP8 scales",
    lambda a, b: ops.gemm(a, b, scale_a=scale, scale_b=scale),
    lambda a, b: torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16),
    fp8_xs,
    fp8_bs,
)
compare(
    "an epilogue",
    lambda a, b, c: ops.gemm(a, b, epilogue=scaled_residual(skip=c, factor=0.5)),
    lambda a, b, c: a @ b * 0.5 + c,
    xs,
    bs,
    outs,
)
compare(
    "gated_linear",
    ops.gated_linear,
    lambda x, weight: functional.silu((halves := functional.linear(x, weight).chunk(2, 1))[0]) * halves[1],
    xs,
    weights,
)
compare(
    "grouped_gemm",
    lambda a, b: ops.grouped_gemm(a, b, offsets),
    lambda a, b: torch._grouped_mm(a, b, offsets),
    xs,
    [weight.unflatten(0, (2, -1)).mT for weight in weights],
)
build.load(settings.home())  # as in every process but a machine's first
compare("torch.mm, enabled", torch.mm, torch.mm, xs, bs, around=ops.enable)
compare("F.linear with a bias, enabled", functional.linear, functional.linear, xs, weights, biases, around=ops.enable)
print(torch.cuda.get_device_name(), ops.stats())
