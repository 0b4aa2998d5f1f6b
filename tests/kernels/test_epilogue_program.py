"""A program as part of a stored key."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.operations import ARITY
from tilewright.kernels.epilogue.program import IDENTITY, MAX_STEPS, Input, InputKind, Program, Step
from tilewright.kernels.epilogue.trace import trace
from tilewright.kernels.errors import ArgumentError

BIAS_GELU = trace(("bias",), (Input(InputKind.ROW, DType.BF16),), "gelu").program


@st.composite
def programs(draw):
    an_input = st.builds(Input, st.sampled_from(InputKind), st.sampled_from(DType), st.booleans())
    inputs, accumulators = draw(st.lists(an_input, max_size=3)), draw(st.integers(1, 2))
    names = [f"acc{index}" for index in range(accumulators)] + [f"in{index}" for index in range(len(inputs))]

    def terms(count):
        return tuple(draw(st.sampled_from(tuple(names)) | st.floats()) for _ in range(count))

    steps = []
    for index, op in enumerate(draw(st.lists(st.sampled_from(list(ARITY)), max_size=6))):
        steps.append(Step(op, terms(ARITY[op])))
        names.append(f"t{index}")
    return Program(tuple(inputs), accumulators, tuple(steps), terms(draw(st.integers(1, 2))))


@given(programs())
def test_a_program_survives_json_and_pickle(program):
    stored = json.dumps(program.to_json(), allow_nan=False)
    for copy in (Program.from_json(json.loads(stored)), pickle.loads(pickle.dumps(program))):
        assert copy == program and hash(copy) == hash(program)
        assert (copy.inputs, copy.accumulators, copy.outputs) == (program.inputs, program.accumulators, program.outputs)
    assert len(str(program)) <= 48


def test_the_stored_form_stays_as_stores_hold_it():
    assert IDENTITY.to_json() is None
    assert BIAS_GELU.to_json() == "row:bf16;add acc0 in0,gelu t0;t1"
    assert trace(activation="silu", gated=True).program.to_json() == "gated;;silu acc0,mul t0 acc1;t1"


def test_it_prints_as_a_formula_however_deep():
    assert str(BIAS_GELU) == "gelu(add(acc,row))"
    squarings = [Step("mul", ("acc0", "acc0")), *(Step("mul", (f"t{index}",) * 2) for index in range(100))]
    assert len({str(Program(steps=tuple(squarings), results=(last,))) for last in ("t99", "t100")}) == 2


@pytest.mark.parametrize(
    "data",
    [
        "",
        ";;",
        ";;acc1",
        ";;in0",
        ";;acc0,acc0,acc0,acc0,acc0,acc0,acc0",
        ";neg t0;t0",
        ";add acc0;t0",
        ";trap acc0;t0",
        ";neg acc0);trap(;t0",
        ";neg trap();t0",
        ";,;acc0",
        "row;;acc0",
        "row:bf17;;acc0",
        "row:bf16:wide;;acc0",
        pytest.param(";" + ",".join(["neg acc0"] * (MAX_STEPS + 1)) + ";t0", id="too long"),
        ["acc0"],
        7,
    ],
)
def test_a_malformed_program_is_refused(data):
    with pytest.raises(ArgumentError, match="Expected"):
        Program.from_json(data)
