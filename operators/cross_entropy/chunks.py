"""The loss and its gradients, a chunk of rows at a time.

A chunk's logits become their own gradient as soon as its loss is known, so they are never computed twice. The gradients
are thus known before the backward pass, but for a factor. That pass applies it, and rounds them once.
"""

from itertools import count
from math import gcd
from typing import NamedTuple

import torch
from torch.nn import functional

from tilewright.operators.cross_entropy import products
from tilewright.operators.cross_entropy.carry import Carry, empty_carry
from tilewright.operators.cross_entropy.gradient import to_gradient
from tilewright.operators.cross_entropy.products import CLASS_ALIGNMENT, round_up, wide
from tilewright.operators.cross_entropy.rows import Operands, Rows

Tensor = torch.Tensor

USUAL_CHUNKS = 6
FEWEST_ROWS = 1024  # below this, the weight's gradient waits on memory and not on the tensor cores
WHOLE_BYTES, MOST_CHUNK_BYTES = 4 << 20, 1 << 30  # logits of less than the first are not worth cutting
TILE_ROWS = 128

_GOLDEN_SECTION = 0.618034


class Partials(NamedTuple):
    """What the forward pass leaves of the gradients. Those that are not wanted are empty."""

    factor: Tensor  # by which all of them have yet to be multiplied
    of_x: Tensor
    of_bias: Tensor
    carry: Tensor  # the weight's gradient from all chunks but the last
    units: Tensor
    last: Tensor  # the gradient of the last chunk's logits, in padded rows
    last_x: Tensor


def on_torch(operands: Operands, reduction: str) -> Tensor:
    """With all the logits."""
    x, weight, bias, target, class_weight, ignore_index, smoothing = operands
    logits = functional.linear(x, weight.flatten(0, -2), None if bias is None else bias.flatten())
    logits, dtype = logits.unflatten(1, weight.shape[:-1]).to(wide(x.dtype)), wide(x.dtype)
    class_weight = None if class_weight is None else class_weight.to(dtype)
    return functional.cross_entropy(
        logits, target, class_weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )


def rows_in_chunk(operands: Operands, for_weight: bool, chunk_rows: int) -> int:
    """Sizes may be symbolic, and few ranges of them need a graph of their own."""
    (rows, width), dtype = operands.x.shape, operands.x.dtype
    if chunk_rows:
        return torch.sym_min(rows, chunk_rows)
    logits_bytes = rows * operands.weight.shape[0] * dtype.itemsize
    if logits_bytes <= WHOLE_BYTES:
        return rows
    if for_weight and dtype is torch.float16 and rows <= 2 * width:  # an fp32 carry would be larger than the logits
        return rows
    chunks = torch.sym_max(2, torch.sym_min(rows // FEWEST_ROWS, USUAL_CHUNKS))
    chunks = torch.sym_max(chunks, (logits_bytes - 1) // MOST_CHUNK_BYTES + 1)
    size = (rows + chunks - 1) // chunks
    return round_up(size, TILE_ROWS) if rows > TILE_ROWS else size


def empty_partials(operands: Operands, wanted: list[bool], chunk_rows: int) -> Partials:
    """`wanted` says for x, the weight and the bias whether its gradient is."""
    (x, weight, *_), (for_x, for_weight, for_bias) = operands, wanted
    size, dtype = rows_in_chunk(operands, True, chunk_rows) if for_weight else 0, wide(x.dtype)
    return Partials(
        x.new_empty((), dtype=dtype),
        x.new_empty(x.shape if for_x else 0, dtype=dtype),
        x.new_empty(weight.shape[0] if for_bias else 0, dtype=dtype),
        *empty_carry(weight, (x.shape[0] - 1) // size if for_weight else 0),
        _empty_chunk(weight, size),
        x.new_empty(size, x.shape[1]),
    )


def forward(
    operands: Operands, reduction: str, of_losses: Tensor | None, wanted: list[bool], chunk_rows: int
) -> tuple[Tensor, Partials]:
    """The gradients are those of the reduced loss, with each row's part multiplied by `of_losses`."""
    (x, weight, *_), (for_x, for_weight, for_bias) = operands, wanted
    partials, size = empty_partials(operands, wanted, chunk_rows), rows_in_chunk(operands, for_weight, chunk_rows)
    order, carry = _mixed(len(x), x.device), Carry(partials.carry, partials.units)
    rows = Rows(operands, order, of_losses)
    buffer, x_buffer = partials[-2:] if for_weight else (_empty_chunk(weight, size), x.new_empty(size, x.shape[1]))
    partials.of_bias.zero_()
    for start in reversed(range(0, len(x), size)):  # so that the chunk that stays is a full one
        own, carries = slice(start, start + size), for_weight and start > 0
        places = order[own]
        own_x, padded = torch.index_select(x, 0, places, out=x_buffer[: len(places)]), buffer[: len(places)]
        chunk = padded[:, : len(weight)]
        terms = rows.take_logits(own, own_x, chunk)
        if not any(wanted):
            continue
        reach = carry.reach(own_x) if carries else None
        of_bias, bound = to_gradient(padded, len(weight), terms, for_bias, reach)
        if of_bias is not None:
            partials.of_bias.add_(of_bias)
        if for_x:
            partials.of_x.index_copy_(0, places, products.of_input(chunk, weight))
        if carries:
            carry.add(chunk, own_x, bound)
    loss, factor = rows.loss(reduction)
    loss = torch.empty_like(loss).index_copy_(0, order, loss) if reduction == "none" else loss
    return loss, partials._replace(factor=factor)


def _mixed(rows: int, device: torch.device) -> Tensor:
    """An order in which any run of rows is a fair sample. Sorted targets would give a carry that dwarfs the total."""
    step = next(step for step in count(int(rows * _GOLDEN_SECTION) or 1) if gcd(step, rows) == 1)
    return torch.arange(rows, device=device) * step % rows


def _empty_chunk(weight: Tensor, rows: int) -> Tensor:
    return weight.new_empty(rows, round_up(weight.shape[0], CLASS_ALIGNMENT))
