"""From the shapes and strides of a call to the problem that it poses, for tensors and files of shapes alike."""

from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.posing.placing import Posed, pose
from tilewright.kernels.posing.terms import compose, default_out_dtype
from tilewright.kernels.posing.views import View
from tilewright.kernels.problem import Problem

__all__ = ["Posed", "View", "pose", "problem_of"]


def problem_of(
    a: View,
    b: View,
    c: View | None = None,
    *,
    activation: Activation | str | None = None,
    gated: bool = False,
    fast_accum: bool = False,
    out: View | None = None,
    out_dtype: DType | None = None,
    tf32: bool = False,
    **terms: Any,
) -> Problem:
    """What `ops.gemm` looks up for these arguments, or `ops.grouped_gemm` if `terms` has offsets.

    When gated, b holds the gate's columns and then as many more.
    """
    formula, operands, *_ = compose(a, b, c, activation=activation, gated=gated, **terms)
    if out is not None:
        operands["out"], out_dtype = out, out.dtype
    return pose(formula, operands, out_dtype or default_out_dtype(a.dtype, operands), fast_accum, tf32).problem
