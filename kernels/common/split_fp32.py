"""The kernel that surveys fp32 operands, and writes some of them to the workspace, each number as three bf16 pieces."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilewright.kernels.common.elementwise import THREADS, ElementwiseKernel, elementwise_kernel
from tilewright.kernels.common.repack import Copy
from tilewright.kernels.common.survey import WORD_K, Survey, survey_params, survey_source
from tilewright.kernels.common.vectors import vector_source
from tilewright.kernels.cuda import constants, pieces_source, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.params import FAST_DIVMOD, Param, Params, matrix
from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.kernels.views import MatrixView, Workspace

PIECES = 3
PIECE = DType.BF16
CTA_LINES = 8
TURNS = 4  # whose loads are in flight together


class Splits(NamedTuple):
    copies: Sequence[Copy]
    survey: Survey

    @property
    def threads(self) -> int:
        return -(-self.survey.first_lines[-1] // CTA_LINES) * THREADS

    @property
    def targets(self) -> list[MatrixView | None]:
        """For each operand of the survey."""
        by_source = {copy.source.address: copy.target_in_vectors for copy in self.copies}
        return [by_source.get(it.address) for it in self.survey.operands]


def copy_in_pieces(source: MatrixView, workspace: Workspace) -> Copy:
    """The source's columns run along K, which is padded with zeros to whole words."""
    pieces = replace(source, dtype=PIECE, cols=PIECES * (source.cols + -source.cols % WORD_K))
    return Copy(source, workspace.allocate_like(pieces, ALIGNMENT_BYTES))


@cache
def split_kernel(operands: int, gpu: Gpu) -> ElementwiseKernel[Splits]:
    params: list[Param[Splits]] = [
        Param("targets", matrix("Vector").array(operands), lambda it: it.targets),
        Param("given_rows", FAST_DIVMOD.array(operands), lambda it: [view.rows for view in it.survey.operands]),
    ]
    params += [param.of(lambda it: it.survey) for param in survey_params(operands)]
    definitions = constants(OPERANDS=operands, CTA_LINES=CTA_LINES, TURNS=TURNS) + vector_source(PIECE)
    definitions += pieces_source() + survey_source() + read_sources(__file__, "take_survey")
    return elementwise_kernel("split_fp32", definitions, Params(params), gpu)
