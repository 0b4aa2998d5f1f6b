"""The tracer: what a function becomes, what is decided at compile time, and how mistakes are reported."""

import enum
import math as python_math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue import math
from tilewright.kernels.epilogue.function import epilogue
from tilewright.kernels.epilogue.on_torch import evaluate
from tilewright.kernels.epilogue.program import IDENTITY, NUMBER, Input, InputKind
from tilewright.kernels.epilogue.trace import Activation, trace
from tilewright.kernels.errors import ArgumentError, EpilogueTypeError, EpilogueValueError

ROW = Input(InputKind.ROW, DType.BF16)
MATRIX = Input(InputKind.MATRIX, DType.FP32)


class Act(enum.Enum):
    NONE = 0
    GELU = 1


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Rank(enum.IntEnum):
    FIRST = 1


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


class Gain(enum.Enum):
    HALF = 0.5
    DOUBLE = 2.0


@epilogue
def residual(acc, skip, scale, act=Act.NONE):
    y = acc * scale
    if act == Act.GELU:
        y = math.gelu(y)
    return y + skip


def describe(values):
    return tuple(MATRIX if isinstance(value, torch.Tensor) else NUMBER for value in values)


def traced(bound):
    return trace(inputs=describe(bound.values), user=bound.recipe)


def program_of(function, **inputs):
    return traced(epilogue(function)(**inputs)).program


def run_program(bound, acc):
    program, order, _ = traced(bound)
    return evaluate(program, [acc], [bound.values[place] for place in order])


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def test_a_function_its_program_and_plain_torch_agree():
    acc, skip, scale = randn(5, 7), randn(5, 7), randn(5, 1)
    bound = residual(skip=skip, scale=scale, act=Act.GELU)
    expected = functional.gelu(acc * scale) + skip
    torch.testing.assert_close(run_program(bound, acc), (expected,))
    torch.testing.assert_close(bound(acc), expected)
    torch.testing.assert_close(residual(acc, skip, scale, Act.GELU), expected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: 1 - x / y + (2 / y - -x) * +y, None),
        (lambda x, y: abs(x) ** y + 2**x + abs(y) ** 1.5 + abs(x) ** 0.5 + abs(x) ** -0.5, None),
        (lambda x, y: x**1 + x**2 + x**3 + x**4 + x**5 + y**-1 + y**-2 + x**0, None),
        (lambda x, y: x * (x < y) + x * 2 * (x >= 0.5) + x * 4 * (y <= x) + x * 8 * (y > 0), None),
        (lambda x, y: x * (math.round(x) == math.round(y)) + y * (math.floor(x) != 0), None),
        (lambda x, y: x * ((x > 0) & (y > 0)) + y * ((x > 1) | ~(y > 1)) + 3 * x * ((x > 0) ^ (y > 0)), None),
        (lambda x, y: x * ((x > 0) * 1 + (y > 0) * 1), None),
        (lambda x, y: np.float32(0.5) * x + python_math.pi * y * math.sqrt(4), lambda x, y: x / 2 + 2 * torch.pi * y),
        (lambda x, y: math.where(x > y, x, -python_math.inf), lambda x, y: x.masked_fill(x <= y, -torch.inf)),
        (lambda x, y: math.where(math.relu(y), 1, x), lambda x, y: torch.where(y > 0, 1, x)),
        (lambda x, y: math.clamp(x, -0.5, 1) + math.clamp(x, max=y), lambda x, y: x.clamp(-0.5, 1) + x.clamp(max=y)),
        (lambda x, y: math.leaky_relu(x, 0.2), lambda x, y: functional.leaky_relu(x, 0.2)),
        (lambda x, y: math.gelu_tanh(x), lambda x, y: functional.gelu(x, approximate="tanh")),
        (lambda x, y: math.softplus(20 * x), lambda x, y: torch.logaddexp(20 * x, torch.zeros(()))),
    ],
)
def test_operators_mean_what_they_mean_in_torch(function, expected):
    acc, y = randn(9, 11), randn(11)
    bound = epilogue(function)(y=y)
    torch.testing.assert_close(run_program(bound, acc), ((expected or function)(acc, y),))
    torch.testing.assert_close(bound(acc), (expected or function)(acc, y))


