"""Where fp32 operands have their nonzeros. `split_fp32` writes this to the workspace, and `Recompute` reads it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from tilewright.kernels.cuda import constants, read_sources
from tilewright.kernels.params import INT, Param, matrix, pointer
from tilewright.kernels.plan import Address
from tilewright.kernels.views import MatrixView, Workspace

WORD_BYTES, WORD_K = 4, 128  # of a line's mask


def few_products(k: int) -> int:
    """Up to this many nonzero products, a sum of their pieces may err more than FMAs in sequence.

    Pieces round twice for each product. They gain where products share a wgmma, and far more where a carry parts them.
    At this count they have about 0.9 times the error of FMAs.
    """
    return 6 + 4608 // max(k, 256)


class Survey(NamedTuple):
    operands: Sequence[MatrixView]  # A, and then each B, with their columns along K
    first_lines: Sequence[int]  # of each operand, and then the number of all lines
    counts: Address
    masks: Address

    @staticmethod
    def of(a: MatrixView, bs: Sequence[MatrixView], workspace: Workspace) -> "Survey":
        operands = [_for_any_batch(it) for it in (a, *(b.transposed() for b in bs))]
        first_lines = list(accumulate((it.matrices * it.rows for it in operands), initial=0))
        counts_bytes = WORD_BYTES * first_lines[-1]
        counts, masks = workspace.allocate(counts_bytes), workspace.allocate(counts_bytes * -(-a.cols // WORD_K))
        return Survey(operands, first_lines, counts, masks)

    @property
    def k(self) -> int:
        return self.operands[0].cols


def survey_params(operands: int) -> list[Param[Survey]]:
    """For the kernel that writes it, and for the one that reads it."""
    return [
        Param("given", matrix("const float").array(operands), lambda it: it.operands),
        Param("given_k", INT, lambda it: it.k),
        Param("first_lines", INT.array(operands + 1), lambda it: it.first_lines),
        Param("counts", pointer("u32"), lambda it: it.counts),
        Param("masks", pointer("u32"), lambda it: it.masks),
        Param("few_products_times_k", INT, lambda it: min(few_products(it.k) * it.k, 2**31 - 1)),
    ]


def survey_source() -> str:
    return constants(WORD_K=WORD_K) + read_sources(__file__, "survey")


def _for_any_batch(view: MatrixView) -> MatrixView:
    """A lone matrix's stride along the batch may be any number."""
    return view if view.matrices > 1 else replace(view, strides=view.strides._replace(batch=0))
