"""From a call's built-in arguments and the user's function to one program."""

from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache, partial, reduce
from typing import NamedTuple, NoReturn

from tilewright.kernels.epilogue.graph import Node, flatten, node
from tilewright.kernels.epilogue.program import Input, InputKind, Program
from tilewright.kernels.epilogue.recipe import BUILT_INS, Recipe, replay
from tilewright.kernels.errors import ArgumentError, EpilogueValueError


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
    gated, the activation's result is multiplied by `alpha * scale_a * acc_up`.
    The steps and the order depend on which inputs are numbers, but not on the tensors' kinds or dtypes.
    """
    if not BUILT_INS.issuperset(built_ins):
        raise ArgumentError(f"Expected built-in inputs among {sorted(BUILT_INS)}, but got {built_ins}.")
    accumulators = [Node(f"acc{plane}") for plane in range(1 + gated)]
    leaves = [Node("number" if given.kind is InputKind.NUMBER else "tensor") for given in inputs]
    named = dict(zip(built_ins, leaves[: len(built_ins)], strict=True))

    value = _affine(accumulators[0], named, ("alpha", "scale_a", "scale_b"), ("c", "bias"))
    if activation is not None:
        value = node(Activation(activation).value, value)
    if gated:
        value = node("mul", value, _affine(accumulators[1], named, ("alpha", "scale_a")))
    results, returns_tuple = replay(user, value, leaves[len(built_ins) :]) if user else ([value], False)

    order, steps, terms = flatten(results, accumulators, leaves)
    return Traced(
        Program(tuple(inputs[place] for place in order), len(accumulators), steps, terms), order, returns_tuple
    )


def _affine(value: Node, named: Mapping[str, Node], scales: tuple[str, ...], addends: tuple[str, ...] = ()) -> Node:
    # Multiplying the factors together first lets a kernel do so once for a whole row or tile.
    if factors := [named[name] for name in scales if name in named]:
        value = node("mul", value, reduce(partial(node, "mul"), factors))
    for name in addends:
        if name in named:
            value = node("add", value, node("times", named[name], named.get("beta", 1) if name == "c" else 1))
    return value
