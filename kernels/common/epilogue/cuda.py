"""A program as device code, and the kernel parameters that carry its inputs."""

import math
import struct
from collections.abc import Iterator
from functools import partial

from tilewright.kernels.common.epilogue.precision import math_source, real_dtype
from tilewright.kernels.cuda import constants, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.operations import CASTS, INDICES, PAIRINGS, VIEWS
from tilewright.kernels.epilogue.program import IDENTITY, Input, InputKind, Program, Step, Term
from tilewright.kernels.operands import Placement, input_slot, sibling_slot
from tilewright.kernels.params import ParamType
from tilewright.kernels.plan import Address, Field, Int64, Number
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature

_TEMPLATE = """
struct EpilogueInputs {{
  {members}
}};
{partners}
// `read(input)` gives a tensor's element at this place.
template <class Read>
DEVICE void epilogue(const EpilogueInputs& inputs, Read read, const Real (&acc)[PLANES], Real (&out)[OUTPUTS]) {{
  {body}
}}
"""

_LOADING = """
DEVICE void epilogue(const EpilogueInputs& inputs, int batch, int row, int col,
                     const Real (&acc)[PLANES], Real (&out)[OUTPUTS]) {
  epilogue(inputs, [&](const auto& input) { return input.load(batch, row, col); }, acc, out);
}
"""

_PARTNER = """
struct {name} {{
  static constexpr bool NEGATED_IN_FIRST_HALF = {negated};

  template <class Read> static DEVICE Real value(const EpilogueInputs& inputs, Read read, const Real (&acc)[PLANES]) {{
    {body}
  }}
}};
"""


def epilogue_source(problem: Problem | Signature) -> str:
    """Defines `Real`, `PLANES`, `OUTPUTS`, `PLAIN`, `EpilogueInputs` and its functions. It follows the prelude.

    A basic program gets an `epilogue` that loads for itself, without predicates, so its coordinates must be in range.
    In a grouped problem `batch` is the group.
    """
    program = problem.epilogue
    types = dict.fromkeys(program.input_names, "NumberInput")
    for place, (name, given) in enumerate(program.tensors.items()):
        types[name] = _tensor_type(place, given, program.periods.get(name))
    members = [f"{types[name]} {name};" for name in program.input_names] or ["i64 unused;"]
    written = [write.term for write in program.writes]
    body = [*_statements(program, written), *(f"out[{index}] = {it};" for index, it in enumerate(_results(problem)))]
    partners = "".join(_partner(program, name, step) for name, step in program.named_steps if step.op in PAIRINGS)
    plain = program == IDENTITY
    return (
        constants(Real=real_dtype(problem), PLANES=program.accumulators, OUTPUTS=program.outputs, PLAIN=plain)
        + ("" if plain else read_sources(__file__, "inputs") + operations_source(problem))
        + _TEMPLATE.format(members="\n  ".join(members), partners=partners, body="\n  ".join(body))
        + _LOADING * program.is_basic
    )


def operations_source(problem: Problem | Signature) -> str:
    """Whatever the program's steps call, given `Real`."""
    program = problem.epilogue
    wanted = {"beyond_arithmetic": not program.is_basic, "partials": bool(program.reductions)}
    return math_source(problem) + read_sources(__file__, *filter(wanted.get, wanted))


def epilogue_fields(problem: Problem | Signature, placement: Placement) -> tuple[Field, ...]:
    """The members of `EpilogueInputs`, sibling by sibling."""
    fields: list[Field] = []
    for sibling in range(problem.sibling_count):
        for index, given in enumerate(problem.epilogue.inputs):
            slot = sibling_slot(input_slot(index), sibling)
            if given.kind is InputKind.NUMBER:
                fields.append(Number(slot, real_dtype(problem)))
            else:
                fields += Address(slot), *(Int64(given.dtype.size_bytes(stride)) for stride in placement[slot])
    return tuple(fields) or (Int64(0),) * problem.sibling_count


def inputs_type(signature: Signature) -> ParamType:
    """An entry for each sibling, from a call's `Placement`. A number takes one word, and a tensor four."""
    words, count = len(signature.epilogue.inputs) + 3 * len(signature.epilogue.tensors), signature.sibling_count
    return ParamType("EpilogueInputs", 8 * max(words, 1) * count, 8, partial(epilogue_fields, signature), f"[{count}]")


def _statements(program: Program, terms: list[Term]) -> list[str]:
    """That compute these values. Numbers are read before tensors."""
    values = {name: f"acc[{plane}]" for plane, name in enumerate(program.accumulator_names)}
    values |= {name: f"inputs.{name}.value" for name in program.input_names if name not in program.tensors}
    values |= {name: f"Real(widen(read(inputs.{name})))" for name in program.tensors}
    values |= {name: _expression(name, step) for name, step in program.named_steps}
    needed = program.needed_for(*terms)
    return [f"const Real {name} = {value};" for name, value in values.items() if name in needed]


def _expression(name: str, step: Step) -> str:
    op, terms = step
    if op in CASTS:
        return f"op::rounded<{CASTS[op]}>({_term(terms[0])})"
    if op in INDICES:
        return f"read({op.title().replace('_', '')}{{}})"
    if op in PAIRINGS:
        return f"read(Partner<{name.title()}>{{}})"
    if op in VIEWS:  # the input's load has done it
        return _term(terms[0])
    return f"op::{op}({', '.join(map(_term, terms))})"


def _partner(program: Program, name: str, step: Step) -> str:
    body = [*_statements(program, [step.terms[0]]), f"return {_term(step.terms[0])};"]
    return _PARTNER.format(name=name.title(), negated=str(step.op == "rotate_half").lower(), body="\n    ".join(body))


def _results(problem: Problem | Signature) -> Iterator[str]:
    """What is to be stored or reduced. A store rounds to a floating-point type itself, but saturates no integer."""
    for term, reduction, dtype in problem.epilogue.writes:
        if dtype in (DType.INT8, DType.INT32) and not reduction:
            yield f"op::rounded<{dtype}>({_term(term)})"
        elif problem.out_dtype is DType.INT32 and not (dtype or reduction or problem.epilogue == IDENTITY):
            yield f"op::within_int32({_term(term)})"
        else:
            yield _term(term)


def _tensor_type(place: int, given: Input, period: int | None) -> str:
    axes = ", ".join(str(varies).lower() for varies in (given.batched, given.kind.has_rows, given.kind.has_cols))
    return f"TensorInput<{place}, {given.dtype}, {axes}{f', {period}' if period else ''}>"


def _term(term: Term) -> str:
    if isinstance(term, str):
        return term
    if math.isfinite(term):
        return f"Real({term!r})"
    return f"Real(__uint_as_float(0x{struct.pack('>f', term).hex()}u))"
