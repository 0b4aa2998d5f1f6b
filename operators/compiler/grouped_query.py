"""Attention of one token whose keys and values were repeated for each head of a group.

With a mask, transformers copies a layer's whole cache that way at every step. A group's heads can stand for tokens of
one head instead, which gives the same result with no copy. This runs before torch has chosen a kernel for attention.
"""

from typing import Any

from torch import Tensor, fx
from torch.nn import functional

from tilewright.operators.compiler import calls, inductor, report
from tilewright.operators.compiler.calls import example
from tilewright.operators.compiler.nodes import Unfit, same, same_shape, source
from tilewright.operators.compiler.policy import Kind, Policy
from tilewright.operators.compiler.report import Entry

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def fold_groups(module: fx.GraphModule, policy: Policy, version: str) -> None:
    graph = module.graph
    for attention in graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_NAMES, attention.args, strict=False)) | dict(attention.kwargs)
        query, copies = given["query"], [given["key"], given["value"]]
        is_one_token = calls.is_plain_tensor(query) and example(query).dim() == 4 and same(example(query).shape[2], 1)
        if not (is_one_token and all(map(_is_repeated, copies))):
            continue
        problem = f"attention {list(example(query).shape)} x {list(example(copies[0]).shape)}"
        try:
            policy.require(Kind.GROUPED_QUERY)
            _check(attention, given)
        except Unfit as reason:
            report.add(Entry("forward", "", problem, None, (f"{Kind.GROUPED_QUERY}: {reason}",)))
            continue
        with graph.inserting_before(attention):
            folded = graph.call_function(
                attend, (query, *map(source, copies), given.get("attn_mask"), given.get("scale"))
            )
        folded.meta.update(attention.meta)
        inductor.allow_caching(folded, version)
        attention.replace_all_uses_with(folded)
        calls.erase([*dict.fromkeys(copies), attention])
        module.recompile()
        report.add(Entry("forward", "", problem, (Kind.GROUPED_QUERY.value,), ()))


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """The keys and values are expanded along their third axis."""
    batch, groups, heads_each = keys.shape[:3]
    grouped = query.reshape(batch, groups, heads_each, query.shape[-1])
    result = functional.scaled_dot_product_attention(grouped, keys[:, :, 0], values[:, :, 0], mask, scale=scale)
    return result.reshape(batch, groups * heads_each, 1, values.shape[-1])


def _is_repeated(copy: fx.Node) -> bool:
    if copy.target not in calls.RESHAPES or not copy.args or not calls.is_plain_tensor(source(copy)):
        return False
    expanded = example(source(copy))
    if expanded.dim() != 5 or not same(expanded.stride(2), 0):
        return False
    batch, groups, heads_each, *rest = expanded.shape
    return source(copy).target == "expand" and same_shape(example(copy).shape, (batch, groups * heads_each, *rest))


def _check(attention: fx.Node, given: dict[str, Any]) -> None:
    query, mask = example(given["query"]), example(given.get("attn_mask"))
    keys, values = (example(source(given[name])) for name in ("key", "value"))
    if given.get("dropout_p", 0) != 0 or given.get("is_causal", False) is not False or example(attention).requires_grad:
        raise Unfit("it is causal, or has dropout or gradients")
    is_alike = same_shape(keys.shape[:3], values.shape[:3])
    if not (is_alike and same_shape(query.shape[:2], example(given["key"]).shape[:2])):
        raise Unfit("its queries, keys and values differ in their heads")
    if mask is not None and not (calls.is_plain_tensor(mask) and all(same(extent, 1) for extent in mask.shape[-3:-1])):
        raise Unfit("its mask differs between heads")
    for name in ("key", "value"):
        calls.expect_no_change(given[name], attention)
