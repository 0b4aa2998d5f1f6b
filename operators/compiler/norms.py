"""An RMSNorm between two products.

A row's factor commutes with the second product. So the first stores `x * weight` and the sums of `x * x`, and the
second multiplies its own sums by the factor.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from tilewright.kernels.epilogue.graph import node
from tilewright.operators.compiler import pointwise
from tilewright.operators.compiler.inductor import hint
from tilewright.operators.compiler.inputs import Term
from tilewright.operators.compiler.nodes import Unfit, argument, aten, is_float_cast, is_reshape, same, source, value
from tilewright.operators.compiler.policy import Kind
from tilewright.operators.compiler.products import Product, RowFactor
from tilewright.operators.compiler.region import Member, Region

MOST_ROWS_FOR_PARTIAL_SUMS = 256  # each of the second product's tiles adds them up again, but no kernel runs between


class Norm(NamedTuple):
    scaled: Member
    squares: Member
    is_partial: bool
    eps: float
    replaced: frozenset[fx.Node]
    consumers: list[Product]

    def hand_over(self, scaled: fx.Node, squares: fx.Node) -> None:
        for product in self.consumers:
            product.node.update_arg(product.place_of_a, scaled)
            product.factor = RowFactor(squares, self.is_partial, self.eps)


def mean_of_squares(region: Region) -> fx.Node | None:
    """Where a norm of the product's rows begins, if one does."""
    for call in region.refused:
        if call.target is aten.mean.dim and _squared(source(call)) in region.aliases:
            frame, dims = region.aliases[source(call)].frame, argument(call, 1, "dim") or ()
            last = len(frame.shape) - 1
            is_of_rows = list(dims) in ([-1], [last]) and same(frame.shape[-1], region.products[0].n)
            if is_of_rows and frame.is_plain and argument(call, 2, "keepdim"):
                return call
    return None


def norm_at(mean: fx.Node, region: Region, products: Mapping[fx.Node, Product]) -> Norm:
    """It raises `Unfit` unless all of the norm's result goes to products."""
    square, first = source(mean), region.products[0]
    x, frame, _ = region.aliases[_squared(square)]
    padded = _only_user(mean)
    factor = _only_user(padded)
    last = _only_user(factor)
    eps = pointwise.constant(_other_operand(padded, aten.add, mean))
    is_rsqrt = factor.target is aten.rsqrt.default or (
        factor.target is aten.pow.Tensor_Scalar and factor.args[1] == -0.5
    )
    normed = region.aliases.get(_other_operand(last, aten.mul, factor))
    if eps is None or not is_rsqrt or len(square.users) > 1 or not normed or normed[:2] != (x, frame):
        raise Unfit("it is no RMSNorm")
    if first.is_batched or not isinstance(first.n, int):
        raise Unfit("its width is symbolic, or its product is batched")

    replaced, term = {square, last}, x.term
    while len(last.users) == 1:
        user = next(iter(last.users))
        if (operand := _other_operand(user, aten.mul, last)) is not None and value(user).shape == value(last).shape:
            term = Term.of(user, [term, region.inputs.term(operand, frame)])
        elif not is_float_cast(user):
            break
        last = user
    consumers = _consumers(last, products)
    dtype = consumers[0].dtype
    if any(each.is_batched or not same(each.k, first.n) or each.dtype is not dtype for each in consumers):
        raise Unfit("the next product does not take its rows as they are")
    if dtype is torch.float16:
        raise Unfit("fp16 has too little range for rows that are not yet normalised")

    is_partial = (hint(first.rows[0]) or 0) <= MOST_ROWS_FOR_PARTIAL_SUMS
    sums = node("partial_sums" if is_partial else "row_sum", node("mul", x.term.formula, x.term.formula))
    scaled = Member(last, term, (), (x,), Kind.NORM, dtype=dtype)
    squares = Member(mean, Term(sums, x.term.inputs), (), (x,), Kind.NORM, is_reduction=True, dtype=torch.float32)
    return Norm(scaled, squares, is_partial, eps, frozenset(replaced), consumers)


def _squared(call: fx.Node) -> fx.Node:
    """What it is the square of. If it is none, the graph's output, which follows from nothing here."""
    is_power = call.target is aten.pow.Tensor_Scalar and call.args[1] == 2
    is_product = call.target is aten.mul.Tensor and call.args[0] is call.args[1]
    return source(call) if is_power or is_product else call.graph.output_node()


def _only_user(call: fx.Node) -> fx.Node:
    if len(call.users) != 1:
        raise Unfit("its factor is needed elsewhere, as by a backward pass")
    return next(iter(call.users))


def _other_operand(call: fx.Node, operator: object, known: fx.Node) -> fx.Node:
    is_binary = getattr(call.target, "overloadpacket", None) is operator and not call.kwargs
    others = [each for each in call.args if each is not known] if is_binary else []
    return others[0] if len(others) == 1 else None  # type: ignore[return-value]


def _consumers(call: fx.Node, products: Mapping[fx.Node, Product]) -> list[Product]:
    found = []
    for user in call.users:
        if is_reshape(user) or is_float_cast(user):
            found += _consumers(user, products)
        elif user in products and products[user].a is call and user.args.count(call) == 1:
            found.append(products[user])
        else:
            raise Unfit("its result is needed by more than the next products")
    if not found:
        raise Unfit("its result is not used")
    return found
