"""Which launch takes a product: alone or with its siblings, and with how much of what follows it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from torch import fx

from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.errors import EpilogueValueError
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import MAX_SIBLINGS
from tilewright.operators.compiler import estimates, norms
from tilewright.operators.compiler.cuts import Cut, Cutter
from tilewright.operators.compiler.editor import Editor
from tilewright.operators.compiler.frames import Frame
from tilewright.operators.compiler.inputs import Inputs
from tilewright.operators.compiler.launches import Launch, problem_of
from tilewright.operators.compiler.nodes import Unfit, same, same_shape, value
from tilewright.operators.compiler.policy import Kind, Policy
from tilewright.operators.compiler.products import Product
from tilewright.operators.compiler.region import Region

# Stand-ins for the epilogue of a product that follows a norm, by whether it gets partial sums.
_AFTER_NORM = {
    True: Program.parse("matrix:fp32;total in0,rsqrt t0,mul acc0 t1;t2"),
    False: Program.parse("column:fp32;rsqrt in0,mul acc0 t0;t1"),
}
_WIDEST_PRICED = 16384  # past this, the cost model's error on the whole product exceeds what a norm costs


class Plan(NamedTuple):
    launch: Launch
    time_us: float  # with what it leaves to Inductor


class Planner:
    """For the product at the anchor. `notes` gathers why other plans were passed over."""

    def __init__(
        self, editor: Editor, pending: Mapping[fx.Node, Product], anchor: fx.Node, gpu: Gpu, policy: Policy
    ) -> None:
        self._editor, self._pending, self._anchor, self._gpu, self._policy = editor, pending, anchor, gpu, policy
        self._alone: dict[Product, Plan] = {}
        self.notes: list[tuple[Kind, str]] = []

    def choose(self, siblings: Sequence[Product]) -> Launch:
        """`siblings` have the same A, and the anchor's product is the first. Only that one is sure to be taken."""
        first, ready = siblings[0], []
        self._alone[first] = self._plan_alone(first)
        for product in siblings[1 : 2 * MAX_SIBLINGS]:
            try:
                self._alone[product] = self._plan_alone(product)
                ready.append(product)
            except Unfit as reason:
                self._note(Kind.SIBLINGS, reason)
        group = [first, *ready]
        for pair in combinations(tuple(group), 2):
            if set(pair) <= set(group) and (gate := self._gate(pair)):
                if first in pair:
                    return gate.launch
                group = [product for product in group if product not in pair]
        return (self._siblings(group[:MAX_SIBLINGS]) or self._alone[first]).launch

    def _plan_alone(self, product: Product) -> Plan:
        region = Region(self._editor, [product], self._anchor, self._policy)
        cutter = Cutter(region, self._gpu)
        least = cutter.least()
        plain = Plan(Launch.of(least), self._time_us(Launch.of(least), is_needed=True))
        better = [[cut] for cut in cutter.best() if cut.score_us < least.score_us]
        plan = self._best(Kind.POINTWISE, better, plain.time_us) or plain
        if mean := norms.mean_of_squares(region):
            try:
                self._policy.require(Kind.NORM)
                return self._with_norm(norms.norm_at(mean, region, self._pending), region, plan) or plan
            except (Unfit, EpilogueValueError) as reason:
                self._note(Kind.NORM, reason)
        return plan

    def _with_norm(self, norm: norms.Norm, region: Region, without: Plan) -> Plan | None:
        cutter, later_us = Cutter(region, self._gpu, norm), 0.0
        for product in norm.consumers:  # once the norm is gone, each has to be taken
            if product.addend is not None:
                Inputs(self._editor, product, product.node).term(product.addend, Frame.plain(value(product.node).shape))
        if not self._policy.force:
            plain = max((problem_of([product]) for product in norm.consumers), key=lambda problem: problem.n)
            plain = replace(plain, n=min(plain.n, _WIDEST_PRICED))
            scaled = replace(plain, epilogue=_AFTER_NORM[norm.is_partial])
            later_us = estimates.time_us(scaled, self._gpu) - estimates.time_us(plain, self._gpu)
        limit_us = without.time_us + cutter.moving_us(norm.scaled.bytes) - later_us
        return self._best(Kind.NORM, ([cut] for cut in cutter.best()), limit_us)

    def _gate(self, pair: Sequence[Product]) -> Plan | None:
        if not (self._policy.allows(Kind.GATE) and same(pair[0].n, pair[1].n) and _are_laid_alike(pair)):
            return None
        region = Region(self._editor, pair, self._anchor, self._policy)
        both = set(region.roots)
        cuts = [[cut] for cut in Cutter(region, self._gpu).best() if any(both <= member.lineage for member in cut.kept)]
        # Apart, each counts the kernel of Inductor's that they share, but neither the write of its result.
        return self._best(Kind.GATE, cuts, sum(self._alone[product].time_us for product in pair))

    def _siblings(self, group: Sequence[Product]) -> Plan | None:
        group = [each for each in group if _are_laid_alike([group[0], each])]
        best = [self._alone[product].launch.cuts[0] for product in group]
        if len(group) < 2 or not self._policy.allows(Kind.SIBLINGS) or any(cut.norm for cut in best):
            return None
        apart_us = sum(self._alone[product].time_us for product in group)
        return self._best(Kind.SIBLINGS, _mixtures(best, self._gpu), apart_us)

    def _best(self, kind: Kind, candidates: Iterable[Sequence[Cut]], limit_us: float) -> Plan | None:
        """The quickest of those that beat the limit. If fusions are forced, the first."""
        plans, reason = [], None
        for cuts in candidates:
            try:
                launch = Launch.of(*cuts)
                plans.append(Plan(launch, self._time_us(launch)))
            except (Unfit, EpilogueValueError) as unfit:
                reason = reason or unfit
        if self._policy.force and plans:
            return plans[0]
        best = min(plans, key=lambda plan: plan.time_us, default=None)
        if best and best.time_us < limit_us:
            return best
        if best or reason:
            self._note(kind, reason or "it is not expected to gain")
        return None

    def _time_us(self, launch: Launch, is_needed: bool = False) -> float:
        problem, rest_us = launch.problem(), sum(cut.rest_us for cut in launch.cuts)
        if not (self._policy.force or is_needed):
            return estimates.time_us(problem, self._gpu) + rest_us
        with suppress(Unfit):
            return estimates.time_us(problem, self._gpu) + rest_us
        return float("inf")

    def _note(self, kind: Kind, reason: object) -> None:
        self.notes.append((kind, str(reason)))


def _are_laid_alike(products: Sequence[Product]) -> bool:
    first, second = (value(product.b) for product in products)
    majors = [same(b.stride(-1), 1) for b in (first, second)]
    return not products[0].is_batched and majors[0] == majors[1] and same_shape(products[0].rows, products[1].rows)


def _mixtures(best: Sequence[Cut], gpu: Gpu) -> Iterator[Sequence[Cut]]:
    """Each sibling's best cut; then the furthest that each can go, which may be more alike; then the products alone."""
    cutters = [Cutter(cut.region, gpu) for cut in best]
    yield best
    yield [cutter.best()[0] for cutter in cutters]
    yield [cutter.least() for cutter in cutters]