def test_the_built_in_terms_come_before_the_users_function():
    acc, skip = randn(4, 6), randn(4, 6)
    terms = {"bias": randn(6), "c": randn(4, 6), "beta": 3.0, "scale_b": randn(6), "alpha": 0.5, "scale_a": randn(4, 1)}
    bound = residual(skip=skip, scale=2.0)
    values = (*terms.values(), *bound.values)
    program, order, _ = trace(tuple(terms), describe(values), "silu", user=bound.recipe)
    inner = 0.5 * terms["scale_a"] * terms["scale_b"] * acc + 3 * terms["c"] + terms["bias"]
    got = evaluate(program, [acc], [values[place] for place in order])
    torch.testing.assert_close(got, (2 * functional.silu(inner) + skip,))


def test_gating_activates_the_first_product_alone():
    gate, up = randn(4, 6), randn(4, 6)
    values = scale_a, bias = randn(4, 1), randn(6)
    names = ("scale_a", "bias")
    program, order, _ = trace(names, describe(values), Activation.GELU, gated=True)
    expected = functional.gelu(gate * scale_a + bias) * (up * scale_a)
    torch.testing.assert_close(evaluate(program, [gate, up], [values[place] for place in order]), (expected,))


def test_gradients_reach_the_accumulator_and_every_input():
    def run(acc, skip, scale):
        return run_program(residual(skip=skip, scale=scale, act=Act.GELU), acc)

    assert torch.autograd.gradcheck(run, [randn(*shape).requires_grad_() for shape in [(3, 4), (3, 4), (3, 1)]])


def test_every_output_has_the_accumulators_shape():
    acc, row = torch.randn(3, 4), torch.randn(4).bfloat16()
    bound = epilogue(lambda acc, row: (row, 2))(row=row)
    torch.testing.assert_close(run_program(bound, acc), (row.float().expand(3, 4), torch.full((3, 4), 2.0)))


def test_whether_a_tuple_was_returned_is_kept():
    assert [traced(epilogue(f)).returns_tuple for f in (lambda x: x, lambda x: (x,), lambda x: (x, -x))] == [0, 1, 1]


def test_one_epilogue_may_call_another():
    skip = torch.ones(1)
    nested = program_of(lambda acc, skip: -residual(acc, skip=skip, scale=2), skip=skip)
    assert nested == program_of(lambda acc, other: -(acc * 2 + other), other=skip)


def test_equal_formulas_share_a_key():
    def roundabout(total, unused, shift):
        math.exp(total + unused)
        return math.gelu(shift + 1 * total)

    bound = epilogue(roundabout)(unused=2.0, shift=torch.ones(1))
    assert trace(inputs=(NUMBER, ROW), user=bound.recipe)[:2] == (trace(("bias",), (ROW,), "gelu").program, (1,))
    assert program_of(lambda x: math.exp(x) * math.exp(x)) == program_of(lambda x: math.exp(x) ** 2)
    assert program_of(lambda x: x) == trace().program == IDENTITY


def test_different_formulas_do_not():
    functions = [lambda x: x - 2, lambda x: 2 - x, lambda x: x * 0.0, lambda x: x * -0.0, lambda x: (x, x), lambda x: x]
    assert len(set(map(program_of, functions))) == len(functions)
    assert len(program_of(lambda x: (x * 0.0, x * -0.0)).steps) == 2


def test_new_values_give_no_new_recipe():
    @epilogue
    def scaled(acc, scale, skip, negate):
        return (-acc if negate else acc) * scale + skip

    cases = [(scale, negate) for scale in (1, 0.0, 2.5) for negate in (False, True)]
    assert len({scaled(scale=scale, skip=torch.randn(3), negate=negate).recipe for scale, negate in cases}) == 2


def test_constants_that_compare_equal_are_told_apart():
    by_type = epilogue(lambda acc, flag: acc + len(type(flag).__name__) + isinstance(flag, Rank) / 2)
    assert len({traced(by_type(flag=flag)).program for flag in (Level.LOW, Rank.FIRST, True)}) == 3


def test_enums_are_compile_time_constants():
    def decided(acc, act, level, mode, gain, absent):
        assert act == Act(1) and act != Act.NONE and act is Act["GELU"] and (act.name, act.value) == ("GELU", 1)
        assert Level.LOW < level <= Level(2) and level > 1 and absent is None
        assert Mode(mode) == Mode.FAST and gain == Gain(0.5)
        return acc * gain.value + level

    program = program_of(decided, act=Act.GELU, level=Level.HIGH, mode="fast", gain=Gain.HALF, absent=None)
    assert program == program_of(lambda acc: acc * 0.5 + 2)


