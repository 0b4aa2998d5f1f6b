"""The products of an aten graph."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tilewright.operators.compiler.nodes import aten, before_reshapes, is_float_cast, source, value
from tilewright.operators.compiler.operator import fused


def is_product(node: Node) -> bool:
    """Or an output of a launch that has taken the place of some."""
    return bool(Product.of(node)) or (node.target is getitem and source(node).target is fused)


class RowFactor(NamedTuple):
    """What is left of an RMSNorm before a product: `rsqrt(sum of squares / K + eps)`, for each row."""

    squares: Node
    is_partial: bool  # it holds partial sums, and not each row's one
    eps: float


@dataclass(eq=False)
class Product:
    """`alpha * factor * (a @ b) + beta * addend`"""

    node: Node
    place_of_a: int = 0  # among the node's arguments, which b follows
    alpha: Any = 1
    beta: Any = 0
    factor: RowFactor | None = None

    @classmethod
    def of(cls, node: Node) -> "Product | None":
        if node.target in (aten.mm.default, aten.bmm.default):
            return cls(node)
        if node.target is aten.addmm.default:
            return cls(node, 1, node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1))
        return None

    @property
    def a(self) -> Node:
        return self.node.args[self.place_of_a]  # type: ignore[return-value]

    @property
    def b(self) -> Node:
        return self.node.args[self.place_of_a + 1]  # type: ignore[return-value]

    @property
    def addend(self) -> Node | None:
        return source(self.node) if self.beta else None

    @property
    def rows(self) -> tuple[Any, ...]:
        """M, after any batch."""
        return tuple(value(self.node).shape[:-1])

    @property
    def n(self) -> Any:
        return value(self.node).shape[-1]

    @property
    def k(self) -> Any:
        return value(self.a).shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        return value(self.node).dtype

    @property
    def is_batched(self) -> bool:
        return len(self.rows) > 1

    def input_key(self) -> Hashable:
        """The same for products of one A. An inference graph repeats A's reshapes and casts for each."""
        node = before_reshapes(self.a)
        dtypes: list[torch.dtype] = []
        while is_float_cast(node):
            node, dtypes = before_reshapes(source(node)), [*dtypes, value(node).dtype]
        return node, *dtypes, str(value(self.a).shape)
