"""Where torch is expected to beat an untuned kernel of ours."""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright.kernels.common.split_fp32 import PIECE, PIECES
from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.patterns import does_nothing, factors
from tilewright.kernels.epilogue.program import IDENTITY, InputKind
from tilewright.kernels.gpu import Gpu, rounded_max
from tilewright.kernels.problem import Grouping, Major, Precision, Problem
from tilewright.kernels.signature import Signature
from tilewright.operators import aten

MODEL_ERROR = 1.01  # predicted times that differ by less than this say nothing
_LOADED_MB_PER_US = 8.0  # the most that an H100's SMs take in, which limits only a small part of a card
_GUARDING_US = 10.0  # a few small kernels
# By the bits of the operands
FIT_FILES = {bits: Path(__file__).with_name("torch_fits") / f"{bits}_bit.json" for bits in (8, 16, 32)}
# cuBLAS may split K, and then errs less than the tensor cores on some positive data. It does for a thin or a small
# product, and for a lone matrix with few outputs unless K is short.
LEAST_FP32_SIDE, LEAST_FP32_FLOPS = 16, 2**29
LEAST_FP32_OUTPUTS, SHORT_FP32_K = 2**23, 256
VOCABULARY = 30_000  # a gradient's product with so long a side is, as a rule, of logits
MOST_PIECES_BYTES = 2**31  # of workspace, where torch needs none


class Roofline(NamedTuple):
    """A rounded roofline in shares of the card's peaks. The calibration fits it to torch's times."""

    launch_us: float
    flops_share: float
    stored_mb_per_us: float  # on an H100's SMs. A tile's store holds up its multiplying
    dram_share: float
    sharpness: float
    # An output that gives each SM less than a tile waits for each step along K, or else for a split's second kernel.
    tile_elements: float
    depth_ns: float
    split_us: float

    def time_us(self, problem: Problem, gpu: Gpu) -> float:
        m, n, k = problem.m, problem.n, problem.k
        read_mb = problem.batch * problem.dtype.size_bytes(m * k + k * n) / 1e6
        stored_mb = problem.batch * problem.out_dtype.size_bytes(m * n) / 1e6
        busy_us = problem.flops / (self.flops_share * gpu.rates.flops_per_us(problem))
        busy_us += stored_mb / (self.stored_mb_per_us * gpu.sm_share)
        mb_per_us = min(self.dram_share * gpu.dram_tb_s, _LOADED_MB_PER_US * gpu.sm_share)
        dram_us = (read_mb + stored_mb) / mb_per_us
        few_tiles = 1 / (1 + problem.batch * m * n / (gpu.sm_count * self.tile_elements))
        depth_us = few_tiles * min(k * self.depth_ns / 1e3, self.split_us)
        return self.launch_us + depth_us + rounded_max(self.sharpness, busy_us, dram_us)


@cache
def fitted(bits: int) -> Roofline:
    return Roofline(**json.loads(FIT_FILES[bits].read_text(encoding="utf-8")))


def why_torch_is_always_faster(family: FamilyName, problem: Problem, native: bool) -> str | None:
    """Whatever the family's config."""
    if not suits_cublas(problem, native) or not (native or problem.grouping is Grouping.NONE):
        return None
    if family is FamilyName.PORTABLE:
        return "No tuned kernel suits it, and cuBLAS is likely to beat an untuned portable kernel."
    read_in_place = (problem.a_major, problem.b_major) == (Major.K, Major.K) and problem.a_aligned and problem.b_aligned
    if problem.precision is Precision.TF32 and not read_in_place:
        return "No tuned kernel suits it, and ours would first copy an operand that cuBLAS reads in place."
    return None


def why_torch_is_faster(config: Config, predicted_us: float, problem: Problem, gpu: Gpu, native: bool) -> str | None:
    if reason := why_torch_is_always_faster(config.family, problem, native):
        return reason
    if is_estimated(problem, native) and predicted_us > MODEL_ERROR * (torch_us := expected_torch_us(problem, gpu)):
        return f"No tuned kernel suits it; we expect {torch_us:.1f} us of torch, and {predicted_us:.1f} us of our best."
    return None


def takes_any_groups(gpu: Gpu, grouping: Grouping, a_major: Major, b_major: Major) -> bool:
    """torch's grouped kernel takes groups of any size only where they cut an outer axis.

    Off Hopper it reads its offsets on the host, or may leave an empty group unwritten.
    """
    cuts_outer_axes = a_major is Major.K if grouping is Grouping.M else (a_major, b_major) == (Major.M, Major.N)
    return cuts_outer_axes and gpu.is_hopper


