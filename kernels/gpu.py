"""What planning and ranking need to know about a card."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Precision, Problem

RESERVED_SMEM_BYTES = 1024  # the driver keeps this much for each resident CTA
REGISTERS_PER_SM = 65536
MAX_REGISTERS = 255  # of a thread


@dataclass(frozen=True, slots=True)
class Rates:
    """A card's peaks, from its datasheet and without sparsity. A model of time takes its own share of them."""

    dram_tb_s: float
    tflops: Mapping[str, float]  # by `arithmetic`

    def flops_per_us(self, problem: Problem) -> float:
        return self.tflops[arithmetic(problem)] * 1e6

    @property
    def bytes_per_us(self) -> float:
        return self.dram_tb_s * 1e6


def rounded_max(sharpness: float, *limits: Any) -> Any:
    """How a model of time combines limits that overlap imperfectly: lesser ones count a little, less if sharper."""
    return sum(limit**sharpness for limit in limits) ** (1 / sharpness)


def arithmetic(problem: Problem) -> str:
    """Which of a card's rates multiplies this problem's operands."""
    if problem.dtype is DType.FP32 and problem.precision is Precision.TF32:
        return "tf32"
    return {8: "8-bit", 16: "16-bit", 32: "fp32", 64: "fp64"}[problem.dtype.bits]


@dataclass(frozen=True, slots=True)
class Gpu:
    """Its fields are stored with measurements."""

    name: str
    capability: int  # 90 for sm_90
    sm_count: int
    smem_per_sm_bytes: int

    @property
    def arch(self) -> str:
        """NVRTC's target. Hopper's own instructions need the `a` variant."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def has_known_rates(self) -> bool:
        return self.name in _RATES

    @property
    def rates(self) -> Rates:
        """An unlisted card gets an H100's rates, which serve to rank and to size work but not to report."""
        return _RATES.get(self.name, _RATES[H100.name])

    def limited_to(self, sm_limit: int | None) -> Self:
        return replace(self, sm_count=min(self.sm_count, sm_limit or self.sm_count))

    def smem_per_cta_bytes(self, ctas_per_sm: int = 1) -> int:
        return self.smem_per_sm_bytes // ctas_per_sm - RESERVED_SMEM_BYTES


H100 = Gpu("NVIDIA H100 80GB HBM3", capability=90, sm_count=132, smem_per_sm_bytes=228 * 1024)

_HOPPER_SXM_TFLOPS = {"16-bit": 989.0, "8-bit": 1979.0, "tf32": 494.0, "fp32": 67.0, "fp64": 67.0}
_RATES = {H100.name: Rates(3.35, _HOPPER_SXM_TFLOPS), "NVIDIA H200": Rates(4.8, _HOPPER_SXM_TFLOPS)}
