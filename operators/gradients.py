"""The backward pass: through the epilogue on torch's operators, and then through the product on our own."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

import torch

from tilewright.kernels.epilogue.on_torch import evaluate
from tilewright.kernels.epilogue.program import InputKind, Program, Term
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.operands import B_SLOTS
from tilewright.kernels.posing.terms import INPUT, Operands
from tilewright.operators.baseline import spread_over_rows
from tilewright.operators.form import Form

Call = Callable[[Form, Operands], Sequence[Any]]  # a differentiable product, giving its outputs
Gradients = dict[str, torch.Tensor]  # by the name of an operand; those of the sums go by their B's


def gradients(
    program: Program, operands: Operands, of_outputs: Sequence[torch.Tensor], wanted: Collection[str], call: Call
) -> Gradients:
    a, planes = operands["a"], B_SLOTS[: program.accumulators]
    if any(not name.startswith(INPUT) for name in wanted) and (a.dtype.itemsize == 1 or "scale_a" in operands):
        raise UnsupportedError("Expected no gradients for 8-bit or block-scaled operands, but they require them.")
    if "offsets" in operands and operands["b"].dim() == 3:
        products: _Products = _RowGroups(operands["offsets"], call)
    else:
        products = _SumGroups(operands["offsets"], call) if "offsets" in operands else _Products(call)
    if is_affine(program):
        found = _through_affine(program, operands, of_outputs, wanted, products)
    else:
        found = _through_any(program, operands, of_outputs, wanted, products)

    of_sums = {slot: found.pop(slot).to(a.dtype) for slot in planes if slot in found}
    for slot, of_sum in of_sums.items():
        if slot in wanted:
            found[slot] = products.of_b(a, operands[slot], of_sum)
        if "a" in wanted:
            of_a = products.of_a(a, operands[slot], of_sum)
            found["a"] = found["a"] + of_a if "a" in found else of_a
    return {name: found[name].to(operands[name].dtype) for name in wanted if name in found}


@lru_cache(maxsize=256)
def is_affine(program: Program) -> bool:
    """Whether it only adds tensors and multiplies them by numbers, so that its gradients need none of their values."""
    inputs = zip(program.input_names, program.inputs, strict=True)
    numbers = {name for name, given in inputs if given.kind is InputKind.NUMBER}
    return all(
        step.op == "add"
        or (step.op == "mul" and any(isinstance(term, float) or term in numbers for term in step.terms))
        for step in program.steps
    )


class _Products:
    """The products of a backward pass, for a batch of matrices."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def multiply(self, a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None = None, **rest: Any) -> Any:
        return self._call(Form(("a", "b", *rest), out_dtype=out_dtype), {"a": a, "b": b, **rest})[0]

    def of_a(self, a: torch.Tensor, b: torch.Tensor, of_sum: torch.Tensor) -> torch.Tensor:
        return self.multiply(_dense(of_sum), b.mT).sum_to_size(a.shape)

    def of_b(self, a: torch.Tensor, b: torch.Tensor, of_sum: torch.Tensor) -> torch.Tensor:
        if b.dim() == 2:  # the sum over the batch is part of the product
            a, of_sum = a.flatten(0, -2), of_sum.flatten(0, -2)
        if b.stride(-2) == 1:  # a gradient laid out as its weight is needs no copy
            return self.multiply(_dense(of_sum).mT, a).mT.sum_to_size(b.shape)
        return self.multiply(a.mT, _dense(of_sum)).sum_to_size(b.shape)

    def of_input(self, given: torch.Tensor, of_result: torch.Tensor) -> torch.Tensor:
        return of_result.sum_to_size(given.shape)

    def spread(self, given: Any, m: int) -> Any:
        return given

    def written(self, result: torch.Tensor) -> torch.Tensor:
        return result


class _SumGroups(_Products):
    """out[g] = a[:, part g] @ b[part g]"""

    def __init__(self, offsets: torch.Tensor, call: Call) -> None:
        super().__init__(call)
        self._offsets = offsets

    def of_a(self, a: torch.Tensor, b: torch.Tensor, of_sum: torch.Tensor) -> torch.Tensor:
        return self._in_groups(self.multiply(b, _dense(of_sum).mT, offsets=self._offsets)).mT

    def of_b(self, a: torch.Tensor, b: torch.Tensor, of_sum: torch.Tensor) -> torch.Tensor:
        return self._in_groups(self.multiply(a.mT, _dense(of_sum), offsets=self._offsets))

    def _in_groups(self, rows: torch.Tensor) -> torch.Tensor:
        """Zeros in the rows past the last group, which no kernel writes."""
        return rows.where(torch.arange(rows.shape[0], device=rows.device)[:, None] < self._offsets[-1], 0)


