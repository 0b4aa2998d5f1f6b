"""What the ops that load one of the program's tensors share."""

from functools import cache

import numpy as np

from tilewright.kernels.cuda import constants, struct
from tilewright.kernels.epilogue.program import Input, InputKind, Program
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import EpilogueOp
from tilewright.kernels.tma.part import Costs, Term
from tilewright.kernels.tma.schedule import Counts, TileSchedule
from tilewright.kernels.tma.tile import CtaTile
from tilewright.layouts.tiling import Tiling

READING_REGISTERS = 16  # for a program that needs another element for every few accumulators


class InputLoad(EpilogueOp):
    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        return READING_REGISTERS * any(_varies_along_atom(given, swap) for given in _as_read(signature.epilogue))

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        """An input as large as the output may be the output, which the neighbouring tile would have overwritten."""
        problem = schedule.problem
        as_large = {InputKind.MATRIX: True, InputKind.ROW: problem.m == 1, InputKind.COLUMN: problem.n == 1}
        may_be_out = signature.epilogue.allows_in_place and signature.sibling_count == 1
        is_apart = not (may_be_out and any(as_large.get(given.kind) for given in signature.epilogue.inputs))
        return is_apart, is_apart

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        for given in _as_read(signature.epilogue):
            varies = np.where(schedule.config.swap, _varies_along_atom(given, True), _varies_along_atom(given, False))
            yield Term.VALUE_NS, k.input_value_ns * varies

    def __init__(self, tile: CtaTile, name: str) -> None:
        super().__init__(tile)
        self.name = name
        self.device_type = f"{type(self).__name__}<{name.title()}>"

    def definitions(self) -> str:
        tensor = constants(Tensor=f"decltype(EpilogueInputs::{self.name})")
        found = f"params.inputs[work.sibling].{self.name}"
        tensor += f"static DEVICE Tensor of(const Params& params, const WorkTile& work) {{ return {found}; }}\n"
        return struct(self.name.title(), tensor + self._members())

    def _members(self) -> str:
        return ""


@cache
def _as_read(program: Program) -> list[Input]:
    """Its tensors. Partial sums reach it as one value for each row."""
    totalled, tensors = program.totalled, program.tensors.items()
    return [given._replace(kind=InputKind.COLUMN) if name in totalled else given for name, given in tensors]


def _varies_along_atom(given: Input, swap: bool) -> bool:
    """Whether the input differs between an atom's columns, of which a thread has many."""
    return given.kind.has_rows if swap else given.kind.has_cols
