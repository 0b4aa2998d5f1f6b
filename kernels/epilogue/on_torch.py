"""Epilogues on torch tensors: the fallback, the gradients, and the reference that kernels are checked against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tilewright.kernels.epilogue.program import ARITY, IDENTITY, Program, Term

_NAMED_OTHERWISE: dict[str, Callable[..., torch.Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "softplus": partial(functional.softplus, threshold=40),  # the default of 20 is exact only to fp32
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
}
_FUNCTIONS = {op: _NAMED_OTHERWISE.get(op) or getattr(torch, op) for op in ARITY}
_TAKE_A_NUMBER_LAST = frozenset({"add", "sub", "mul", "div", "pow", "lt", "le", "eq", "ne"})


def evaluate(program: Program, accumulators: Sequence[torch.Tensor], inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """The program's outputs, differentiable, in the accumulators' shape and dtype (fp32 if they are integers).

    Each input is a number, or a tensor of any dtype that broadcasts against the accumulators.
    """
    if program == IDENTITY:
        return (accumulators[0],)
    like = accumulators[0]
    dtype = like.dtype if like.is_floating_point() or like.is_complex() else torch.float32
    names = [*program.accumulator_names, *program.input_names]
    values = {
        name: given.to(dtype) if isinstance(given, torch.Tensor) else given
        for name, given in zip(names, [*accumulators, *inputs], strict=True)
    }

    def read(term: Term) -> Any:
        return values[term] if isinstance(term, str) else term

    for name, step in program.named_steps:
        values[name] = _call(step.op, [read(term) for term in step.terms], dtype, like.device).to(dtype)
    outputs = [_as_tensor(read(result), dtype, like.device) for result in program.results]
    return tuple(output if output.shape == like.shape else output.expand_as(like) for output in outputs)


def apply(op: str, *operands: Any) -> Any:
    """One operation on tensors and numbers. Numbers alone give a number."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if not tensors:
        return _call(op, operands, torch.float64, torch.device("cpu")).item()
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.get_default_dtype())
    return _call(op, operands, dtype, tensors[0].device)


def _call(op: str, operands: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if op in _TAKE_A_NUMBER_LAST:
        return _FUNCTIONS[op](_as_tensor(operands[0], dtype, device), operands[1])
    return _FUNCTIONS[op](*[_as_tensor(operand, dtype, device) for operand in operands])


def _as_tensor(given: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A fill, unlike a copy from the host, can be captured in a CUDA graph."""
    return given if isinstance(given, torch.Tensor) else torch.full((), given, dtype=dtype, device=device)
