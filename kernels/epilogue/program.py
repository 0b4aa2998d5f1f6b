"""A traced epilogue: plain data that hashes, pickles and goes to JSON, since it is part of a problem's key.

Its stored form is one line of text, such as `row:bf16;add acc0 in0,gelu t0;t1`: the inputs, the steps and the results.
A gated program starts with `gated;`. Stores hold that text, so an operation's name and meaning can never change.
"""

import zlib
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Self

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError

# A kernel repeats every step for each element that a thread holds.
MAX_STEPS = 128
MAX_INPUTS = 16
MAX_OUTPUTS = 2

# Each is a function of the same name in the `math*.cuh` files and in `on_torch.py`. A comparison gives 1 or 0.
ARITY = {
    **dict.fromkeys(("neg", "abs", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"), 1),
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "sigmoid", "softplus", "relu", "gelu", "gelu_tanh", "silu"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "minimum", "maximum", "lt", "le", "eq", "ne"), 2),
    "where": 3,
}

_BRIEF_LENGTH = 48


class InputKind(StrEnum):
    NUMBER = "number"  # a Python number, passed by value
    ELEMENT = "element"  # one value on the device
    ROW = "row"  # a value for each column, such as a bias
    COLUMN = "column"  # a value for each row
    MATRIX = "matrix"

    @property
    def has_rows(self) -> bool:
        return self in (InputKind.COLUMN, InputKind.MATRIX)

    @property
    def has_cols(self) -> bool:
        return self in (InputKind.ROW, InputKind.MATRIX)


class Input(NamedTuple):
    kind: InputKind
    dtype: DType
    batched: bool = False  # it differs between the matrices of a batch, or between groups

    def __str__(self) -> str:
        return f"{self.kind}:{self.dtype}{':batched' * self.batched}"


NUMBER = Input(InputKind.NUMBER, DType.FP64)

Term = str | float  # a constant, or a name: `acc0`, `in0` for the first input, `t0` for the first step


class Step(NamedTuple):
    op: str
    terms: tuple[Term, ...]

    def __str__(self) -> str:
        return " ".join([self.op, *map(str, self.terms)])


@dataclass(frozen=True, slots=True, repr=False)
class Program:
    """Straight-line arithmetic on one element. It holds no user's text, and cannot be built malformed."""

    inputs: tuple[Input, ...] = field(default=(), compare=False)
    accumulators: int = field(default=1, compare=False)
    steps: tuple[Step, ...] = field(default=(), compare=False)
    results: tuple[Term, ...] = field(default=("acc0",), compare=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        _check_count("accumulators", self.accumulators, 1, 2)
        _check_count("inputs", len(self.inputs), 0, MAX_INPUTS)
        _check_count("operations", len(self.steps), 0, MAX_STEPS)
        _check_count("outputs", self.outputs, 1, MAX_OUTPUTS)
        known = {*self.accumulator_names, *self.input_names}
        for name, step in self.named_steps:
            if ARITY.get(step.op) != len(step.terms):
                raise ArgumentError(f"Expected a known epilogue operation and its arguments, but got {str(step)!r}.")
            _check_terms(step.terms, known)
            known.add(name)
        _check_terms(self.results, known)
        parts = (",".join(map(str, part)) for part in (self.inputs, self.steps, self.results))
        object.__setattr__(self, "text", "gated;" * (self.accumulators == 2) + ";".join(parts))

    @property
    def outputs(self) -> int:
        return len(self.results)

    @property
    def accumulator_names(self) -> list[str]:
        return [f"acc{index}" for index in range(self.accumulators)]

    @property
    def input_names(self) -> list[str]:
        return [f"in{index}" for index in range(len(self.inputs))]

    @property
    def tensors(self) -> dict[str, Input]:
        """The inputs that lie on the device, by name."""
        named = zip(self.input_names, self.inputs, strict=True)
        return {name: given for name, given in named if given.kind is not InputKind.NUMBER}

    @property
    def named_steps(self) -> list[tuple[str, Step]]:
        return [(f"t{index}", step) for index, step in enumerate(self.steps)]

    @classmethod
    @lru_cache(maxsize=1024)
    def parse(cls, text: str) -> Self:
        """The inverse of `text`."""
        try:
            inputs, steps, results = (
                part.split(",") if part else [] for part in text.removeprefix("gated;").split(";")
            )
            parts = tuple(map(_parse_input, inputs)), tuple(map(_parse_step, steps)), tuple(map(_parse_term, results))
        except ValueError:
            raise ArgumentError(f"Expected a traced epilogue, but got {text[:80]!r}.") from None
        return cls(parts[0], 1 + text.startswith("gated;"), parts[1], parts[2])

    def to_json(self) -> str | None:
        return None if self == IDENTITY else self.text

    @classmethod
    def from_json(cls, data: object) -> Self:
        if not isinstance(data, str | None):
            raise ArgumentError(f"Expected a traced epilogue as a string or null, but got {type(data).__name__}.")
        return cls() if data is None else cls.parse(data)

    def __repr__(self) -> str:
        return f"Program.parse({self.text!r})"

    def __str__(self) -> str:
        """A formula such as `gelu(add(acc,row))`. A long one is cut short, and ends in a checksum."""
        shown = dict(zip(self.accumulator_names, ("gate", "up") if self.accumulators == 2 else ("acc",), strict=True))
        shown |= {name: str(given.kind) for name, given in zip(self.input_names, self.inputs, strict=True)}

        def show(terms: tuple[Term, ...]) -> str:
            return ",".join(shown[term] if isinstance(term, str) else f"{term:g}" for term in terms)[:_BRIEF_LENGTH]

        for name, step in self.named_steps:
            shown[name] = f"{step.op}({show(step.terms)})"
        formula = show(self.results)
        return formula if len(formula) < _BRIEF_LENGTH else f"{formula[:-11]}...{zlib.crc32(self.text.encode()):08x}"


def _check_count(what: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        raise ArgumentError(f"Expected an epilogue with {least} to {most} {what}, but got {count}.")


def _check_terms(terms: tuple[Term, ...], known: set[str]) -> None:
    for term in terms:
        if type(term) is not float and term not in known:
            raise ArgumentError(f"Expected a number or an earlier value of the epilogue, but got {term!r}.")


def _parse_input(text: str) -> Input:
    kind, dtype = text.removesuffix(":batched").split(":")
    return Input(InputKind(kind), DType(dtype), text.endswith(":batched"))


def _parse_step(text: str) -> Step:
    op, *terms = text.split()
    return Step(op, tuple(map(_parse_term, terms)))


def _parse_term(text: str) -> Term:
    try:
        return float(text)
    except ValueError:
        return text


IDENTITY = Program()
