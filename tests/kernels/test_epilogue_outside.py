"""An epilogue sees what it reads from outside as it is at each call, eager and compiled."""

import enum
import gc
import math
import types
import weakref

import numpy as np
import pytest
import torch

import tilewright.operators as ops
from tilewright.kernels.epilogue.program import NUMBER
from tilewright.kernels.epilogue.trace import trace

SCALE = 2.0


class Mode(enum.Enum):
    DOUBLE = 2
    TRIPLE = 3


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


# Each gives an epilogue that doubles, and a change after which it triples.
def from_global(monkeypatch):
    return (lambda acc: acc * SCALE), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)


def from_closure(_):
    scale = 2

    def change():
        nonlocal scale
        scale = 3

    return (lambda acc: scale * acc), change


def from_attribute(_):
    layer = torch.nn.Identity()
    layer.scale = 2.0
    return (lambda acc: acc * layer.scale), lambda: setattr(layer, "scale", 3.0)


def from_property(_):
    class Layer:
        root = 4
        scale = property(lambda self: math.sqrt(self.root))

    layer = Layer()
    return (lambda acc: acc / (1 / layer.scale)), lambda: setattr(Layer, "root", 9)


def from_items(_):
    table = {"scales": [1.0, 1.0]}
    return (lambda acc: sum(acc * scale for scale in table["scales"])), lambda: table["scales"].append(1.0)


def from_helper(monkeypatch):
    helper, change = from_attribute(monkeypatch)
    return (lambda acc: helper(acc)), change


def from_another_helper(_):
    held = types.SimpleNamespace(helper=lambda x: x + x)
    return (lambda acc: held.helper(acc)), lambda: setattr(held, "helper", lambda x: x + x + x)


def from_nested_epilogue(monkeypatch):
    function, change = from_global(monkeypatch)
    inner = ops.epilogue(function)
    return (lambda acc: inner(acc)), change


def from_default(_):
    scales = [2.0]
    return (lambda acc, given=scales: acc * given[0]), lambda: scales.insert(0, 3.0)


def from_branch(_):
    state = {"mode": Mode.DOUBLE}
    return (lambda acc: acc + acc if state["mode"] == Mode.DOUBLE else acc * 3), lambda: state.update(mode=Mode.TRIPLE)


def from_flag(_):
    flags = [False]
    return (lambda acc: acc * 2 + acc * ((acc > 0) & flags[0])), lambda: flags.insert(0, True)


WAYS = [value for name, value in list(globals().items()) if name.startswith("from_")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def program_of(bound):
    recipe, values = bound.read()
    return trace(inputs=(NUMBER,) * len(values), user=recipe).program


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_seen(way, compiled, monkeypatch):
    function, change = way(monkeypatch)
    bound, ones = ops.epilogue(function)(), torch.ones(16, 16)

    def call(x):
        return ops.gemm(x, x, epilogue=bound)

    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    assert (call(ones) == 32).all() and (call(ones) == 32).all()
    change()
    assert (call(ones) == 48).all()


def test_kernels_see_it_too(card, device):
    layer, ones = types.SimpleNamespace(), torch.ones(16, 16, dtype=torch.bfloat16, device=device)
    bound = ops.epilogue(lambda acc: acc * layer.scale)
    with ops.options(fallback=False):
        for layer.scale in (2, 3, np.float32(0.5), 2):
            assert (ops.gemm(ones, ones, epilogue=bound) == 16 * layer.scale).all()


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_module_may_define_its_epilogue_as_it_runs(dynamic):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return ops.gemm(x, x.T, epilogue=ops.epilogue(lambda acc: acc * self.scale + x.shape[0]))

    layer = Layer()
    compiled = torch.compile(layer, backend="aot_eager", dynamic=dynamic)
    for rows, layer.scale in [(4, 2.0), (5, 3.0), (6, 0.5)]:
        assert (compiled(torch.ones(rows, 16)) == 16 * layer.scale + rows).all()


def test_a_closed_function_runs_once_and_compiles_whole(monkeypatch):
    @ops.epilogue
    def closed(acc, mode):
        y = ops.math.where(~(acc > 0), -acc, abs(acc) * math.pi)
        return ops.math.gelu(y) if mode == Mode.DOUBLE else y

    bound, x = closed(mode=Mode.DOUBLE), torch.randn(8, 8)
    compiled = torch.compile(lambda x: ops.gemm(x, x, epilogue=bound), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), bound(x @ x))
    with monkeypatch.context() as patch:
        patch.delattr("tilewright.kernels.epilogue.function.Tape")
        assert closed(mode=Mode.DOUBLE).read() == bound.read()
    monkeypatch.setitem(globals(), "Mode", enum.Enum("Mode", "DOUBLE"))
    assert "gelu" not in program_of(bound).text


class Scaler(enum.Enum):
    BY_GLOBAL = 0

    def __call__(self, x):
        return x * SCALE


@pytest.mark.parametrize(
    "function",
    [
        ops.epilogue(lambda acc, given: given(acc))(given=Scaler.BY_GLOBAL),
        lambda acc: Scaler.BY_GLOBAL(acc),
        lambda acc: sum(acc * SCALE for _ in range(1)),
        lambda acc: acc * globals()["SCALE"],
        lambda acc: acc * (lambda: 0).__globals__["SCALE"],
    ],
)
def test_a_function_that_only_looks_closed_sees_a_change(function, monkeypatch):
    bound, ones = ops.epilogue(function) if isinstance(function, types.FunctionType) else function, torch.ones(16, 16)
    assert (ops.gemm(ones, ones, epilogue=bound) == 32).all()
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert (ops.gemm(ones, ones, epilogue=bound) == 48).all()


