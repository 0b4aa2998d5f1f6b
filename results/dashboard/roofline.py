"""How much work a problem is, and how fast a card could do it."""

from dataclasses import dataclass

from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.operands import operands
from tilewright.kernels.problem import Precision, Problem

# From the datasheets of the SXM cards, without sparsity.
_HOPPER_TFLOPS = {"16-bit": 989.0, "8-bit": 1979.0, "tf32": 494.0, "fp32": 67.0, "fp64": 67.0}
_BANDWIDTH_TB_S = {H100.name: 3.35, "NVIDIA H200": 4.8}


@dataclass(frozen=True, slots=True)
class Roof:
    name: str
    tflops: float
    tb_s: float

    def least_us(self, problem: Problem) -> float:
        return max(problem.flops / self.tflops, traffic_bytes(problem) / self.tb_s) / 1e6


def traffic_bytes(problem: Problem) -> int:
    """With every operand moved once."""
    return sum(operand.bytes for operand in operands(problem).values() if operand)


def roof(problem: Problem, gpu: Gpu) -> Roof | None:
    """None for a card whose limits are not listed here."""
    if gpu.name not in _BANDWIDTH_TB_S:
        return None
    if problem.dtype is DType.FP32 and problem.precision is Precision.TF32:
        name = "tf32"
    else:
        name = {1: "8-bit", 2: "16-bit", 4: "fp32", 8: "fp64"}[problem.dtype.bytes]
    return Roof(name, _HOPPER_TFLOPS[name], _BANDWIDTH_TB_S[gpu.name])
