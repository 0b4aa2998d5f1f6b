"""The parameters of the portable kernel."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tilewright.kernels.common.epilogue.cuda import inputs_type
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS, Placement, Strides
from tilewright.kernels.params import INT, Param, Params, matrix, pointer
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.views import MatrixView


class Call(NamedTuple):
    problem: Problem
    placement: Placement
    views: dict[str, MatrixView]  # by slot
    zero_tail: bool


@lru_cache(maxsize=256)
def params_of(signature: Signature) -> Params[Call]:
    bs, outs = B_SLOTS[: signature.planes], OUT_SLOTS[: signature.epilogue.outputs]
    b_type = matrix("const OperandB::Element").array(len(bs))
    params: list[Param[Call]] = [
        Param("a", matrix("const OperandA::Element"), lambda call: _operand(call.views["a"])),
        Param("b", b_type, lambda call: [_operand(call.views[slot].transposed()) for slot in bs]),
        Param("out", matrix("Out").array(len(outs)), lambda call: [call.views[slot] for slot in outs]),
        Param("inputs", inputs_type(signature), lambda call: call.placement),
        Param("offsets", pointer("const int"), lambda call: (view := call.views.get("offsets")) and view.address),
        Param("m", INT, lambda call: call.problem.m),
        Param("n", INT, lambda call: call.problem.n),
        Param("k", INT, lambda call: call.problem.k),
        Param("batch", INT, lambda call: call.problem.batch),
        Param("zero_tail", INT, lambda call: call.zero_tail),
    ]
    return Params(params)


def _operand(view: MatrixView) -> MatrixView:
    """An axis of extent 1 may have any stride, but even a copy that reads nothing should have an aligned address."""
    batch, row, col = view.strides
    return replace(view, strides=Strides(batch, row * (view.rows > 1), col * (view.cols > 1)))
