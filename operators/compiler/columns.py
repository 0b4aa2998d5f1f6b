"""Slices of a tensor's last axis, however they are written."""

from operator import getitem
from typing import Any, NamedTuple

from torch.fx import Node

from tilewright.operators.compiler.nodes import argument, aten, source, value


class Columns(NamedTuple):
    source: Node
    taken: range
    nodes: tuple[Node, ...]


def columns_of(part: Node) -> Columns | None:
    if part.target is aten.slice.Tensor:
        call, dim = part, argument(part, 1, "dim", 0)
        bounds = [argument(part, 2, "start"), argument(part, 3, "end"), argument(part, 4, "step")]
    elif part.target is getitem and (call := source(part)).target is aten.split.Tensor:
        dim, size, index = argument(call, 2, "dim", 0), argument(call, 1, "split_size"), argument(part, 1, "index")
        bounds = [size * index, size * (index + 1)] if isinstance(size, int) else [size]
    else:
        return None
    width = value(source(call)).shape[-1]
    if not is_last_axis(part, dim) or not all(isinstance(each, int | None) for each in (width, *bounds)):
        return None
    return Columns(source(call), range(width)[slice(*bounds)], (part, call))


def is_last_axis(node: Node, dim: Any) -> bool:
    return dim in (-1, value(node).dim() - 1)
