"""The loss's registered operators, and its gradients.

Exported programs hold their schemas, so arguments may be added with defaults, but never changed.
"""

from collections.abc import Callable
from typing import Any

import torch

from tilewright.operators import settings
from tilewright.operators.cross_entropy import carry, chunks
from tilewright.operators.cross_entropy.chunks import Partials
from tilewright.operators.cross_entropy.rows import Operands
from tilewright.operators.custom_op import inside_operator
from tilewright.operators.library import define, library
from tilewright.operators.tensors import PLAIN_TYPES
from tilewright.operators.torch_internals import keeps_graph, never_compiled, outside_autocast

Tensor = torch.Tensor

_OPERANDS, _TENSORS = len(Operands._fields), 5


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def on_meta(*given: Any) -> Any:  # with plain tensors nothing is being traced, and a recorder may be waiting
        return (run if type(given[0]) in PLAIN_TYPES else fake)(*given)

    operator = define(name + schema)
    library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    library.impl(name, on_meta, "Meta")
    return operator


def _forward(*given: Any) -> tuple[Tensor, ...]:
    with inside_operator(given[-1]):
        loss, partials = chunks.forward(Operands(*given[:_OPERANDS]), *given[_OPERANDS:-1])
    return loss, *partials


def _fake_forward(*given: Any) -> tuple[Tensor, ...]:
    operands, (reduction, _, wanted, chunk_rows, _) = Operands(*given[:_OPERANDS]), given[_OPERANDS:]
    partials = chunks.empty_partials(operands, wanted, chunk_rows)
    return partials.factor.new_empty(operands.target.shape if reduction == "none" else ()), *partials


def _fake_finish(values: Tensor, units: Tensor, last: Tensor, last_x: Tensor, *_: Any) -> Tensor:
    return last.new_empty(values.shape[0], last_x.shape[1])


def _finish(values: Tensor, units: Tensor, last: Tensor, last_x: Tensor, factor: Tensor, options: str) -> Tensor:
    with inside_operator(options):
        carry.finish(values, units, last, last_x, factor, out := _fake_finish(values, units, last, last_x))
    return out


def _finish_in_place(values: Tensor, units: Tensor, last: Tensor, last_x: Tensor, factor: Tensor, options: str) -> None:
    with inside_operator(options):
        carry.finish(values, units, last, last_x, factor, values)


# The arguments are `Operands` and then those of `chunks.forward`. The results are the loss and then `Partials`.
operator = _define(
    "linear_cross_entropy",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, int ignore_index, float smoothing, "
    "str reduction, Tensor? of_losses, bool[] wanted, int chunk_rows, str options) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_REST = "Tensor units, Tensor last, Tensor last_x, Tensor factor, str options"
_of_weight = _define("cross_entropy_finish", f"(Tensor carry, {_REST}) -> Tensor", _finish, _fake_finish)
_of_weight_in_place = _define(
    "cross_entropy_finish_in_place", f"(Tensor(a!) carry, {_REST}) -> ()", _finish_in_place, lambda *_: None
)


def call(operands: Operands, reduction: str, chunk_rows: int) -> Tensor:
    """Where each row's loss will get a gradient of its own, the backward pass has to compute the logits again."""
    ahead = torch.is_grad_enabled() and reduction != "none"
    wanted = [ahead and each is not None and each.requires_grad for each in operands[:3]]
    options = settings.thread.overrides if torch.compiler.is_compiling() else settings.current().as_overrides
    return operator(*operands, reduction, None, wanted, chunk_rows, options)[0]


def gradients(partials: Partials, wanted: list[bool], options: str, in_place: bool = False) -> list[Tensor | None]:
    """Of x, the weight and the bias. `in_place` lets the weight's take over the carry's memory."""
    factor, of_x, of_bias, values, units, last, last_x = partials
    of_weight = None
    if wanted[1] and in_place and values.dtype is last.dtype and values.shape[1] > 0:
        _of_weight_in_place(values, units, last, last_x, factor, options)
        of_weight = values.detach()
    elif wanted[1]:
        of_weight = _of_weight(values, units, last, last_x, factor, options)

    def scaled(partial: Tensor) -> Tensor:
        if type(partial) in PLAIN_TYPES:  # with no wide temporary. A compiler fuses the cast by itself
            return torch.mul(partial, factor, out=last.new_empty(partial.shape))
        return (partial * factor).to(last.dtype)

    return [scaled(of_x) if wanted[0] else None, of_weight, scaled(of_bias) if wanted[2] else None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.constants = inputs[_TENSORS:_OPERANDS]
    ctx.reduction, _, ctx.wanted, ctx.chunk_rows, ctx.options = inputs[_OPERANDS:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])


def _backward(ctx: Any, of_loss: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    operands, partials = Operands(*saved[:_TENSORS], *ctx.constants), Partials(*saved[_TENSORS:])
    with outside_autocast():
        if of_loss is None:
            found = []
        elif torch.is_grad_enabled():
            found = _differentiable(operands, ctx.reduction, of_loss, wanted)
        elif any(needed and not ahead for needed, ahead in zip(wanted, ctx.wanted, strict=True)):
            of_losses, reduction = of_loss.expand(operands.target.shape), ctx.reduction.replace("none", "sum")
            again = operator(*operands, reduction, of_losses, wanted, ctx.chunk_rows, ctx.options)
            found = gradients(Partials(*again[1:]), wanted, ctx.options, in_place=True)
        else:
            partials = partials._replace(factor=partials.factor * of_loss)
            found = gradients(partials, wanted, ctx.options, in_place=not keeps_graph())
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _differentiable(operands: Operands, reduction: str, of_loss: Tensor, wanted: list[bool]) -> list[Tensor | None]:
    """For `create_graph=True`."""
    # Views, since one operand may have been computed from another, whose gradient would then include that path.
    own: list[Any] = [it.view_as(it) if needed else it for it, needed in zip(list[Any](operands), wanted, strict=False)]
    loss = chunks.on_torch(Operands._make([*own, *operands[len(own) :]]), reduction)
    inputs = [each for each, needed in zip(own, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(loss, inputs, of_loss, create_graph=True))
    return [next(found) if needed else None for needed in wanted]


def _mapped(info: Any, dims: tuple[Any, ...], *given: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    def at(place: int) -> list[Any]:
        return [it.select(dim, place) if type(dim) is int else it for it, dim in zip(given, dims, strict=True)]

    results = [operator(*at(place)) for place in range(info.batch_size)]
    outputs = tuple(torch.stack(each) for each in zip(*results, strict=True))
    return outputs, (0,) * len(outputs)


torch.library.register_autograd(operator, _backward, setup_context=_save, lib=library)
torch.library.register_vmap(operator, _mapped, lib=library)
