"""The kernels that cuBLASLt proposes for a problem, called through ctypes. torch itself takes only the first."""

import ctypes
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.operands import typical_placement
from tilewright.kernels.problem import Grouping, Major, Problem
from tilewright.tuner.measure.errors import MeasurementError

MOST_PROPOSALS = 16
WORKSPACE_BYTES = 64 << 20

# From cublasLt.h and library_types.h.
_DATA_TYPES = {DType.FP32: 0, DType.FP16: 2, DType.BF16: 14}
_COMPUTE_32F = 68
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND = 3, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE = 1
_RESULT_BYTES = 96  # a cublasLtMatmulHeuristicResult_t, which begins with its algorithm


def takes(problem: Problem) -> bool:
    plain = (
        problem.epilogue == IDENTITY and problem.grouping is Grouping.NONE and problem.k > 0 and not problem.siblings
    )
    is_half = problem.dtype in (DType.BF16, DType.FP16) and not problem.weight_format
    return plain and is_half and problem.out_dtype in (problem.dtype, DType.FP32)


@cache
def library() -> Any:
    """torch has loaded it already, which is why its name is enough."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{function}")(*arguments):
        raise MeasurementError(f"cublasLt{function} failed with status {status}.")


@cache
def _handle() -> c_void_p:
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class Proposals:
    """cuBLASLt is column-major, so it is asked for the transposed product: B first, then A."""

    def __init__(self, problem: Problem, workspace: int, stream: int) -> None:
        self._workspace, self._stream = c_void_p(workspace), c_void_p(stream)
        m, n, k = problem.m, problem.n, problem.k
        a, b, out = (typical_placement(problem)[slot] for slot in ("a", "b", "out"))
        a_by_k, b_by_k = problem.a_major is Major.K, problem.b_major is Major.K
        self._product = self._create("MatmulDesc", _COMPUTE_32F, _DATA_TYPES[DType.FP32])
        _set("MatmulDesc", self._product, _TRANSPOSE_FIRST, c_int(b_by_k))
        _set("MatmulDesc", self._product, _TRANSPOSE_SECOND, c_int(not a_by_k))
        self._b = self._layout(problem.b_dtype, (k, n, b.col) if b_by_k else (n, k, b.row), problem.batch, b.batch)
        self._a = self._layout(problem.dtype, (k, m, a.row) if a_by_k else (m, k, a.col), problem.batch, a.batch)
        self._out = self._layout(problem.out_dtype, (n, m, out.row), problem.batch, out.batch)
        preference = self._create("MatmulPreference")
        _set("MatmulPreference", preference, _MAX_WORKSPACE, c_size_t(WORKSPACE_BYTES))
        self._results, found = (c_uint64 * (MOST_PROPOSALS * _RESULT_BYTES // 8))(), c_int()
        _call(
            "MatmulAlgoGetHeuristic",
            *(_handle(), self._product, self._b, self._a, self._out, self._out),
            *(preference, MOST_PROPOSALS, self._results, byref(found)),
        )
        self.count = found.value

    def run(self, proposal: int, a: int, b: int, out: int) -> None:
        _call(
            "Matmul",
            *(_handle(), self._product),
            *(byref(c_float(1)), c_void_p(b), self._b, c_void_p(a), self._a),
            *(byref(c_float(0)), c_void_p(out), self._out, c_void_p(out), self._out),
            *(byref(self._results, proposal * _RESULT_BYTES), self._workspace, c_size_t(WORKSPACE_BYTES), self._stream),
        )

    def _layout(self, dtype: DType, sides: tuple[int, int, int], batch: int, batch_stride: int) -> c_void_p:
        rows, columns, pitch = sides
        layout = self._create("MatrixLayout", _DATA_TYPES[dtype], c_uint64(rows), c_uint64(columns), c_int64(pitch))
        if batch > 1:
            _set("MatrixLayout", layout, _BATCH_COUNT, c_int(batch))
            _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(batch_stride))
        return layout

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        created = c_void_p()
        _call(f"{kind}Create", byref(created), *arguments)
        weakref.finalize(self, getattr(library(), f"cublasLt{kind}Destroy"), created)
        return created


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
