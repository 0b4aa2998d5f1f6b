"""The problem as the GEMM kernel sees it, between a repack before it and a sum of slices after it."""

from dataclasses import replace
from functools import lru_cache

from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.problem import ALIGNMENT_BYTES, Grouping, Major, Problem


def loaded_majors(problem: Problem) -> tuple[Major, Major]:
    """wgmma transposes 16-bit operands only, and TMA cannot start inside a contiguous line, where a group might."""
    if problem.dtype.bytes != 2:
        return Major.K, Major.K
    return Major.K if problem.grouping is Grouping.M else problem.a_major, problem.b_major


def repacked(problem: Problem) -> tuple[bool, bool]:
    """Whether A, and whether B, is first copied into the workspace."""
    a_major, b_major = loaded_majors(problem)
    return not problem.a_aligned or a_major != problem.a_major, not problem.b_aligned or b_major != problem.b_major


@lru_cache(maxsize=256)
def kind_of(problem: Problem, sliced: bool = False) -> Problem:
    """What the kernel's source depends on: the problem without its sizes."""
    a_major, b_major = loaded_majors(problem)
    kind = replace(problem, m=1, n=1, k=1, batch=1, a_major=a_major, b_major=b_major, a_aligned=True, b_aligned=True)
    if not sliced:
        return kind
    sums = problem.dtype.accumulator
    return replace(kind, out_dtype=sums, out_aligned=problem.n * sums.bytes % ALIGNMENT_BYTES == 0, epilogue=IDENTITY)
