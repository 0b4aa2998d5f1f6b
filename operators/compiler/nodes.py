"""What can be read off an aten graph's nodes. Sizes may be symbols, and no question here adds a guard."""

from collections.abc import Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.operators.compiler import inductor

aten, prims = torch.ops.aten, torch.ops.prims

CAST = prims.convert_element_type.default
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
RESHAPES = frozenset({
    aten.view.default, aten.reshape.default, inductor.UNSAFE_VIEW, aten.alias.default, aten.unsqueeze.default,
    aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims,
})  # fmt: skip


class Unfit(Exception):
    """Why a node stays with Inductor."""


def value(node: Any) -> Any:
    """A node's fake tensor or symbol. Any other argument is its own value."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), torch.Tensor) and value(node).layout is torch.strided


def same(left: Any, right: Any) -> bool:
    return statically_known_true(left == right)


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def source(node: Node) -> Node:
    """The first argument of an operator on one tensor."""
    return node.args[0]  # type: ignore[return-value]


def is_reshape(node: Node) -> bool:
    """Whether it has its source's elements, in their order."""
    if node.target in (aten.expand.default, aten.slice.Tensor, aten.select.int):
        return same(value(node).numel(), value(source(node)).numel())
    return node.target in RESHAPES


def is_view(node: Node) -> bool:
    """Whether it has each of its source's elements once."""
    return node.target is aten.permute.default or is_reshape(node)


def is_float_cast(node: Node) -> bool:
    return node.target is CAST and value(node).dtype in FLOATS and value(source(node)).dtype in FLOATS


def before_reshapes(node: Node) -> Node:
    while is_reshape(node):
        node = source(node)
    return node


def readers(node: Node) -> Iterator[Node]:
    """Its users, with those of each view in the view's place."""
    for user in node.users:
        yield from readers(user) if is_view(user) else (user,)


def is_generated(node: Node) -> bool:
    return is_generated(source(node)) if node.target is getitem else inductor.is_generated(node.target)


def is_in_memory(node: Node) -> bool:
    """Whether Inductor stores it, whatever is fused."""
    return not (is_generated(node) and all(map(is_generated, readers(node))))


def name_of(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.op)
