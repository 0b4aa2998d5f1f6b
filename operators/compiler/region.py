"""All that an epilogue could compute: the nodes that follow from a product's elements, one element at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, NamedTuple

import torch
from torch import fx

from tilewright.kernels.epilogue.graph import Node, node
from tilewright.kernels.epilogue.program import MAX_STEPS
from tilewright.kernels.errors import EpilogueValueError
from tilewright.operators.compiler import pointwise
from tilewright.operators.compiler.editor import Editor
from tilewright.operators.compiler.frames import Frame
from tilewright.operators.compiler.inputs import Inputs, Term
from tilewright.operators.compiler.nodes import (
    FLOATS,
    Unfit,
    argument,
    aten,
    is_float_cast,
    is_generated,
    is_in_memory,
    is_view,
    name_of,
    readers,
    same,
    source,
    value,
)
from tilewright.operators.compiler.policy import Kind, Policy
from tilewright.operators.compiler.products import Product
from tilewright.operators.compiler.rotary import Rotation, rotations_of
from tilewright.operators.compiler.softmax import Statistics, needs_the_same_bits, statistics_at
from tilewright.operators.tensors import DTYPES

Views = tuple[tuple[Any, tuple[Any, ...]], ...]  # operators and their further arguments, from a kernel's output on


@dataclass(eq=False)
class Member:
    """A node that the kernel could compute."""

    call: fx.Node
    term: Term
    views: Views = ()
    parents: "tuple[Member, ...]" = ()
    kind: Kind | None = None  # None for a product
    is_reduction: bool = False
    is_storable: bool = True  # a view of a kernel's output has its dtype and its strides
    dtype: Any = None  # if it is not the node's
    lineage: "frozenset[Member]" = field(init=False)  # itself, and all that it is computed from

    def __post_init__(self) -> None:
        self.dtype = self.dtype or value(self.call).dtype
        self.lineage = frozenset([self]).union(*(parent.lineage for parent in self.parents))

    @property
    def bytes(self) -> int:
        """For each element of the product."""
        return 0 if self.is_reduction else self.dtype.itemsize


class Alias(NamedTuple):
    """A member's own node, or a view or a widening cast of it. Inductor keeps those, which cost nothing."""

    member: Member
    frame: Frame
    views: Views


