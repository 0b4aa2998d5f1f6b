"""Quantised products in a traced graph: shown to a compiler as torch's own, and joined again after its fusions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any, cast

import torch
from torch import Tensor, fx

from tilewright.kernels.arguments.keywords import B_NAMES, trace_text
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.problem import Problem
from tilewright.operators import custom_op
from tilewright.operators.quantized.custom_op import dequantize, headers_of, quantized_gemm
from tilewright.operators.quantized.held import Header
from tilewright.operators.quantized.weight import OPERATORS, QuantizedWeight

aten = torch.ops.aten

_VIEWS = (aten.t.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor, aten.alias.default)
# For each of torch's products: the places of its arguments in a call of ours, and their labels there.
_PRODUCTS = {
    aten.mm.default: ((0, 1), ["a", "b"]),
    aten.addmm.default: ((1, 2, 0), ["a", "b", "input bias"]),
    aten._grouped_mm.default: ((0, 1, 2), ["a", "b", "offsets"]),
}


def expose(graph: fx.Graph) -> None:
    """Each product with at most a bias becomes one of torch's, whose B is a `tilewright::dequantize`."""
    for node in graph.find_nodes(op="call_function", target=quantized_gemm):
        texts, parts, tensors, *rest = node.args
        target = next((each for each in _PRODUCTS if rest == _arguments(each)), None)
        if target is None or not texts[0] or any(user.target is not getitem for user in node.users):
            continue
        a, codes, *others = (each.meta["val"] for each in tensors)
        is_grouped, dtype = target is aten._grouped_mm.default, headers_of(*texts)[0][1].dtype
        if (a.dim(), codes.dim()) != (2, 2 + is_grouped) or not (is_grouped or all(it.dtype is dtype for it in others)):
            continue
        with graph.inserting_before(node):
            operands = [tensors[0], _emit(graph, dequantize, texts[0], [tensors[1], *parts]), *tensors[2:]]
            placed = sorted(zip(_PRODUCTS[target][0], operands, strict=True), key=lambda pair: pair[0])
            product = graph.call_function(target, tuple(operand for _, operand in placed))
        product.meta = node.meta | {"val": node.meta["val"][0]}
        for user in list(node.users):
            user.replace_all_uses_with(product)
            graph.erase_node(user)
        graph.erase_node(node)


def fold(graph: fx.Graph, as_gemm: Callable[[fx.Node], Sequence[Any] | None] = lambda node: None) -> None:
    """The inverse of `expose`, for fused products too. A backward pass's product keeps its dequantised weight.

    `as_gemm` gives `tilewright::gemm`'s arguments for a call of the compiler's own operator.
    """
    for node in list(graph.nodes):
        if arguments := node.args if node.target is custom_op.operator else as_gemm(node):
            tensors, *rest = arguments
        elif node.target in _PRODUCTS and not node.kwargs and len(node.args) == len(_PRODUCTS[node.target][0]):
            tensors, rest = [node.args[place] for place in _PRODUCTS[node.target][0]], _arguments(node.target)
        else:
            continue
        weights = [weight_of(b) for b in tensors[1 : 1 + sum(label in B_NAMES for label in rest[1])]]
        if not all(weight is not None and weight._header.transposed for weight in weights):
            continue
        with graph.inserting_before(node):
            parts = [_parts(graph, b) for b in tensors[1 : 1 + len(weights)]]
            flat = [tensors[0], *(own[0] for own in parts), *tensors[1 + len(weights) :]]
            texts = [each._header.text for each in weights if each is not None]
            further = [part for own in parts for part in own[1:]]
            result = graph.call_function(quantized_gemm, (texts, further, flat, *rest))
            result.meta = node.meta | ({} if arguments else {"val": [node.meta["val"]]})
            if not arguments:
                result = graph.call_function(getitem, (result, 0))
                result.meta = dict(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    for node in reversed(graph.nodes):
        if not node.users and weight_of(node) is not None:
            graph.erase_node(node)


def as_posed(problem: Problem, bs: Sequence[fx.Node]) -> Problem:
    """The problem that a product of these B's poses once it is folded. One with FP8 activations is left as it is."""
    headers = [it._header if it is not None and it._header.transposed else None for it in map(weight_of, bs)]
    if len({header and header._replace(n=0) for header in headers}) > 1:
        raise UnsupportedError("their weights differ in format")
    if not (header := headers[0]) or header.activations or header.decoded_dtype is not header.dtype:
        return problem
    if "order" in header.parts and len(set(map(_root, bs))) > 1:
        raise UnsupportedError("each of their weights reorders its groups")
    return replace(problem, weight_format=header.format, b_aligned=True)


def weight_of(node: Any) -> QuantizedWeight | None:
    """The fake weight whose values the node gives, if there is one."""
    if not isinstance(node, fx.Node):
        return None
    if node.target is dequantize:
        text, parts = cast(tuple[str, list[fx.Node]], node.args)
        return QuantizedWeight(Header.parse(text), [part.meta["val"] for part in parts])
    if node.target in _VIEWS and len(node.all_input_nodes) == 1 and (base := weight_of(node.args[0])) is not None:
        return OPERATORS[node.target](base, *node.args[1:], **node.kwargs)
    return None


def _arguments(target: Any) -> list[Any]:
    """Those of `tilewright::gemm` after its tensors, for one of torch's products."""
    biased = target is aten.addmm.default
    program = trace_text(("bias",) * biased, (False,) * biased, None, False, None)[0]
    return [None, _PRODUCTS[target][1], program, False, None, "", ""]


def _parts(graph: fx.Graph, node: fx.Node) -> list[fx.Node]:
    """Nodes for the tensors of `weight_of(node)`, each cut as the views between cut it."""
    weight = weight_of(node)
    assert weight is not None
    wholes: Any = _root(node).args[1]
    return [_narrowed(graph, whole, part) for whole, part in zip(wholes, weight._parts, strict=True)]


def _root(node: fx.Node) -> fx.Node:
    return node if node.target is dequantize else _root(node.all_input_nodes[0])


def _narrowed(graph: fx.Graph, node: fx.Node, part: Tensor) -> fx.Node:
    whole = node.meta["val"]
    skipped = part.storage_offset() - whole.storage_offset()
    for axis, (extent, stride) in enumerate(zip(part.shape, whole.stride(), strict=True)):
        if extent != whole.shape[axis]:
            start, skipped = divmod(int(skipped), int(stride))
            node = _emit(graph, aten.slice.Tensor, node, axis, start, start + int(extent))
    return node


def _emit(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*fx.map_arg(args, lambda each: each.meta["val"]))
    return node
