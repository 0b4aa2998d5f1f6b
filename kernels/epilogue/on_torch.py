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


def evaluate(
    program: Program, accumulators: Sequence[torch.Tensor], inputs: Sequence[Any], out_dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, ...]:
    """The program's outputs, differentiable, in the accumulators' shape. They are not yet converted to `out_dtype`.

    Each input is a number, or a tensor of any dtype that broadcasts against the accumulators. The outputs keep the
    accumulators' dtype, but integer sums and integer results need fp64, unless `out_dtype` has too few digits to tell.
    """
    if program == IDENTITY:
        return (accumulators[0],)
    like = accumulators[0]
    dtype = _working_dtype(like, out_dtype)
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
    if out_dtype is torch.int32:  # kernels saturate, where a cast's result depends on the device
        limits = torch.iinfo(out_dtype)
        outputs = [output.nan_to_num(limits.min).clamp(limits.min, limits.max) for output in outputs]
    return tuple(output if output.shape == like.shape else output.expand_as(like) for output in outputs)


def _working_dtype(sums: torch.Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype in (torch.int32, torch.int64):
        return torch.float64
    if sums.is_floating_point() or sums.is_complex():
        return sums.dtype
    return torch.float64 if out_dtype in (None, torch.float64) else torch.float32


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