class Region:
    """Of one product, or of a gate's two. It raises `Unfit` if they cannot run before the anchor."""

    def __init__(self, editor: Editor, products: Sequence[Product], anchor: fx.Node, policy: Policy) -> None:
        self.products, self.anchor, self.inputs = products, anchor, Inputs(editor, products[0], anchor)
        self.accumulators = [Node(f"acc{plane}") for plane in range(len(products))]
        self.members: list[Member] = []  # in the graph's order, the products first
        self.aliases: dict[fx.Node, Alias] = {}
        self.absorbed: set[fx.Node] = set()  # steps on the way to a member, of which the kernel has no need
        self.refused: dict[fx.Node, str] = {}
        self._editor, self._policy = editor, policy
        self._rotations: dict[fx.Node, Rotation] = {}  # by their results
        self._waiting: list[tuple[float, str, fx.Node]] = []
        for product, accumulator in zip(products, self.accumulators, strict=True):
            if editor.to_hoist(product.b, anchor) is None or not editor.see_same_memory(product.node, anchor):
                raise Unfit("its weight is not ready when its sibling runs")
            frame = Frame.plain(value(product.node).shape)
            self._admit(Member(product.node, self._start(product, accumulator, frame)), frame)
        while self._waiting:
            call = heappop(self._waiting)[-1]
            if call not in self.aliases and call not in self.refused and is_generated(call):
                try:
                    self._visit(call)
                except (Unfit, EpilogueValueError) as reason:
                    self.refused[call] = str(reason)

    @property
    def roots(self) -> list[Member]:
        return self.members[: len(self.products)]

    def outside_readers(self, ignored: Collection[fx.Node] = ()) -> dict[Member, list[fx.Node]]:
        """The nodes that use each member's value, and that no epilogue computes."""
        inside = {*self.aliases, *self.absorbed, *(member.call for member in self.members), *ignored}
        found: dict[Member, list[fx.Node]] = {member: [] for member in self.members}
        for call, alias in self.aliases.items():
            if call not in ignored:
                found[alias.member] += [user for user in call.users if user not in inside]
        return found

    def _start(self, product: Product, accumulator: Node, frame: Frame) -> Term:
        formula, inputs = pointwise.mul(accumulator, float(product.alpha)), frozenset[Any]()
        if factor := product.factor:
            squares = self.inputs.given(factor.squares)
            total = node("total", squares.leaf) if factor.is_partial else squares.leaf
            scale = node("rsqrt", node("add", node("mul", total, 1 / product.k), factor.eps))
            formula, inputs = node("mul", formula, scale), frozenset([squares])
        if product.addend is not None:
            addend = self.inputs.term(product.addend, frame)
            formula = node("add", formula, pointwise.mul(addend.formula, float(product.beta)))
            inputs |= addend.inputs
        return Term(formula, inputs)

    def _admit(self, member: Member, frame: Frame) -> None:
        is_float = member.dtype in FLOATS
        member.is_storable = member.kind is None or (is_float and frame.is_dense(member.call, frame.axes))
        self.members.append(member)
        self._alias(member.call, Alias(member, frame, member.views))

    def _alias(self, call: fx.Node, alias: Alias) -> None:
        self.aliases[call], following = alias, list(call.users)
        is_cut_up = any(user.target in (aten.slice.Tensor, aten.split.Tensor) for user in following)
        if is_cut_up and self._policy.allows(Kind.ROTARY) and alias.frame.axes[-1] == len(alias.frame.shape) - 1:
            for rotation in rotations_of(call):
                self._rotations[rotation.result] = rotation
                following.append(rotation.result)
        for user in following:
            heappush(self._waiting, (self._editor.places[user], user.name, user))

    def _visit(self, call: fx.Node) -> None:
        if not self._editor.see_same_memory(call, self.anchor):
            raise Unfit("a tensor is changed in place before it")
        if rotation := self._rotations.get(call):
            member, frame, views = self.aliases[rotation.source]
            term = Term(node("rotate_half", member.term.formula, float(rotation.distance)), member.term.inputs)
            self._admit(Member(call, term, views, (member,), Kind.ROTARY), frame)
            self.absorbed.update(rotation.between)
        elif is_view(call):
            member, frame, views = self.aliases[source(call)]
            if not (later := frame.after(call)):
                raise Unfit("it mixes the product's rows and columns")
            self._alias(call, Alias(member, later, (*views, (call.target, call.args[1:]))))
        elif is_float_cast(call) and value(call).itemsize > value(source(call)).itemsize and not is_in_memory(call):
            self._alias(call, self.aliases[source(call)])
        elif pointwise.is_pointwise(call):
            self._policy.require(Kind.POINTWISE)
            self._visit_pointwise(call)
        elif statistics := statistics_at(call):
            self._visit_softmax(self.aliases[source(call)], statistics)
        elif call.target is aten.sum.dim_IntList:
            self._visit_sum(call)
        else:
            raise Unfit("no epilogue computes it")

    def _visit_pointwise(self, call: fx.Node) -> None:
        operands, rank = pointwise.operands(call), value(call).dim()
        ours = [self.aliases[each] for each in call.all_input_nodes if each in self.aliases]
        frame = ours[0].frame.with_rank(rank)
        if not frame.is_filled_by(call) or any(each.frame.with_rank(rank).axes != frame.axes for each in ours):
            raise Unfit("it combines different elements of the product")
        if needs_the_same_bits(call):
            raise Unfit("a softmax or a maximum follows, whose gradient needs the product as it is stored")
        if len(self.members) > MAX_STEPS // 2:
            raise Unfit("the epilogue is full")
        terms = [
            self.aliases[each].member.term if each in self.aliases else self.inputs.term(each, frame)
            for each in operands
        ]
        views = ours[0].views + ((aten.unsqueeze.default, (0,)),) * (rank - len(ours[0].frame.shape))
        parents = tuple(each.member for each in ours)
        self._admit(Member(call, Term.of(call, terms), views, parents, Kind.POINTWISE), frame)

    def _visit_sum(self, call: fx.Node) -> None:
        """A bias's gradient. Any other sum is read by a kernel of Inductor's that has more to do."""
        member, frame, _ = self.aliases[source(call)]
        summed = {dim % len(frame.shape) for dim in argument(call, 1, "dim") or range(len(frame.shape))}
        split, shape = frame.split(self.products[0].n), list(value(call).shape)
        is_of_columns = split and split[0] and summed.intersection(frame.axes) == set(split[0]) and frame.is_plain
        is_stored = member.is_storable and not all(map(is_generated, readers(member.call)))
        if not (is_of_columns and is_stored and value(call).dtype in FLOATS) or self.products[0].is_batched:
            raise Unfit("only the column sums of a stored result are fused")
        if not all(map(self._editor.has_size, shape)):
            raise Unfit("it has sizes that the graph does not name")
        self._policy.require(Kind.COLUMN_SUM)
        term = Term(node("column_sum", member.term.formula), member.term.inputs)
        views = ((aten.reshape.default, (list(map(self._editor.size, shape)),)),)
        self.members.append(Member(call, term, views, (member,), Kind.COLUMN_SUM, is_reduction=True))

    def _visit_softmax(self, alias: Alias, statistics: Statistics) -> None:
        member, frame, _ = alias
        shape = list(value(statistics.maximum).shape)
        is_of_rows = frame.is_plain and same(frame.shape[-1], self.products[0].n) and not self.products[0].is_batched
        if not is_of_rows or any(value(each).dtype is not torch.float32 for each in statistics[:2]):
            raise Unfit("only a softmax of whole rows in fp32 is fused")
        if sum(not self._editor.has_size(extent) for extent in shape) > 1:
            raise Unfit("it has sizes that the graph does not name")
        self._policy.require(Kind.SOFTMAX)
        # Of the values as they are stored, or a row's probabilities would not add up to 1.
        stored = node(f"to_{DTYPES[member.dtype]}", member.term.formula)
        views = ((aten.reshape.default, (self._editor.extents(shape),)),)
        for call, op in ((statistics.maximum, "row_max"), (statistics.total, "row_sumexp")):
            term = Term(node(op, stored), member.term.inputs)
            self.members.append(Member(call, term, views, (member,), Kind.SOFTMAX, is_reduction=True))
        self.absorbed.update(statistics.between)

    def why_left(self, calls: Collection[fx.Node]) -> list[str]:
        """For the first of them that was refused, since the later ones often only wait for that."""
        return [f"{name_of(call)}: {reason}" for call, reason in self.refused.items() if call in calls][:1]
