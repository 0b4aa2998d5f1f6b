"""What a forward pass keeps on autograd's context, and the gradients of its values from that."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.operands import B_SLOTS
from tilewright.kernels.posing.terms import INPUT
from tilewright.operators.form import Form, named
from tilewright.operators.gradients import Call, gradients, is_affine


def save(ctx: Any, form: Form, values: Sequence[Any]) -> None:
    """No more than torch would keep: a bias or a residual may go, and so may the input of a frozen layer."""
    given, affine = dict(zip(form.names, values, strict=True)), is_affine(Program.parse(form.formula))
    is_frozen = not any(given[slot].requires_grad for slot in B_SLOTS if slot in given)
    ctx.form, ctx.numbers, ctx.stand_ins, kept = form, {}, {}, []
    for name, value in given.items():
        if not isinstance(value, torch.Tensor):
            ctx.numbers[name] = value
        elif affine and (name.startswith(INPUT) or (name == "a" and is_frozen)):
            ctx.stand_ins[name] = (value.shape, value.dtype)
        else:
            kept.append(value)
    ctx.save_for_backward(*kept)


def backward(
    ctx: Any, of_outputs: Sequence[torch.Tensor], wanted: Sequence[str], call: Call
) -> dict[str, torch.Tensor]:
    form, kept = ctx.form, iter(ctx.saved_tensors)

    def restored(name: str) -> Any:
        if name in ctx.stand_ins:
            shape, dtype = ctx.stand_ins[name]
            return of_outputs[0].new_empty((), dtype=dtype).expand(shape)
        return ctx.numbers[name] if name in ctx.numbers else next(kept)

    operands = named(form, tuple(map(restored, form.names)))
    found = gradients(Program.parse(form.formula), operands, of_outputs, wanted, call)
    return {name: each.mT if form.transposed and name in B_SLOTS else each for name, each in found.items()}
