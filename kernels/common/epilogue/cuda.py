"""A program as device code, and the kernel parameters that carry its inputs."""

import math
import struct
from functools import partial

from tilewright.kernels.common.epilogue.precision import math_source, real_dtype
from tilewright.kernels.cuda import constants, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY, Input, InputKind, Term
from tilewright.kernels.operands import Placement, input_slot
from tilewright.kernels.params import ParamType
from tilewright.kernels.plan import Address, Field, Int64, Number
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature

_TEMPLATE = """
struct EpilogueInputs {{
  {members}
}};

// `read(input)` gives a tensor's element at this place.
template <class Read>
DEVICE void epilogue(const EpilogueInputs& inputs, Read read, const Real (&acc)[PLANES], Real (&out)[OUTPUTS]) {{
  {body}
}}

DEVICE void epilogue(const EpilogueInputs& inputs, int batch, int row, int col,
                     const Real (&acc)[PLANES], Real (&out)[OUTPUTS]) {{
  epilogue(inputs, [&](const auto& input) {{ return input.load(batch, row, col); }}, acc, out);
}}
"""


def epilogue_source(problem: Problem | Signature) -> str:
    """Defines `Real`, `PLANES`, `OUTPUTS`, `PLAIN`, `EpilogueInputs` and its functions. It follows the prelude.

    `epilogue` loads without predicates, so its coordinates must be in range. In a grouped problem `batch` is the group.
    """
    program = problem.epilogue
    tensors = program.tensors
    numbers = [name for name in program.input_names if name not in tensors]
    types = dict.fromkeys(numbers, "NumberInput")
    types |= {name: _tensor_type(place, given) for place, (name, given) in enumerate(tensors.items())}
    plain = program == IDENTITY
    finish = "op::within_int32" if problem.out_dtype is DType.INT32 and not plain else ""
    body = [
        *(f"const Real {name} = acc[{plane}];" for plane, name in enumerate(program.accumulator_names)),
        *(f"const Real {name} = inputs.{name}.value;" for name in numbers),
        *(f"const Real {name} = Real(widen(read(inputs.{name})));" for name in tensors),
        *(
            f"const Real {name} = op::{op}({', '.join(map(_term, terms))});"
            for name, (op, terms) in program.named_steps
        ),
        *(f"out[{index}] = {finish}({_term(result)});" for index, result in enumerate(program.results)),
    ]
    members = [f"{types[name]} {name};" for name in program.input_names] or ["i64 unused;"]
    parts = {"members": members, "body": body}
    return (
        constants(Real=real_dtype(problem), PLANES=program.accumulators, OUTPUTS=program.outputs, PLAIN=plain)
        + ("" if plain else read_sources(__file__, "inputs") + math_source(problem))
        + _TEMPLATE.format(**{name: "\n  ".join(lines) for name, lines in parts.items()})
    )


def epilogue_fields(problem: Problem | Signature, placement: Placement) -> tuple[Field, ...]:
    """The members of `EpilogueInputs`."""
    fields: list[Field] = []
    for index, given in enumerate(problem.epilogue.inputs):
        slot = input_slot(index)
        if given.kind is InputKind.NUMBER:
            fields.append(Number(slot, real_dtype(problem)))
        else:
            fields += Address(slot), *(Int64(given.dtype.size_bytes(stride)) for stride in placement[slot])
    return tuple(fields) or (Int64(0),)


def inputs_type(signature: Signature) -> ParamType:
    """Its value is a call's `Placement`. A number takes one word, a tensor an address and three strides."""
    words = len(signature.epilogue.inputs) + 3 * len(signature.epilogue.tensors)
    return ParamType("EpilogueInputs", 8 * max(words, 1), 8, partial(epilogue_fields, signature))


def _tensor_type(place: int, given: Input) -> str:
    axes = ", ".join(str(varies).lower() for varies in (given.batched, given.kind.has_rows, given.kind.has_cols))
    return f"TensorInput<{place}, {given.dtype}, {axes}>"


def _term(term: Term) -> str:
    if isinstance(term, str):
        return term
    if math.isfinite(term):
        return f"Real({term!r})"
    return f"Real(__uint_as_float(0x{struct.pack('>f', term).hex()}u))"