class _RowGroups(_SumGroups):
    """out[rows of g] = a[rows of g] @ b[g]"""

    def of_a(self, a: torch.Tensor, b: torch.Tensor, of_sum: torch.Tensor) -> torch.Tensor:
        return self._in_groups(self.multiply(_dense(of_sum), b.mT, offsets=self._offsets))

    def of_b(self, a: torch.Tensor, b: torch.Tensor, of_sum: torch.Tensor) -> torch.Tensor:
        if b.stride(-2) == 1:
            return self.multiply(_dense(of_sum).mT, a, offsets=self._offsets).mT
        return self.multiply(a.mT, _dense(of_sum), offsets=self._offsets)

    def of_input(self, given: torch.Tensor, of_result: torch.Tensor) -> torch.Tensor:
        of_result = self._in_groups(of_result)
        if given.dim() < 3:
            return of_result.sum_to_size(given.shape)
        zeros = torch.zeros_like(given, dtype=of_result.dtype)
        of_result = of_result.sum_to_size(of_result.shape[0], given.shape[-1])
        with torch.enable_grad():
            spread = self.spread(zeros.requires_grad_(), of_result.shape[0])
        return torch.autograd.grad(spread, zeros, of_result, create_graph=torch.is_grad_enabled())[0]

    def spread(self, given: Any, m: int) -> Any:
        return spread_over_rows(given, self._offsets, m)

    def written(self, result: torch.Tensor) -> torch.Tensor:
        return self._in_groups(result)


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    """The gradient of a sum comes expanded from one element, and copying it is quicker than reading it so."""
    return gradient.contiguous() if gradient.stride(-1) == 0 or gradient.stride(-2) == 0 else gradient


def _through_affine(
    program: Program,
    operands: Operands,
    of_outputs: Sequence[torch.Tensor],
    wanted: Collection[str],
    products: _Products,
) -> Gradients:
    names = dict(zip(program.input_names, (name for name in operands if name.startswith(INPUT)), strict=True))
    numbers: dict[Term, Any] = {term: operands[name] for term, name in names.items()}
    numbers = {term: value for term, value in numbers.items() if not isinstance(value, torch.Tensor)}
    flowing: dict[Term, torch.Tensor] = {}

    def send(term: Term, gradient: torch.Tensor) -> None:
        if isinstance(term, str) and term not in numbers:
            flowing[term] = flowing[term] + gradient if term in flowing else gradient

    for term, gradient in zip(program.results, of_outputs, strict=True):
        send(term, gradient)
    for name, (op, terms) in reversed(program.named_steps):
        if name in flowing:
            for term, other in zip(terms, terms[::-1], strict=True):
                if op == "add":
                    send(term, flowing[name])
                elif isinstance(other, float) or other in numbers:
                    send(term, flowing[name] * numbers.get(other, other))
    found = {
        slot: flowing[term] for term, slot in zip(program.accumulator_names, B_SLOTS, strict=False) if term in flowing
    }
    return found | {
        name: products.of_input(operands[name], flowing[term]) for term, name in names.items() if name in wanted
    }


def _through_any(
    program: Program,
    operands: Operands,
    of_outputs: Sequence[torch.Tensor],
    wanted: Collection[str],
    products: _Products,
) -> Gradients:
    """The forward pass kept no sums, so they are multiplied again."""
    a, twice = operands["a"], torch.is_grad_enabled()
    wide = torch.float64 if a.dtype is torch.float64 else torch.float32
    rest = {name: operands[name] for name in ("offsets", "scale_a", "scale_b") if name in operands}
    planes = B_SLOTS[: program.accumulators]
    values = {slot: products.written(products.multiply(a, operands[slot], wide, **rest)) for slot in planes}
    values |= {name: products.spread(given, a.shape[-2]) for name, given in operands.items() if name.startswith(INPUT)}
    sought = [name for name in values if name in wanted or name in planes]
    with torch.enable_grad():
        for name in sought:  # each gets a node of its own, even if one tensor was passed twice
            value = values[name].to(wide).expand_as(values["b"])
            values[name] = value if twice and value.requires_grad else value.detach().requires_grad_()
        given = list(values.values())
        outputs = evaluate(program, given[: len(planes)], given[len(planes) :])
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return {}
    results = torch.autograd.grad(
        [outputs[index] for index in live],
        [values[name] for name in sought],
        [of_outputs[index].to(wide) for index in live],
        create_graph=twice,
        allow_unused=True,
    )
    found = {name: result for name, result in zip(sought, results, strict=True) if result is not None}
    return {name: each if name in planes else products.of_input(operands[name], each) for name, each in found.items()}
