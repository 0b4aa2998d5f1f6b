"""A tape as a key. Its numbers are constants of the kernel until they are seen to change, and run-time inputs after."""

import json
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import compress
from struct import Struct
from typing import Any

from tilewright.kernels.epilogue.graph import Node, node
from tilewright.kernels.epilogue.program import MAX_INPUTS
from tilewright.kernels.epilogue.value import NEXT_NUMBER

BUILT_INS = frozenset({"scale_a", "scale_b", "alpha", "beta", "c", "bias"})  # the inputs that `gemm` itself may add

# The tape as JSON, and the names of its run-time inputs. Equal recipes give equal programs.
Recipe = tuple[str, tuple[str, ...]]
# A tape's operations, the places of its results, and whether the function returned them as a tuple.
Outline = tuple[tuple[Any, ...], tuple[int, ...], bool]


def recipe_for(
    origin: Hashable, names: tuple[str, ...], outline: Outline, numbers: Sequence[Any], symbols: tuple[int, ...] = ()
) -> tuple[Recipe, tuple[int, ...]]:
    """The recipe, and the places of the numbers that follow the named inputs as run-time inputs.

    Numbers are compared with those of earlier tapes of the same origin and outline. The first always get the first
    recipe, so that a call keeps its kernel and its bits. `symbols` are the places of numbers that are not known yet.
    """
    seen = _seen(origin, names, outline)
    for variant in () if symbols else seen:
        if variant.pack(*compress(numbers, variant.fixed)) == variant.bits:
            return variant.answer
    changing = tuple(sorted({*symbols, *(seen[-1].changed_by(numbers) if seen else ())}))
    if len(BUILT_INS) + len(names) + len(changing) > MAX_INPUTS:
        changing = symbols
    variant = _Variant(names, outline, numbers, changing)
    seen[1:] = [variant]
    return variant.answer


@lru_cache(maxsize=1024)
def _seen(*key: Hashable) -> "list[_Variant]":
    """The first variant and the latest."""
    return []


class _Variant:
    """An outline with some of its numbers as constants. Those are compared by their bits, for -0.0 and NaN."""

    def __init__(
        self, names: tuple[str, ...], outline: Outline, numbers: Sequence[Any], changing: tuple[int, ...]
    ) -> None:
        fixed = [place not in changing for place in range(len(numbers))]
        self._constants = [float(number) if is_fixed else None for number, is_fixed in zip(numbers, fixed, strict=True)]
        self.fixed = fixed
        self.pack = Struct(f"{sum(fixed)}d").pack
        self.bits = self.pack(*compress(numbers, fixed))
        recipe = json.dumps([*outline, self._constants]), (*names, *(f"number {place}" for place in changing))
        self.answer = recipe, changing

    def changed_by(self, numbers: Sequence[Any]) -> list[int]:
        pairs = enumerate(zip(self._constants, numbers, strict=True))
        return [place for place, (old, new) in pairs if repr(old) != repr(float(new))]


def replay(recipe: Recipe, accumulator: Node, inputs: Sequence[Node]) -> tuple[list[Node | float], bool]:
    """The function's results, and whether it returned them as a tuple."""
    operations, results, returns_tuple, constants = json.loads(recipe[0])
    given = iter([accumulator, *(leaf for leaf, _ in zip(inputs, recipe[1], strict=True))])
    numbers = (next(given) if constant is None else constant for constant in constants)
    nodes: list[Node] = []

    def read(places: Sequence[int]) -> list[Node | float]:
        return [next(numbers) if place == NEXT_NUMBER else nodes[place] for place in places]

    for operation in operations:
        nodes.append(node(operation[0], *read(operation[1:])) if operation else next(given))
    return read(results), returns_tuple
