"""From a call's built-in arguments and the user's function to one program."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple, NoReturn

from tilewright.kernels.epilogue.function import Recipe, run_traced
from tilewright.kernels.epilogue.program import Input, InputKind, Program, Step, Term
from tilewright.kernels.epilogue.value import Value, apply
from tilewright.kernels.errors import ArgumentError, EpilogueValueError

BUILT_INS = frozenset({"scale_a", "scale_b", "scale_b_up", "alpha", "beta", "c", "bias", "bias_up"})


class Activation(StrEnum):
    RELU = "relu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise EpilogueValueError(f"Expected an activation among {', '.join(cls)}, but got {value!r}.")


class Traced(NamedTuple):
    program: Program
    order: tuple[int, ...]  # for each input of the program, its place among those given; unused ones are left out
    returns_tuple: bool


@lru_cache(maxsize=1024)
def trace(
    built_ins: tuple[str, ...] = (),
    inputs: tuple[Input, ...] = (),
    activation: Activation | str | None = None,
    gated: bool = False,
    user: Recipe | None = None,
) -> Traced:
    """The program for `user(activation(alpha * scale_a * scale_b * acc + beta * c + bias))`.

    `built_ins` names the terms that are present. `inputs` describes them, and then the user's run-time inputs. When
    gated, the activation's result is multiplied by `alpha * scale_a * scale_b_up * acc_up + bias_up`.
    The steps and the order depend on which inputs are numbers, but not on the tensors' kinds or dtypes.
    """
    if not BUILT_INS.issuperset(built_ins):
        raise ArgumentError(f"Expected built-in inputs among {sorted(BUILT_INS)}, but got {built_ins}.")
    accumulators = [Value(f"acc{plane}") for plane in range(1 + gated)]
    leaves = [Value("number" if given.kind is InputKind.NUMBER else "tensor") for given in inputs]
    named = dict(zip(built_ins, leaves[: len(built_ins)], strict=True))

    value = _affine(accumulators[0], named, "scale_b", "c", "bias")
    if activation is not None:
        value = apply(Activation(activation).value, value)
    if gated:
        value *= _affine(accumulators[1], named, "scale_b_up", "bias_up")
    results, returns_tuple = run_traced(user, value, leaves[len(built_ins) :]) if user else ([value], False)

    order, steps, terms = _flatten(results, accumulators, leaves)
    return Traced(
        Program(tuple(inputs[place] for place in order), len(accumulators), steps, terms), order, returns_tuple
    )


def _affine(value: Value, named: Mapping[str, Value], scale_b: str, *addends: str) -> Value:
    # Multiplying the factors together first lets a kernel do so once for a whole row or tile.
    if factors := [named[name] for name in ("alpha", "scale_a", scale_b) if name in named]:
        value *= prod(factors[1:], start=factors[0])
    for name in addends:
        if name in named:
            value += named[name] * named.get("beta", 1) if name == "c" else named[name]
    return value


def _flatten(
    results: Sequence[Value | float], accumulators: Sequence[Value], leaves: Sequence[Value]
) -> tuple[tuple[int, ...], tuple[Step, ...], tuple[Term, ...]]:
    """Numbers inputs and steps by first use, merging repeats and dropping the unused: equal formulas come out equal."""
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    names = {id(accumulator): accumulator.op for accumulator in accumulators}
    order: list[int] = []
    steps: dict[str, tuple[str, Step]] = {}  # by their text, which tells 0.0 from -0.0

    def visit(value: Value | float) -> Term:
        if not isinstance(value, Value):
            return value
        if id(value) in names:
            return names[id(value)]
        if id(value) in places:
            name = f"in{len(order)}"
            order.append(places[id(value)])
        elif value.operands:
            step = Step(value.op, tuple(map(visit, value.operands)))
            name, _ = steps.setdefault(str(step), (f"t{len(steps)}", step))
        else:
            raise EpilogueValueError(
                "Expected an epilogue to use its own arguments, but got one kept from another call."
            )
        names[id(value)] = name
        return name

    terms = tuple(map(visit, results))
    return tuple(order), tuple(step for _, step in steps.values()), terms
