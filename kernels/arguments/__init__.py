"""From a call's keywords to its `GemmArgs`, and from those to its `Problem`, for tensors and files of shapes alike."""

from typing import Any

from tilewright.kernels.arguments.batching import make_problem
from tilewright.kernels.arguments.keywords import bind, split_keywords
from tilewright.kernels.arguments.views import View
from tilewright.kernels.problem import Problem

__all__ = ["View", "problem_of"]


def problem_of(a: View, b: View, c: View | None = None, *, tf32: bool = False, **like_gemm: Any) -> Problem:
    """What dispatch looks up for these arguments of `split_keywords`."""
    return make_problem(bind(*split_keywords(a, b, c, **like_gemm)), tf32).problem
