"""Where torch is expected to beat an untuned kernel of ours."""

from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.problem import Problem
from tilewright.kernels.roofline import rounded_max

MODEL_ERROR = 1.03  # predicted times that differ by less than this say nothing

# A rounded roofline, fitted to the lower quartile of torch's times in the calibration sweeps.
_LAUNCH_US = 3.0
_FLOPS_PER_US = 843e6
_STORED_BYTES_PER_US = 6.6e6  # a tile's store holds up its multiplying
_BYTES_PER_US = 2.94e6
_SHARPNESS = 3.4


def why_torch_is_faster(config: Config, predicted_us: float, problem: Problem) -> str | None:
    if not _suits_cublas(problem):
        return None
    if config.family is FamilyName.PORTABLE:
        return "No tuned kernel suits it, and cuBLAS is likely to beat an untuned portable kernel."
    if problem.dtype.bytes == 2 and predicted_us > MODEL_ERROR * (torch_us := _expected_torch_us(problem)):
        return f"No tuned kernel suits it; we expect {torch_us:.1f} us of torch, and {predicted_us:.1f} us of our best."
    return None


def _suits_cublas(problem: Problem) -> bool:
    """Whether torch needs just one of its good kernels: a product with at most a bias, on aligned floats."""
    program = problem.epilogue
    plain = [step.op for step in program.steps] in ([], ["add"]) and program.outputs == 1
    bias_at_most = plain and all(given.kind is InputKind.ROW and not given.batched for given in program.inputs)
    aligned = problem.a_aligned and problem.b_aligned and problem.out_aligned
    slow_when_unaligned = problem.dtype.bytes == 2
    same_type = problem.dtype.bytes > 1 and problem.out_dtype is problem.dtype
    return bias_at_most and same_type and (aligned or not slow_when_unaligned)


def _expected_torch_us(problem: Problem) -> float:
    m, n, k, batch_bytes = problem.m, problem.n, problem.k, problem.batch * problem.dtype.bytes
    busy_us = problem.flops / _FLOPS_PER_US + batch_bytes * m * n / _STORED_BYTES_PER_US
    return _LAUNCH_US + rounded_max(_SHARPNESS, busy_us, batch_bytes * (m * k + k * n + m * n) / _BYTES_PER_US)
