"""The host's time for a call, beside torch's. The shape is so small that the GPU always keeps up."""

import statistics
import time

import torch
from torch.nn import functional

start = time.perf_counter()
import tilewright.operators as ops  # noqa: E402

print(f"import, after torch: {(time.perf_counter() - start) * 1e3:.0f} ms")

CALLS, ROUNDS = 400, 25  # a round must fit in the driver's queue of launches


def tensors(*shape: int) -> list[torch.Tensor]:
    return list(torch.randn(CALLS, *shape, dtype=torch.bfloat16, device="cuda"))


def round_us(function, calls) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return (time.perf_counter() - start) / len(calls) * 1e6


def compare(name: str, ours, torchs, *arguments: list[torch.Tensor]) -> None:
    """Every call has other tensors than the last, and allocates its output."""
    calls = list(zip(*arguments, strict=True))
    torch.testing.assert_close(ours(*calls[0]), torchs(*calls[0]), rtol=0.02, atol=0.1)
    rounds = [(round_us(ours, calls), round_us(torchs, calls)) for _ in range(ROUNDS)]
    our_us, torch_us = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {our_us:.1f} us, torch {torch_us:.1f} us, ratio {our_us / torch_us:.2f}")


ops.GlobalOptions().fallback = False
xs, weights, biases = tensors(16, 256), tensors(256, 256), tensors(256)
compare("gemm", ops.gemm, torch.mm, xs, [weight.T for weight in weights])
compare("linear", ops.linear, functional.linear, xs, weights)
compare("linear with a bias", ops.linear, functional.linear, xs, weights, biases)
print(torch.cuda.get_device_name(), ops.stats())
