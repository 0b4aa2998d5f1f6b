"""Names for the usual epilogues, for the `epilogue` column of a table."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.errors import ArgumentError, TilewrightError
from tilewright.kernels.problem import Problem
from tilewright.tuner.workloads.calls import Call, Tensor, problem_of, scales

_SCALE_MODES = ("tensor", "row")
_PARTS = [
    ("bias",),
    ("residual",),
    ("bias", "residual"),
    *((*before, activation) for before in ((), ("bias",), ("gated",)) for activation in Activation),
    *((f"{mode}_scales", *after) for after in ((), ("bias",)) for mode in _SCALE_MODES),
]
_NAMES = {"_".join(parts): parts for parts in _PARTS}


def with_fusion(problem: Problem, name: str) -> Problem:
    if name not in _NAMES:
        raise ArgumentError(f"Expected an epilogue among {', '.join(_NAMES)}, but got {name[:40]!r}.")
    return replace(problem, epilogue=_epilogue(name, *_traits(problem)))


def fusion_name(problem: Problem) -> str | None:
    return _names_by_epilogue(_traits(problem)).get(problem.epilogue)


def _traits(p: Problem) -> tuple[Any, ...]:
    """All that an epilogue depends on: the dtypes, and which extents are 1."""
    return p.dtype, p.b_dtype, p.out_dtype, min(p.m, 2), min(p.n, 2), min(p.batch, 2)


@cache
def _names_by_epilogue(traits: tuple[Any, ...]) -> dict[Program, str]:
    names: dict[Program, str] = {}
    for name in _NAMES:
        with suppress(TilewrightError):  # not every fusion suits every dtype
            names.setdefault(_epilogue(name, *traits), name)
    return names


@cache
def _epilogue(name: str, dtype: DType, b_dtype: DType, out_dtype: DType, m: int, n: int, batch: int) -> Program:
    k = 2
    parts: dict[str, dict[str, Any]] = {
        "bias": {"bias": Tensor.dense(out_dtype, n)},
        "residual": {"c": Tensor.matrix(out_dtype, m, n, batch=batch)},
        "gated": {"gated": True},
        **{activation: {"activation": activation} for activation in Activation},
        **{f"{mode}_scales": scales(mode, m, n, k) for mode in _SCALE_MODES},
    }
    arguments = {key: value for part in _NAMES[name] for key, value in parts[part].items()}
    weight_rows = n * (2 if "gated" in arguments else 1)
    a, b = Tensor.matrix(dtype, m, k, batch=batch), Tensor.matrix(b_dtype, k, weight_rows, False, batch)
    return problem_of(Call(a, b, out_dtype=out_dtype, **arguments)).epilogue
