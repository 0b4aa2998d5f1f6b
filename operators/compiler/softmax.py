"""What a softmax needs of each row: its maximum, and the sum of its exponentials less that."""

from collections.abc import Collection
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tilewright.operators.compiler import inductor, pointwise
from tilewright.operators.compiler.nodes import CAST, argument, aten, is_tensor, is_view, same, source, value

_EXACT = (aten.amax, aten.amin, aten.max, aten.min, aten.eq, aten.ne, inductor.ONLINE_SOFTMAX.overloadpacket)
_MOST_FOLLOWED = 128  # nodes. A residual goes on through every later layer


class Statistics(NamedTuple):
    maximum: Node
    total: Node
    between: tuple[Node, ...]  # these are not needed once both are known


def statistics_at(call: Node) -> Statistics | None:
    """Over the last axis of the call's source, as Inductor's one operator or as the four that it stands for."""
    if call.target is inductor.ONLINE_SOFTMAX:
        parts = {user.args[1]: user for user in call.users if user.target is getitem}
        is_whole = len(parts) == len(call.users) == 2 and _is_last(call, [call.args[1]])
        return Statistics(parts[0], parts[1], (call,)) if is_whole else None
    if call.target is not aten.amax.default or not _keeps_last(call):
        return None
    for shifted in call.users:
        if shifted.target is aten.sub.Tensor and shifted.args == (source(call), call) and not shifted.kwargs:
            for power in (user for user in shifted.users if user.target is aten.exp.default):
                for total in power.users:
                    if total.target is aten.sum.dim_IntList and _keeps_last(total):
                        return Statistics(call, total, (power,) if len(power.users) == 1 else ())
    return None


def needs_the_same_bits(call: Node) -> bool:
    """Whether its value goes on to a row's maximum, or to a difference or a comparison with one.

    A backward pass computes that value again and takes the saved maximum off it. If just one of the two passes had seen
    it rounded, a confident row's gradient would be all error.
    """
    found: set[Node] = set()
    waiting = [(call, _takes_off_a_column(call))]
    while waiting and len(found) < _MOST_FOLLOWED:
        node, is_shifted = waiting.pop(0)
        for user in node.users:
            if getattr(user.target, "overloadpacket", None) in _EXACT or (
                is_shifted and user.target is aten.exp.default
            ):
                return True
            if user not in found and (
                is_view(user) or torch.Tag.pointwise in getattr(user.target, "tags", ()) or user.target is CAST
            ):
                found.add(user)
                waiting.append((user, is_shifted or _takes_off_a_column(user)))
    return False


def _takes_off_a_column(call: Node) -> bool:
    return (
        call.target is aten.sub.Tensor
        and is_tensor(call.args[1])
        and not same(value(call.args[1]).numel(), value(call).numel())
    )


def is_only_picked_from(call: Node, ignored: Collection[Node]) -> bool:
    """Whether Inductor computes just one element of each row of it, as for a loss."""
    if not (pointwise.is_pointwise(call) or is_view(call)):
        return call.target is aten.gather.default
    return all(is_only_picked_from(user, ignored) for user in call.users if user not in ignored)


def _keeps_last(reduction: Node) -> bool:
    return bool(argument(reduction, 2, "keepdim")) and _is_last(reduction, argument(reduction, 1, "dim") or ())


def _is_last(call: Node, dims: Any) -> bool:
    return list(dims) in ([-1], [value(source(call)).dim() - 1])
