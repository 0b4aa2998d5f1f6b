"""What bf16 pieces multiply worse than fp32 is done again in fp64: infinities, NaN, huge numbers and short sums."""

from math import gcd

from tilewright.kernels.common.survey import Survey, survey_params, survey_source
from tilewright.kernels.cuda import constants, index_function, pieces_source
from tilewright.kernels.operands import b_slots
from tilewright.kernels.problem import MAX_EXTENT, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.part import Call, Declared, Kind, Part, Rules
from tilewright.layouts import Layout, composition
from tilewright.layouts.atoms import wide_dmma

WIDE_COLS = 96  # of an atom. From here on, its main loop leaves enough registers for a pass of four blocks, and not two


class Recompute(Part):
    kind = Kind.MAINLOOP

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        lines = problem.layers * problem.m + problem.batch * problem.planes * problem.n
        yield lines <= MAX_EXTENT // 2, "the operands have too many rows and columns to survey"

    def params(self) -> Declared:
        return [param.of(_survey) for param in survey_params(1 + len(b_slots(self.tile.signature)))]

    def definitions(self) -> str:
        dmma, maps = wide_dmma(), ""
        for name, lines, strides, fragment in (
            ("row", dmma.rows, (1, 0), dmma.a),
            ("col", dmma.cols, (1, 0), dmma.b),
            ("k", dmma.cols, (0, 1), dmma.b),  # the same in both fragments
        ):
            assert fragment
            lanes, values = composition(Layout((lines, dmma.depth), strides), fragment)
            maps += index_function(f"dmma_{name}", lane=lanes, value=values)
        cols = self.tile.tiling.atom.cols
        blocks = gcd(4 if cols >= WIDE_COLS else 2, cols // dmma.cols)
        sizes = constants(DMMA_K=dmma.depth, BLOCK_ROWS=dmma.rows, BLOCK_COLS=dmma.cols, BLOCK_VALUES=dmma.values)
        return pieces_source() + survey_source() + sizes + constants(PASS_BLOCKS=blocks) + maps


def _survey(call: Call) -> Survey:
    if not call.survey:
        call.survey = Survey.of(call.views["a"], [call.views[it] for it in b_slots(call.problem)], call.workspace)
    return call.survey
