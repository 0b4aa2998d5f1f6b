"""Whether a measured result can be trusted."""

import math

from tilewright.kernels.dtypes import DType
from tilewright.results.runs import Measurement

ERROR_ALLOWANCE = 1.1  # times torch's error
_FAILED_CHECK = "Wrong result"  # a run keeps no time for such a kernel, and gives this in its reason


def error_over_torch(row: Measurement) -> float | None:
    """Infinite for a wrong result, and None where there is no telling."""
    if _FAILED_CHECK in (row.unsupported or "") or not math.isfinite(row.error or 0):
        return math.inf
    torch_error = 0.0 if row.torch_error is None and row.problem.out_dtype is DType.INT32 else row.torch_error
    if row.error is None or torch_error is None or not math.isfinite(torch_error):
        return None
    if torch_error == 0:  # integer sums are exact
        return math.inf if row.error else 1.0
    return row.error / torch_error


def fault(row: Measurement) -> str | None:
    ratio = error_over_torch(row) or 0
    return "wrong" if ratio == math.inf else "less accurate" if ratio > ERROR_ALLOWANCE else None