CAPTURED = torch.ones(3)
MISTAKES = [
    (EpilogueTypeError, "ops.math.where", lambda acc, x: acc if acc > 0 else x),
    (EpilogueTypeError, "ops.math.where", lambda acc, x: acc if x else -acc),
    (EpilogueTypeError, "ops.math.where", lambda acc, x: max(acc, x)),
    (EpilogueTypeError, "ops.math.where", lambda acc, x: 0 < acc < 1),
    (EpilogueTypeError, "build an enum", lambda acc, x: acc * Level(x)),
    (EpilogueTypeError, "build an enum", lambda acc, x: Mode(acc)),
    (EpilogueTypeError, "build an enum", lambda acc, x: Gain(x * 2)),
    (EpilogueTypeError, "'<' not supported", lambda acc, x: acc * (Act.NONE < Act.GELU)),
    (EpilogueTypeError, "but got Act", lambda acc, x: x == Act.GELU),
    (EpilogueTypeError, "compile-time constant", lambda acc, x: python_math.exp(acc)),
    (EpilogueTypeError, "compile-time constant", lambda acc, x: [acc, -acc][x]),
    (EpilogueTypeError, "torch's sigmoid", lambda acc, x: torch.sigmoid(acc)),
    (EpilogueTypeError, "has no 'sum'", lambda acc, x: acc.sum()),
    (EpilogueTypeError, "named input", lambda acc, x: acc * CAPTURED),
    (EpilogueTypeError, "named input", lambda acc, x: CAPTURED * acc),
    (EpilogueTypeError, "Compare it with 0", lambda acc, x: acc * (x & 4)),
    (EpilogueTypeError, "between two conditions", lambda acc, x: (acc > 0) + (x > 0)),
    (EpilogueTypeError, "neither", lambda acc, x: math.clamp(acc)),
    (EpilogueTypeError, "but got str", lambda acc, x: acc + "1; trap()"),
    (EpilogueTypeError, "but got NoneType", lambda acc, x: None),
    (EpilogueTypeError, "but got 7", lambda acc, x: (acc,) * 7),
    (EpilogueTypeError, "missing 1 required", lambda acc, x, skip: acc),
    (EpilogueTypeError, "unexpected keyword argument 'x'", lambda acc: acc),
    (EpilogueValueError, "7 is not a valid Act", lambda acc, x: Act(7)),
    (EpilogueValueError, "'slow' is not a valid Mode", lambda acc, x: Mode("slow")),
    (EpilogueValueError, "0.25 is not a valid Gain", lambda acc, x: Gain(0.25)),
    (EpilogueValueError, "members, but got 'RELU'", lambda acc, x: Act.RELU),
    (EpilogueValueError, "members, but got 'RELU'", lambda acc, x: Act["RELU"]),
    (EpilogueValueError, "relu, gelu, gelu_tanh, silu", lambda acc, x: Activation("swish")),
    (EpilogueValueError, "at most 128", lambda acc, x: sum(acc for _ in range(10**9))),
]


@pytest.mark.parametrize(("kind", "cause", "function"), MISTAKES)
def test_a_mistake_is_named_with_its_line(kind, cause, function):
    with pytest.raises(kind) as raised:
        program_of(function, x=1)
    message, location = str(raised.value).splitlines()[:2]
    assert cause in message
    assert f'"{__file__}", line {function.__code__.co_firstlineno},' in location


def test_the_line_is_the_innermost_of_the_users():
    def helper(y):
        if y > 0:
            return y

    with pytest.raises(EpilogueTypeError, match=rf"line {helper.__code__.co_firstlineno + 1}, in helper\n +if y > 0:"):
        program_of(lambda acc: helper(acc))


def test_a_value_kept_from_another_trace_is_refused():
    kept = []
    program_of(lambda acc: kept.append(acc) or acc)
    with pytest.raises(EpilogueValueError, match="another call"):
        program_of(lambda acc: acc + kept[0])


def test_only_functions_and_known_terms_are_taken():
    with pytest.raises(EpilogueTypeError, match="Python function"):
        epilogue(torch.nn.GELU())
    with pytest.raises(ArgumentError, match="gamma"):
        trace(("gamma",), (NUMBER,))


def test_tracing_and_generating_source_need_no_torch():
    script = """
import sys
from tilewright.kernels.common.epilogue import cuda
from tilewright.kernels.epilogue import function, math, trace
from tilewright.kernels.problem import Problem
program = trace.trace(user=function.epilogue(lambda acc: math.gelu(acc)).recipe).program
assert "op::gelu" in cuda.epilogue_source(Problem.of(8, 8, 8, epilogue=program)) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