def test_what_the_compiler_cannot_follow_is_still_right(monkeypatch):
    bound, ones = ops.epilogue(lambda acc: acc * SCALE * ~(acc < 0)), torch.ones(16, 16)
    compiled = torch.compile(lambda x: ops.gemm(x, x, epilogue=bound), backend="eager")
    for scale in (2.0, 3.0, 4.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert (compiled(ones) == 16 * scale).all()


def test_compiling_takes_the_other_operators_and_enums_whole():
    @ops.epilogue
    def busy(acc, mode, level, name):
        assert mode == Mode(2) and mode is Mode["DOUBLE"] and mode.name == name and level > Level.LOW
        chosen = ((acc > 0) & (0.5 >= acc) | (acc != 1)) ^ (acc == 2)  # noqa: SIM300
        y = 1 - abs(-acc) ** 1.5 + 2 / (+acc * acc + 1) + 2**acc + chosen * level + mode.value * chosen
        return ops.math.where(acc < 0, ops.math.clamp(y, -1, 1), ops.math.leaky_relu(y)) * math.sqrt(2), acc

    bound, x = busy(mode=Mode.DOUBLE, level=Level.HIGH, name="DOUBLE"), torch.randn(8, 8) / 3
    compiled = torch.compile(lambda x: ops.gemm(x, x, epilogue=bound), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), bound(x @ x))


def test_compiling_takes_numpys_numbers_and_functions_of_constants():
    scale = np.float32(0.5)
    bound, x = ops.epilogue(lambda acc: acc * scale * ops.math.sqrt(16) * np.sqrt(4.0)), torch.ones(4, 4)
    assert (torch.compile(lambda x: ops.gemm(x, x, epilogue=bound), backend="aot_eager")(x) == 16).all()


@pytest.mark.parametrize("function", [lambda acc: acc if acc > 0 else 0, lambda acc: acc if acc > SCALE else 0])
def test_a_mistake_under_compile_is_named(function):
    bound, x = ops.epilogue(function), torch.ones(4, 4)
    with pytest.raises((ops.EpilogueTypeError, RuntimeError), match=r"ops\.math\.where"):
        torch.compile(lambda x: ops.gemm(x, x, epilogue=bound), backend="aot_eager")(x)


def test_a_number_is_a_constant_until_it_changes_and_then_costs_one_more_program():
    def scaled(scale):
        return ops.epilogue(lambda acc: acc * scale + 0.5)

    programs = [program_of(scaled(1.5 + step)).text for step in (0, *range(1, 50), 0)]
    assert programs[0] == programs[-1] == ";mul acc0 1.5,add t0 0.5;t1"
    assert set(programs[1:-1]) == {"number:fp64;mul acc0 in0,add t0 0.5;t1"}
    assert scaled(7).recipe[1] == ("number 0",) and scaled(7).values == (7.0,)


def test_a_bound_enum_keeps_its_value_a_constant():
    by_mode = ops.epilogue(lambda acc, mode: acc * mode.value)
    assert [program_of(by_mode(mode=mode)).text for mode in Mode] == [";mul acc0 2.0;t0", ";mul acc0 3.0;t0"]


def test_numbers_are_told_apart_by_their_bits():
    def inverse(scale):
        return ops.gemm(torch.ones(1, 1), torch.ones(1, 1), epilogue=ops.epilogue(lambda acc: 1 / (acc * scale)))

    assert [inverse(scale).item() for scale in (0.0, -0.0)] == [math.inf, -math.inf]
    assert not any(ops.epilogue(lambda acc: acc + float("nan")).values for _ in range(2))


def test_more_changing_numbers_than_there_are_inputs_stay_right():
    shifts, ones = [], torch.ones(2, 2)
    bound = ops.epilogue(lambda acc: sum(shifts, start=acc))
    for first in range(3):
        shifts[:] = range(first, first + 30)
        assert (ops.gemm(ones, ones, epilogue=bound) == 2 + sum(shifts)).all()


def test_a_compiled_call_tells_closures_and_closed_functions_apart():
    compiled = torch.compile(lambda x, bound: ops.gemm(x, x, epilogue=bound), backend="eager", fullgraph=True)

    def times(scale):
        return lambda acc: acc * scale

    functions = [lambda acc: acc * 1, lambda acc: acc * 2, times(3.0), times(4.0), times(5.0)]
    assert [compiled(torch.ones(1, 1), ops.epilogue(each)).item() for each in functions] == [1, 2, 3, 4, 5]


def test_one_graph_may_hold_several_epilogues():
    by_enum = ops.epilogue(lambda acc, given: given(acc))(given=Scaler.BY_GLOBAL)
    bounds = [by_enum, *map(ops.epilogue, [lambda x: x + 2, lambda x: x + 3, lambda x: x + 2 * SCALE])]
    call = torch.compile(lambda x: [ops.gemm(x, x, epilogue=each) for each in bounds], backend="eager", fullgraph=True)
    assert [out.item() for out in call(torch.ones(1, 1))] == [2, 3, 4, 5]


def test_gradients_use_the_number_of_their_own_call():
    layer, x = types.SimpleNamespace(), torch.ones(4, 4, requires_grad=True)
    bound = ops.epilogue(lambda acc: acc * layer.scale)
    outputs = [ops.gemm(x, x.detach(), epilogue=bound) for layer.scale in (2, 3, 5)]
    assert [torch.autograd.grad(out.sum(), x)[0][0, 0] for out in outputs] == [8, 12, 20]


def test_what_an_epilogue_read_is_not_kept_alive():
    def used():
        layer = torch.nn.Identity()
        ops.gemm(torch.ones(2, 2), torch.ones(2, 2), epilogue=ops.epilogue(lambda acc: acc + layer.training))
        return weakref.ref(layer)

    layer = used()
    gc.collect()
    assert layer() is None
