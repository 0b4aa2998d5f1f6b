"""The exchange of columns in a rotary embedding: `cat([-second, first])` of a head's halves, or of its neighbours."""

from operator import getitem
from typing import Any, NamedTuple

from torch.fx import Node

from tilewright.operators.compiler.columns import columns_of, is_last_axis
from tilewright.operators.compiler.nodes import argument, aten, is_reshape, same_shape, source, value


class Rotation(NamedTuple):
    source: Node
    result: Node
    distance: int  # between the columns of a pair
    between: tuple[Node, ...]  # nothing else uses these


def rotations_of(x: Node) -> list[Rotation]:
    """Over its last axis."""
    near = {x}
    for _ in range(4):
        near |= {user for node in near for user in node.users if user.target in _ON_THE_WAY}
    cats = sorted({user for node in near for user in node.users if user.target is aten.cat.default})
    return [found for found in map(_rotation, cats) if found and found.source is x]


_ON_THE_WAY = (aten.slice.Tensor, aten.split.Tensor, aten.neg.default, aten.unsqueeze.default, getitem)


def _rotation(cat: Node) -> Rotation | None:
    parts: Any = cat.args[0]
    if len(parts) != 2 or not is_last_axis(cat, argument(cat, 1, "dim", 0)):
        return None
    result, between = cat, []
    if stacked := all(part.target is aten.unsqueeze.default and is_last_axis(part, part.args[1]) for part in parts):
        result, between, parts = next(iter(cat.users), cat), [cat, *parts], list(map(source, parts))
    if parts[0].target is not aten.neg.default:
        return None
    second, first = columns_of(source(parts[0])), columns_of(parts[1])
    if not (first and second and first.source is second.source):
        return None
    x, between = first.source, [*between, parts[0], *first.nodes, *second.nodes]
    width = value(x).shape[-1]
    pairs = (range(0, width, 2), range(1, width, 2)) if stacked else (range(width // 2), range(width // 2, width))
    fits = (not stacked or is_reshape(result)) and same_shape(value(result).shape, value(x).shape)
    is_private = all(user is result or user in between for node in between for user in node.users)
    if not (fits and is_private and width % 2 == 0 and (first.taken, second.taken) == pairs):
        return None
    return Rotation(x, result, 1 if stacked else width // 2, tuple(between))
