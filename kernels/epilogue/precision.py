"""How precisely an epilogue computes, which follows from the dtypes of the sums and of the result."""

from tilewright.kernels.cuda import read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature

BEYOND_FP32 = (DType.INT32, DType.FP64)  # results with more digits than fp32 has


def real_dtype(problem: Problem | Signature) -> DType:
    """The type in which the epilogue computes."""
    return DType.FP64 if problem.dtype is DType.FP64 or problem.out_dtype in BEYOND_FP32 else DType.FP32


def math_source(problem: Problem | Signature) -> str:
    """Defines each operation in the namespace `op`, given `Real`."""
    real = real_dtype(problem)
    quick = real is DType.FP32 and problem.out_dtype.bits < real.bits
    return read_sources(__file__, "math", "math_quick" if quick else f"math_{real}")
