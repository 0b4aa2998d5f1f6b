"""How precisely an epilogue computes, which follows from the dtypes of the sums and of the results."""

from tilewright.kernels.cuda import read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature


def real_dtype(problem: Problem | Signature) -> DType:
    """The type in which the epilogue computes."""
    return problem.epilogue.real_dtype(problem.dtype, problem.out_dtype)


def stored_dtypes(problem: Problem | Signature) -> list[DType]:
    """Of the outputs that are whole matrices."""
    dtypes = problem.epilogue.dtypes(problem.dtype, problem.out_dtype)
    return [dtypes[index] for index in problem.epilogue.stored]


def is_quick(problem: Problem | Signature) -> bool:
    """Whether the results' rounding hides the errors of approximate instructions."""
    real, dtypes = real_dtype(problem), stored_dtypes(problem) or [problem.out_dtype]
    return real is DType.FP32 and all(dtype.bits < real.bits for dtype in dtypes)


def math_source(problem: Problem | Signature) -> str:
    """Defines each operation in the namespace `op`, given `Real`."""
    return read_sources(__file__, "math", "math_quick" if is_quick(problem) else f"math_{real_dtype(problem)}")
