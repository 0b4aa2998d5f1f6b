"""What a forward pass keeps on autograd's context, and the eager function that does so."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.operands import Role
from tilewright.operators import prepare, settings
from tilewright.operators.gradients import Run, gradients, is_affine
from tilewright.operators.torch_internals import outside_autocast


class Product(torch.autograd.Function):
    """Eager autograd, in a small part of the host time that the custom op's takes."""

    @staticmethod
    def forward(ctx: Any, kind: GemmArgs, run: Run, *values: Any) -> tuple[torch.Tensor, ...]:
        result = prepare.launch_for(kind, values)(*values)
        ctx.options, ctx.run = settings.current().as_overrides, run
        save(ctx, kind, values)
        # torch as the fallback may return a view, which autograd would forbid changing in place.
        return tuple([out.detach() for out in result]) if isinstance(result, tuple) else (result.detach(),)

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor) -> tuple[Any, ...]:
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        with settings.overriding(ctx.options), outside_autocast():
            found = backward(ctx, of_outputs, wanted, ctx.run)
        return None, None, *map(found.get, range(len(ctx.kind.roles)))


def save(ctx: Any, kind: GemmArgs, values: Sequence[Any]) -> None:
    """No more than torch would keep: a bias or a residual may go, and so may the input of a frozen layer."""
    bs, needless = _needless(kind.roles, kind.program)
    if needless is not None and not any(values[place].requires_grad for place in bs):
        needless = (0, *needless)
    ctx.kind, ctx.numbers, ctx.unsaved, kept = kind, {}, {}, []
    for place, value in enumerate(values):
        if not isinstance(value, torch.Tensor):
            ctx.numbers[place] = value
        elif needless and place in needless:
            ctx.unsaved[place] = (value.shape, value.dtype)
        else:
            kept.append(value)
    ctx.save_for_backward(*kept)


@lru_cache(maxsize=256)
def _needless(roles: tuple[Role, ...], program: str) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The places of the B's, and of the inputs if the backward pass needs none of their values."""
    bs, inputs = (tuple(place for place, each in enumerate(roles) if each is role) for role in (Role.B, Role.INPUT))
    return bs, inputs if is_affine(program) else None


def backward(
    ctx: Any, of_outputs: Sequence[torch.Tensor], wanted: Collection[int], run: Run
) -> dict[int, torch.Tensor]:
    """The gradients of the operands at the places `wanted`."""
    kept = iter(ctx.saved_tensors)

    def restored(place: int) -> Any:
        if place in ctx.unsaved:
            shape, dtype = ctx.unsaved[place]
            return of_outputs[0].new_empty((), dtype=dtype).expand(shape)
        return ctx.numbers[place] if place in ctx.numbers else next(kept)

    return gradients(ctx.kind.with_values(map(restored, range(len(ctx.kind.roles)))), of_outputs, wanted, run)
