"""Which numbers of fp32 operands weigh in their sums. `split_fp32` writes this, and `Recompute` reads it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from tilewright.kernels.cuda import constants, read_sources
from tilewright.kernels.params import INT, Param, matrix, pointer
from tilewright.kernels.plan import Address
from tilewright.kernels.views import MatrixView, Workspace

WORD_K = 32
WORD_BYTES, LINE_BYTES = 8, 16
# With this many products at marked places, FMAs in sequence have rounded often enough to err more than the pieces.
LEAST_PRODUCTS = 40


class Survey(NamedTuple):
    operands: Sequence[MatrixView]  # A, and then each B, with their columns along K
    first_lines: Sequence[int]  # of each operand, and then the number of all lines
    lines: Address
    words: Address

    @staticmethod
    def of(a: MatrixView, bs: Sequence[MatrixView], workspace: Workspace) -> "Survey":
        operands = [_for_any_batch(it) for it in (a, *(b.transposed() for b in bs))]
        first_lines = list(accumulate((it.matrices * it.rows for it in operands), initial=0))
        lines = workspace.allocate(first_lines[-1] * LINE_BYTES)
        words = workspace.allocate(first_lines[-1] * -(-a.cols // WORD_K) * WORD_BYTES)
        return Survey(operands, first_lines, lines, words)

    @property
    def k(self) -> int:
        return self.operands[0].cols


def survey_params(operands: int) -> list[Param[Survey]]:
    """For the kernel that writes it, and for the one that reads it."""
    return [
        Param("given", matrix("const float").array(operands), lambda it: it.operands),
        Param("given_k", INT, lambda it: it.k),
        Param("line_words", INT, lambda it: -(-it.k // WORD_K)),
        Param("first_lines", INT.array(operands + 1), lambda it: it.first_lines),
        Param("lines", pointer("struct SurveyedLine"), lambda it: it.lines),
        Param("words", pointer("struct SurveyedWord"), lambda it: it.words),
    ]


def survey_source() -> str:
    sizes = constants(WORD_K=WORD_K, WORD_BYTES=WORD_BYTES, LINE_BYTES=LINE_BYTES, LEAST_PRODUCTS=LEAST_PRODUCTS)
    return sizes + read_sources(__file__, "survey")


def _for_any_batch(view: MatrixView) -> MatrixView:
    """A lone matrix's stride along the batch may be any number."""
    return view if view.matrices > 1 else replace(view, strides=view.strides._replace(batch=0))
