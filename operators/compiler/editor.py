"""Changes to an aten graph that keep it in order, and never move a read across a mutation."""

from bisect import bisect
from collections.abc import Callable, Hashable, Iterable
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tilewright.operators.compiler import inductor
from tilewright.operators.compiler.nodes import aten, is_generated, is_tensor, same, value
from tilewright.operators.quantized.custom_op import dequantize

MOST_HOISTED = 96  # nodes, for one input of an epilogue


class Editor:
    def __init__(self, graph: Graph) -> None:
        inductor.stable_topological_sort(graph)
        self._graph = graph
        self.places: dict[Node, float] = {node: place for place, node in enumerate(graph.nodes)}
        self._mutations = [place for node, place in self.places.items() if inductor.is_mutating(node.target)]
        self._made: dict[Hashable, Node] = {}
        self._sizes: dict[str, Node] = {}  # by formula
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(value(node), torch.SymInt):
                self._sizes.setdefault(str(value(node)), node)
        self._read_sizes_once()

    def _read_sizes_once(self) -> None:
        """A tensor whose size is read would have to exist."""
        first = dict(self._sizes)
        for node in list(self._graph.nodes):
            if node.op == "call_function" and isinstance(value(node), torch.SymInt):
                earlier = first.setdefault(str(value(node)), node)
                if earlier is not node and node.target is aten.sym_size.int:
                    self.replace(node, earlier)

    def has_size(self, size: Any) -> bool:
        return isinstance(size, int) or str(size) in self._sizes

    def size(self, size: Any) -> Any:
        """As an argument."""
        return size if isinstance(size, int) else self._sizes[str(size)]

    def extents(self, shape: Iterable[Any]) -> list[Any]:
        """As a reshape's argument. One may have no name."""
        return [self.size(extent) if self.has_size(extent) else -1 for extent in shape]

    def see_same_memory(self, one: Node, other: Node) -> bool:
        return bisect(self._mutations, self.places[one]) == bisect(self._mutations, self.places[other])

    def to_hoist(self, node: Node, anchor: Node) -> list[Node] | None:
        """What has to move for the node to precede the anchor. None if some of that cannot."""
        found: dict[Node, None] = {}
        waiting = [node]
        while waiting:
            each = waiting.pop()
            if self.places[each] >= self.places[anchor] and each not in found:
                if len(found) == MOST_HOISTED or not (_may_move(each) and self.see_same_memory(each, anchor)):
                    return None
                found[each] = None
                waiting += each.all_input_nodes
        return list(found)

    def hoist(self, node: Node, anchor: Node) -> Node:
        if self.places[node] >= self.places[anchor]:
            for each in node.all_input_nodes:
                self.hoist(each, anchor)
            anchor.prepend(node)
            self.places[node] = self._just_before(anchor)
        return node

    def add(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self._graph.inserting_before(before):
            node = self._graph.call_function(target, args, kwargs)
        with inductor.faking(value(before)):
            node.meta["val"] = target(*map_arg(args, value), **kwargs)
        self.places[node] = self._just_before(before)
        return node

    def _just_before(self, node: Node) -> float:
        return self.places[node] - 1e-3

    def once(self, key: Hashable, anchor: Node, make: Callable[[], Node]) -> Node:
        """A node that later products share."""
        if key not in self._made or not self.see_same_memory(self._made[key], anchor):
            self._made[key] = make()
        return self._made[key]

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.erase_unused([old])

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node in self.places and not node.users and (_may_move(node) or _is_product(node)):
                waiting += node.all_input_nodes
                self._graph.erase_node(node)
                del self.places[node]


def _may_move(node: Node) -> bool:
    if node.op != "call_function":
        return False
    if not isinstance(node.target, inductor.OpOverload):
        return node.target is getitem or isinstance(value(node), torch.SymInt)
    if node.target is dequantize:  # it stands for a packed weight
        return True
    is_pure = not inductor.is_mutating(node.target) and torch.Tag.nondeterministic_seeded not in node.target.tags
    if not is_pure or value(node) is None or node.target.namespace not in ("aten", "prims"):
        return False
    # Rotary embeddings get their angles from an outer product.
    return is_generated(node) or (node.target in (aten.mm.default, aten.bmm.default) and _is_outer(node))


def _is_outer(product: Node) -> bool:
    return same(value(product.args[0]).shape[-1], 1)


def _is_product(node: Node) -> bool:
    return is_tensor(node) and node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default)
