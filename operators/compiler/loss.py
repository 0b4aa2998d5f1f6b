"""`cross_entropy` of a layer's logits, where nothing else needs those, as `ops.linear_cross_entropy`.

This runs before autograd, on the calls that Dynamo saw, because the loss has a backward pass of its own.
"""

import operator
from math import ceil
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.operator_schemas import normalize_function
from torch.nn import functional

from tilewright.operators.compiler import calls, estimates, inductor, report
from tilewright.operators.compiler.calls import example
from tilewright.operators.compiler.nodes import Unfit, argument, same_shape, source
from tilewright.operators.compiler.policy import PREFIX, Kind, Policy
from tilewright.operators.compiler.report import Entry
from tilewright.operators.cross_entropy.api import linear_cross_entropy
from tilewright.operators.cross_entropy.chunks import TILE_ROWS
from tilewright.operators.cross_entropy.products import round_up

LEAST_CHUNK_ROWS = 4096
LEAST_LOGITS = 2**28  # with fewer, the small launches of each chunk show


def fuse_losses(module: fx.GraphModule, policy: Policy, version: str) -> None:
    for loss in module.graph.find_nodes(op="call_function", target=functional.cross_entropy):
        if way := _way_from_layer(loss):
            x, weight = (example(each) for each in way[0].args[:2])
            problem = f"cross_entropy {list(x.shape)} x {list(weight.shape)}"
            try:
                policy.require(Kind.LOSS)
                _check(way, loss)
                chunk_rows = None if policy.force or policy.save_memory else _rows_at_no_cost(way, loss)
                inductor.allow_caching(_replace(way, loss, chunk_rows), version)
                report.add(Entry("forward", "", problem, (Kind.LOSS.value,), ()))
                module.recompile()
            except Unfit as reason:
                report.add(Entry("forward", "", problem, None, (f"{Kind.LOSS}: {reason}",)))


def _way_from_layer(loss: fx.Node) -> list[fx.Node]:
    """The layer, and then each call up to the loss. Empty if the logits come from anything else."""
    way: list[Any] = [loss.args[0] if loss.args else loss.kwargs["input"]]
    while _keeps_rows_whole(way[0]):
        way.insert(0, source(way[0]))
    is_layer = way[0].target is functional.linear and len(way[0].args) >= 2 and calls.is_plain_tensor(way[-1])
    return way if is_layer and example(way[-1]).dim() == 2 else []


def _keeps_rows_whole(call: fx.Node) -> bool:
    """Whether it only casts its source, or rearranges or picks its rows."""
    if not (call.args and calls.is_plain_tensor(call) and calls.is_plain_tensor(source(call))):
        return False
    before, after = example(source(call)), example(call)
    if not same_shape(before.shape[-1:], after.shape[-1:]) or before.device != after.device:
        return False
    if call.target is operator.getitem:
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        spares_columns = index[-1:] == (slice(None),) or (... not in index and len(index) < before.dim())
        return spares_columns and all(each is ... or isinstance(each, slice) for each in index)
    return call.target in calls.CONVERSIONS or (call.target in calls.RESHAPES and before.dtype is after.dtype)


def _check(way: list[fx.Node], loss: fx.Node) -> None:
    layer, logits, given = way[0], example(way[0]), _arguments(loss)
    if any(calls.live_users(call) != [later] for call, later in zip(way, [*way[1:], loss], strict=True)):
        raise Unfit("the logits are needed too. Compile a function that returns only the loss")
    calls.expect_no_change(layer, loss)
    tensors = [example(each) for each in (*layer.args[:2], *layer.all_input_nodes, given["target"])]
    is_plain = all(map(calls.is_plain_tensor, tensors)) and tensors[1].dim() == 2
    if not is_plain or tensors[-1].is_floating_point() or (given["size_average"], given["reduce"]) != (None, None):
        raise Unfit("only plain tensors and targets of classes are taken")
    if (bias := argument(layer, 2, "bias")) is not None and not same_shape(example(bias).shape, logits.shape[-1:]):
        raise Unfit("its bias is no vector of the classes")
    if any(torch.promote_types(example(call).dtype, logits.dtype) is not example(call).dtype for call in way):
        raise Unfit("the logits are rounded on their way")
    reshaped = [example(call).shape[:-1] for call in way if call.target in calls.RESHAPES]
    if any(sum(not isinstance(extent, int) for extent in shape) > 1 for shape in reshaped):
        raise Unfit("the logits are reshaped to several symbolic sizes")


def _rows_at_no_cost(way: list[fx.Node], loss: fx.Node) -> int:
    """Of a chunk. Each chunk moves the weight and its gradient again, so only long ones are as fast as no chunks."""
    logits = example(way[0])
    rows, classes = (inductor.hint(extent) or 0 for extent in example(way[-1]).shape)
    chunks, gpu = round_up(rows, TILE_ROWS) // LEAST_CHUNK_ROWS, estimates.card_for(logits.device)
    is_on_kernels = logits.dtype is torch.bfloat16 and gpu is not None and gpu.is_hopper
    is_large = chunks > 1 and rows * classes >= LEAST_LOGITS
    if not (is_on_kernels and is_large) or _arguments(loss)["reduction"] == "none":
        raise Unfit(f"it would save memory but cost time. The option {PREFIX}save_memory asks for it")
    return round_up(ceil(rows / chunks), TILE_ROWS)


def _arguments(loss: fx.Node) -> dict[str, Any]:
    normalized = normalize_function(functional.cross_entropy, loss.args, loss.kwargs, normalize_to_only_use_kwargs=True)
    assert normalized
    return normalized.kwargs


def _replace(way: list[fx.Node], loss: fx.Node, chunk_rows: int | None) -> fx.Node:
    """The calls that picked the logits' rows pick the layer's input's instead."""
    graph, layer, given = loss.graph, way[0], _arguments(loss)
    steps = []
    for call in way[1:]:
        if call.target is operator.getitem:
            steps.append(call.args[1])
        elif call.target in calls.RESHAPES:
            steps.append([extent if isinstance(extent, int) else -1 for extent in example(call).shape[:-1]])
    bias = argument(layer, 2, "bias")
    names = ("weight", "reduction", "ignore_index", "label_smoothing")
    settings = {name: given[name] for name in names} | {"out_dtype": example(loss).dtype, "chunk_rows": chunk_rows}
    with graph.inserting_before(loss):
        arguments = (*layer.args[:2], bias, given["target"], steps, example(layer).dtype)
        fused = graph.call_function(loss_of_layer, arguments, settings)
    fused.meta.update(loss.meta)
    loss.replace_all_uses_with(fused)
    calls.erase([*way, loss])
    return fused


def loss_of_layer(
    x: Tensor, layer: Tensor, bias: Tensor | None, target: Tensor, steps: list[Any], dtype: torch.dtype, **settings: Any
) -> Tensor:
    """Each step is an index, or a list of the rows' new extents. `dtype` is that which the logits had."""
    for step in steps:
        x = x.reshape(*step, x.shape[-1]) if isinstance(step, list) else x[step]
    options = SimpleNamespace(batch_chunk_size=settings.pop("chunk_rows"))
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        return linear_cross_entropy(x.to(dtype), layer.to(dtype), target, linear_bias=bias, options=options, **settings)
