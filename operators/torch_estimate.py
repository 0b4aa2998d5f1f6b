"""Where torch is expected to beat an untuned kernel of ours."""

from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.gpu import rounded_max
from tilewright.kernels.problem import Grouping, Major, Precision, Problem

MODEL_ERROR = 1.03  # predicted times that differ by less than this say nothing

# A rounded roofline, fitted to the lower quartile of torch's times in the calibration sweeps.
_LAUNCH_US = 3.0
_FLOPS_PER_US = 843e6
_STORED_BYTES_PER_US = 6.6e6  # a tile's store holds up its multiplying
_BYTES_PER_US = 2.94e6
_SHARPNESS = 3.4


def why_torch_is_always_faster(family: FamilyName, problem: Problem, native: bool) -> str | None:
    """Whatever the family's config."""
    if not suits_cublas(problem, native):
        return None
    if family is FamilyName.PORTABLE:
        return "No tuned kernel suits it, and cuBLAS is likely to beat an untuned portable kernel."
    read_in_place = (problem.a_major, problem.b_major) == (Major.K, Major.K) and problem.a_aligned and problem.b_aligned
    if problem.precision is Precision.TF32 and not read_in_place:
        return "No tuned kernel suits it, and ours would first copy an operand that cuBLAS reads in place."
    return None


def why_torch_is_faster(config: Config, predicted_us: float, problem: Problem, native: bool) -> str | None:
    if reason := why_torch_is_always_faster(config.family, problem, native):
        return reason
    fitted = problem.dtype.bits == 16 and problem.grouping is Grouping.NONE and suits_cublas(problem, native)
    if fitted and predicted_us > MODEL_ERROR * (torch_us := expected_torch_us(problem)):
        return f"No tuned kernel suits it; we expect {torch_us:.1f} us of torch, and {predicted_us:.1f} us of our best."
    return None


def suits_cublas(problem: Problem, native: bool) -> bool:
    """Whether torch needs just one of its good kernels: for its own operators, or a product with at most a bias."""
    program = problem.epilogue
    plain = [step.op for step in program.steps] in ([], ["add"]) and program.outputs == problem.sibling_count == 1
    bias_at_most = plain and all(given.kind is InputKind.ROW and not given.batched for given in program.inputs)
    same_type = problem.dtype.bits > 8 and problem.out_dtype is problem.dtype
    aligned = problem.a_aligned and problem.b_aligned and problem.out_aligned
    slow_when_unaligned = problem.dtype.bits == 16
    return (native or (bias_at_most and same_type)) and (aligned or not slow_when_unaligned)


def expected_torch_us(problem: Problem) -> float:
    m, n, k, batch_bytes = problem.m, problem.n, problem.k, problem.batch * problem.dtype.bytes
    busy_us = problem.flops / _FLOPS_PER_US + batch_bytes * m * n / _STORED_BYTES_PER_US
    return _LAUNCH_US + rounded_max(_SHARPNESS, busy_us, batch_bytes * (m * k + k * n + m * n) / _BYTES_PER_US)
