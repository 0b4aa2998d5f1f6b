"""Multiplies each MxNxK on the command line, and says what ran. After `tilewright tune`, it compiles nothing."""

import sys

import torch

import tilewright.operators as ops

for shape in sys.argv[1:]:
    m, n, k = map(int, shape.split("x"))
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    product, exact = ops.gemm(x, weight.T), x.float() @ weight.float().T
    choice = ops.explain(x, weight.T)
    print(f"{shape}: {choice.family}, {choice.origin}; relative error {(product - exact).norm() / exact.norm():.1e}")
    print(f"  {choice.reason}")
print(ops.stats())
