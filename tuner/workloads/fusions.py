"""Names for the usual epilogues, for the `epilogue` column of a table."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.errors import ArgumentError, TilewrightError
from tilewright.kernels.problem import Problem
from tilewright.tuner.workloads.calls import Call, Tensor, problem_of, scales


def with_fusion(problem: Problem, name: str) -> Problem:
    known = _arguments(problem)
    if name not in known:
        raise ArgumentError(f"Expected an epilogue among {', '.join(known)}, but got {name[:40]!r}.")
    return _fused(problem, known[name])


def fusion_name(problem: Problem) -> str | None:
    for name, arguments in _arguments(problem).items():
        with suppress(TilewrightError):  # not every fusion suits every dtype
            if _fused(problem, arguments) == problem:
                return name
    return None


def _fused(p: Problem, arguments: dict[str, Any]) -> Problem:
    weight_rows = p.n * (2 if "gated" in arguments else 1)
    a, b = Tensor.matrix(p.dtype, p.m, p.k, batch=p.batch), Tensor.matrix(p.b_dtype, p.k, weight_rows, False, p.batch)
    return replace(p, epilogue=problem_of(Call(a, b, out_dtype=p.out_dtype, **arguments)).epilogue)


def _arguments(p: Problem) -> dict[str, dict[str, Any]]:
    bias, residual = Tensor.dense(p.out_dtype, p.n), Tensor.matrix(p.out_dtype, p.m, p.n, batch=p.batch)
    return {
        "bias": {"bias": bias},
        "residual": {"c": residual},
        "bias_residual": {"bias": bias, "c": residual},
        **{name: {"activation": name} for name in Activation},
        **{f"bias_{name}": {"bias": bias, "activation": name} for name in Activation},
        **{f"gated_{name}": {"gated": True, "activation": name} for name in Activation},
        **{f"{mode}_scales": scales(mode, p.m, p.n, p.k) for mode in ("tensor", "row")},
    }
