"""The majors of products in traces of older torch, which have no strides. The operator around a product tells them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from math import prod

from tilewright.tuner.workloads.calls import Call

_BACKWARD = re.compile(r"(Addmm|Mm)Backward\d?")


class Caller(IntEnum):
    UNKNOWN = 0
    LINEAR = 1
    BACKWARD = 2  # of mm or addmm, which may have been a linear layer's


def caller_of(operator: str) -> Caller:
    if operator == "aten::linear":
        return Caller.LINEAR
    return Caller.BACKWARD if _BACKWARD.fullmatch(operator) else Caller.UNKNOWN


def with_majors(calls: list[tuple[Call, Caller]], note: Callable[[str], None]) -> Iterator[Call]:
    """Each call, with strides for an operand that is known to be transposed."""
    layers = {_extents(call) for call, caller in calls if caller is Caller.LINEAR}
    unknown = 0
    for call, caller in calls:
        m, n, k = _extents(call)
        is_input_gradient = caller is Caller.BACKWARD and (m, k, n) in layers
        is_weight_gradient = caller is Caller.BACKWARD and (k, m, n) in layers
        if call.b.strides is not None or len(call.b.shape) < 2 or (is_input_gradient and not is_weight_gradient):
            yield call
        elif caller is Caller.LINEAR or call.scale_b:  # torch's scaled products take no other B
            yield replace(call, b=call.b.column_major())
        elif is_weight_gradient and not is_input_gradient:
            yield replace(call, a=call.a.column_major())
        else:
            unknown += 1
            yield call
    if unknown:
        note(
            f"The trace has no strides, and nothing else tells the majors of {unknown} of its products, so their "
            "operands were read as row-major (a_major k, b_major n). A newer torch records strides."
        )


def _extents(call: Call) -> tuple[int, int, int]:
    """M, N and K."""
    return prod(call.a.shape[:-1]), prod(call.b.shape[-1:]), prod(call.a.shape[-1:])
