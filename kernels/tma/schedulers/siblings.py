"""Products of one A share a launch. A tile belongs to one of them, and takes its B, inputs and outputs."""

from itertools import accumulate

from tilewright.kernels.params import INT, Param
from tilewright.kernels.problem import MAX_EXTENT, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.part import Call, Declared, Kind, Part, Rules
from tilewright.kernels.tma.schedule import Counts, TileSchedule, ceil_div

# A kernel takes 4,096 bytes of parameters. Each sibling has its own B, outputs and inputs.
SIBLINGS_BYTES, B_BYTES, OUTPUT_BYTES, INPUT_BYTES = 3584, 144, 160, 36


class Siblings(Part):
    kind = Kind.SCHEDULER
    device_type = "Siblings"

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        program = signature.epilogue
        each_bytes = B_BYTES + OUTPUT_BYTES * program.outputs + INPUT_BYTES * len(program.inputs)
        yield signature.sibling_count * each_bytes <= SIBLINGS_BYTES, "the siblings have too many inputs and outputs"
        yield problem.n <= MAX_EXTENT // 2, "the siblings are too wide"

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        return True, False

    def params(self) -> Declared:
        each = INT.array(self.tile.signature.sibling_count)
        yield Param("sibling_starts", each, _starts)
        yield Param("sibling_widths", each, lambda call: call.problem.siblings)


def _starts(call: Call) -> list[int]:
    tile_n = call.config.tile_n
    return list(accumulate((ceil_div(n, tile_n) * tile_n for n in call.problem.siblings[:-1]), initial=0))