def guarding_us(problem: Problem, gpu: Gpu, native: bool) -> float:
    """What making offsets safe adds to torch's grouped kernel. Only its own callers promise that they are."""
    if native or problem.grouping is Grouping.NONE:
        return 0.0
    takes_groups = takes_any_groups(gpu, problem.grouping, problem.a_major, problem.b_major)
    is_plain = problem.dtype is DType.BF16 and problem.epilogue == IDENTITY and not problem.gather
    if not (is_plain and takes_groups and suits_cublas(problem, native)):
        return math.inf  # they would be read on the host
    zeroed_mb = 2 * problem.dtype.size_bytes(problem.m * problem.n) / 1e6 * (problem.grouping is Grouping.M)
    return _GUARDING_US + zeroed_mb / gpu.dram_tb_s


def why_fp32_is_torchs(problem: Problem, gpu: Gpu) -> str | None:
    """However fast our kernel would be. With groups, torch would read their offsets on the host."""
    if not Signature.of(problem).is_full_fp32 or problem.grouping is not Grouping.NONE:
        return None
    m, n, k = problem.m, min(problem.widths), problem.k
    has_few_outputs = problem.batch == 1 and m * n < LEAST_FP32_OUTPUTS and k > SHORT_FP32_K
    if has_few_outputs or min(m, n) < LEAST_FP32_SIDE or problem.flops < LEAST_FP32_FLOPS:
        return "No tuned kernel suits it, and cuBLAS can be more accurate on so thin or small an fp32 product."
    is_weight_gradient = (problem.a_major, problem.b_major) == (Major.M, Major.N)
    if (max(m, n) if is_weight_gradient else k) >= VOCABULARY:
        return "No tuned kernel suits it, and it looks like a gradient of logits, which ours would redo in fp64."
    if gpu.has_slow_fp64:
        return "No tuned kernel suits it, and ours redoes sparse or non-finite data in this card's slow fp64."
    rows = problem.batch * min(problem.m, problem.planes * problem.n)
    if PIECES * PIECE.size_bytes(rows * problem.k) > MOST_PIECES_BYTES:
        return "No tuned kernel suits it, and ours would need gigabytes of workspace for an operand's bf16 pieces."
    return None


def is_estimated(problem: Problem, native: bool) -> bool:
    """Whether the roofline describes torch's way to it."""
    is_fitted = problem.dtype.bits == 16 or Signature.of(problem).is_full_fp32
    is_one_kernel = (is_fitted and suits_cublas(problem, native)) or _is_fp8_with_tensor_scales(problem)
    return is_one_kernel and problem.grouping is Grouping.NONE


def _is_fp8_with_tensor_scales(problem: Problem) -> bool:
    """As `torch._scaled_mm` hands it to cuBLAS. Its kernels for other scales are slower than ours."""
    places, rest = factors(problem.epilogue)
    kinds = [(given.kind, given.dtype) for given in problem.epilogue.inputs]
    has_scales = bool(places) and does_nothing(rest) and kinds == [(InputKind.ELEMENT, DType.FP32)] * 2
    is_k_major = problem.a_major is problem.b_major is Major.K
    is_taken = aten.takes_8_bit_layout(is_k_major, problem.a_aligned and problem.b_aligned, problem.n)
    # torch takes more than this, but the roofline is fitted on nothing else.
    has_types = problem.dtype is problem.b_dtype is DType.E4M3 and problem.out_dtype.bits == 16
    is_as_fitted = has_types and problem.precision is Precision.FULL and not problem.block_scaled
    return has_scales and is_taken and is_as_fitted and problem.batch == problem.sibling_count == 1


def suits_cublas(problem: Problem, native: bool) -> bool:
    """Whether torch needs just one of its good kernels: for its own operators, or a product with at most a bias."""
    program = problem.epilogue
    plain = [step.op for step in program.steps] in ([], ["add"]) and program.outputs == problem.sibling_count == 1
    bias_at_most = plain and all(given.kind is InputKind.ROW and not given.batched for given in program.inputs)
    same_type = problem.dtype.bits > 8 and problem.out_dtype is problem.dtype
    aligned = problem.a_aligned and problem.b_aligned and problem.out_aligned
    slow_when_unaligned = problem.dtype.bits == 16
    return (native or (bias_at_most and same_type)) and (aligned or not slow_when_unaligned)


def expected_torch_us(problem: Problem, gpu: Gpu) -> float:
    return fitted(problem.dtype.bits).time_us(problem, gpu)
