"""A program as device code, and the kernel parameters that carry its inputs."""

import math
import struct

from tilewright.kernels.cuda import constants, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY, Input, InputKind, Term
from tilewright.kernels.operands import Placement, input_slot
from tilewright.kernels.plan import Address, Field, Int64, Number
from tilewright.kernels.problem import Problem

_TEMPLATE = """
struct EpilogueInputs {{
  {members}
}};

DEVICE void epilogue(const EpilogueInputs& inputs, int batch, int row, int col,
                     const Real (&acc)[PLANES], Real (&out)[OUTPUTS]) {{
  {body}
}}

// For a sparse grid of a tile's elements. An input that lacks an axis is fetched only at that axis's start.
DEVICE void prefetch_inputs(const EpilogueInputs& inputs, int batch, int row, int col,
                            bool first_row, bool first_col) {{
  {prefetches}
}}
"""


def real_dtype(problem: Problem) -> DType:
    """The type in which the epilogue computes."""
    return DType.FP64 if problem.dtype is DType.FP64 else DType.FP32


def epilogue_source(problem: Problem) -> str:
    """Defines `Real`, `PLANES`, `OUTPUTS`, `PLAIN`, `EpilogueInputs` and its functions. It follows the prelude.

    `epilogue` loads without predicates, so its coordinates must be in range. In a grouped problem `batch` is the group.
    """
    program = problem.epilogue
    inputs = list(zip(program.input_names, program.inputs, strict=True))
    members = [f"{_member_type(given)} {name};" for name, given in inputs]
    body = [
        *(f"const Real {name} = acc[{plane}];" for plane, name in enumerate(program.accumulator_names)),
        *(f"const Real {name} = inputs.{name}.{_read(given)};" for name, given in inputs),
        *(
            f"const Real {name} = op::{op}({', '.join(map(_term, terms))});"
            for name, (op, terms) in program.named_steps
        ),
        *(f"out[{index}] = {_term(result)};" for index, result in enumerate(program.results)),
    ]
    prefetches = [_prefetch(name, given) for name, given in inputs if given.kind is not InputKind.NUMBER]
    parts = {"members": members or ["i64 unused;"], "body": body, "prefetches": prefetches}
    plain = program == IDENTITY
    return (
        constants(Real=real_dtype(problem), PLANES=program.accumulators, OUTPUTS=program.outputs, PLAIN=plain)
        + ("" if plain else read_sources(__file__, "inputs", "math"))
        + _TEMPLATE.format(**{name: "\n  ".join(lines) for name, lines in parts.items()})
    )


def epilogue_fields(problem: Problem, placement: Placement) -> tuple[Field, ...]:
    """The members of `EpilogueInputs`."""
    fields: list[Field] = []
    for index, given in enumerate(problem.epilogue.inputs):
        slot = input_slot(index)
        if given.kind is InputKind.NUMBER:
            fields.append(Number(slot, real_dtype(problem)))
        else:
            fields += Address(slot), *(Int64(stride * given.dtype.bytes) for stride in placement[slot])
    return tuple(fields) or (Int64(0),)


def _member_type(given: Input) -> str:
    return "NumberInput" if given.kind is InputKind.NUMBER else f"TensorInput<{given.dtype}>"


def _read(given: Input) -> str:
    if given.kind is InputKind.NUMBER:
        return "value"
    load = "load" if given.kind is InputKind.MATRIX else "load_read_only"  # a matrix may be `out` itself
    return f"{load}({_coordinates(given)})"


def _prefetch(name: str, given: Input) -> str:
    conditions = ("true" if given.kind.has_rows else "first_row", "true" if given.kind.has_cols else "first_col")
    return f"if ({' && '.join(conditions)}) inputs.{name}.prefetch({_coordinates(given)});"


def _coordinates(given: Input) -> str:
    """An axis that the input lacks gets a literal 0, which lets the compiler share one load among many elements."""
    axes = {"batch": given.batched, "row": given.kind.has_rows, "col": given.kind.has_cols}
    return ", ".join(axis if varies else "0" for axis, varies in axes.items())


def _term(term: Term) -> str:
    if isinstance(term, str):
        return term
    if math.isfinite(term):
        return f"Real({term!r})"
    return f"Real(__uint_as_float(0x{struct.pack('>f', term).hex()}u))"
