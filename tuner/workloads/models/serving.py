"""What servers do to a model's layers: split them over tensor-parallel ranks, and join those that share an input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.workloads.models.layer import Layer

Block = dict[str, Layer]  # by role

_LATENT = ("q_a", "kv_a")  # every rank computes all of these
_WHOLE = (*_LATENT, "router", "shared_router")


def sharded(layers: Iterable[Layer], tp: int, note: Callable[[str], None]) -> list[Layer]:
    """One rank's layers. As in Megatron, a block's first layers are split along N and its last along K."""
    if tp == 1:
        return list(layers)
    local: list[Layer] = []
    whole: dict[str, None] = {}
    for block in _blocks(layers):
        split = {} if next(iter(block.values())).in_tower else _split(block, tp)
        local += (block | split).values()
        unsplit = (layer for role, layer in block.items() if role not in split and role not in _WHOLE)
        whole |= dict.fromkeys(layer.part if layer.in_tower else layer.group for layer in unsplit)
    if whole:
        note(f"These are whole on every rank: {', '.join(whole)[:400]}.")
    return local


def joined(layers: Iterable[Layer]) -> list[Layer]:
    result: list[Layer] = []
    for block in _blocks(layers):
        # In cross-attention, q reads the decoder, and k and v the encoder.
        attention = ("k", "v") if any(layer.is_cross_attention for layer in block.values()) else ("q", "k", "v")
        for roles, separator in ((attention, ""), (("gate", "up"), "_")):
            parts = [block[role] for role in roles if role in block]
            if len(parts) > 1 and len({(each.k, each.in_fp32, each.quantization) for each in parts}) == 1:
                role = separator.join(block.pop(each.role).role for each in parts)
                n, bias = sum(each.n for each in parts), any(each.bias for each in parts)
                result.append(replace(parts[0], role=role, n=n, bias=bias))
        result += block.values()
    return result


def _blocks(layers: Iterable[Layer]) -> Iterator[Block]:
    blocks: dict[str, Block] = {}
    for layer in layers:
        block = blocks.setdefault(layer.block, {})
        if layer.role in block:
            yield {layer.role: layer}
        else:
            block[layer.role] = layer
    yield from blocks.values()


def _split(block: Block, tp: int) -> Block:
    """The layers of the block that are split. A block whose first and last layers are not both known has none."""
    if head := block.get("head"):
        return {"head": replace(head, n=-(-head.n // tp))}
    if last := block.get("down"):
        _check_divides(last.k, tp, "experts' intermediate size" if last.experts else "intermediate size")
        widths = {role: block[role].n // tp for role in block.keys() & {"gate", "up", "gate_up"}}
    elif last := block.get("o"):
        widths = _attention_widths(block, last, tp)
    if not last or not widths:
        return {}
    return {role: replace(block[role], n=n) for role, n in widths.items()} | {last.role: replace(last, k=last.k // tp)}


def _attention_widths(block: Block, o: Layer, tp: int) -> dict[str, int]:
    head_dim = next(block[role] for role in ("v", "qkv", "kv_b", "q", "o") if role in block).head_dim
    _check_divides(o.k // head_dim, tp, "attention heads")
    widths = {}
    for role, layer in block.items():
        if role in ("k", "v"):
            widths[role] = layer.n // _kv_shards(block.get("v", layer).n // head_dim, tp)
        elif role == "qkv":
            kv = layer.n - o.k
            widths[role] = o.k // tp + kv // _kv_shards(kv // 2 // head_dim, tp)
        elif role in ("q", "q_b", "kv_b") or "in_proj_" in role:  # the last are linear attention's
            widths[role] = layer.n // tp
    if not widths:
        return {}
    gates = (role for role, layer in block.items() if layer.n == o.k and role not in ("o", *_LATENT))
    return dict.fromkeys(gates, o.k // tp) | widths


def _kv_shards(heads: int, tp: int) -> int:
    """With more ranks than key and value heads, each rank has a copy of one head."""
    if heads < tp:
        return max(heads, 1)
    _check_divides(heads, tp, "key and value heads")
    return tp


def _check_divides(size: int, tp: int, what: str) -> None:
    if size % tp:
        raise ArgumentError(f"Expected --tp to divide the {what} ({size}), but got {tp}.")
