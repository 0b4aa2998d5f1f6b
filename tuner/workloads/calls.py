"""A call as a file or a recording describes it, and the problem that `ops` would look up for the same call."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Self

from tilewright.kernels import arguments
from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.problem import SCALE_BLOCK, Problem
from tilewright.kernels.weight_format import WeightFormat
from tilewright.tuner.workloads.spelling import find_dtype


class Tensor(NamedTuple):
    """A tensor without its data. The dtype is as the source spelled it, and may be one that we lack."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # None: contiguous
    address: int = 0

    @classmethod
    def dense(cls, dtype: str, *shape: int) -> Self:
        return cls(dtype, shape)

    @classmethod
    def matrix(
        cls,
        dtype: str,
        rows: int,
        cols: int,
        row_major: bool = True,
        batch: int = 1,
        pitch: int = 0,
        batch_stride: int | None = None,
    ) -> Self:
        """`pitch` is the stride of the slower axis. It and the batch's stride are dense unless given."""
        line, lines = (cols, rows) if row_major else (rows, cols)
        pitch = pitch or line
        strides = (pitch, 1) if row_major else (1, pitch)
        if batch == 1:
            return cls(dtype, (rows, cols), strides)
        return cls(dtype, (batch, rows, cols), (pitch * lines if batch_stride is None else batch_stride, *strides))

    def as_column(self) -> Self:
        return self._replace(shape=(*self.shape, 1), strides=self.strides and (*self.strides, 1))

    def column_major(self) -> Self:
        """The dense tensor of this shape whose matrices are stored transposed."""
        *batch, rows, _ = self.shape
        batch_strides = (prod(self.shape[axis + 1 :]) for axis in range(len(batch)))
        return self._replace(strides=(*batch_strides, 1, rows))

    def view(self) -> arguments.View:
        if self.strides is None:
            return arguments.View.dense(_dtype(self.dtype), *self.shape)
        return arguments.View(_dtype(self.dtype), self.shape, self.strides, self.address)


@dataclass(frozen=True, slots=True)
class Call:
    """The arguments of `arguments.problem_of`."""

    a: Tensor
    b: Tensor
    c: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    bias: Tensor | None = None
    activation: str | None = None
    gated: bool = False
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    fast_accum: bool = False
    offsets: Tensor | None = None
    out: Tensor | None = None
    out_dtype: str | None = None
    tf32: bool = False
    weight_format: WeightFormat | None = None  # in which B is packed


def scales(mode: str, m: int, n: int, k: int, groups: int = 0) -> dict[str, Any]:
    """A call's `scale_a` and `scale_b`, for each `tensor`, `row` or `block`. Each of `groups` has its own B."""
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    of_a, of_b = {"tensor": ((), ()), "row": ((m, 1), (1, n)), "block": ((m, k_blocks), (k_blocks, n_blocks))}[mode]
    if groups:
        of_b = (groups, *(of_b or (1, 1)))
    return {"scale_a": Tensor(DType.FP32, of_a), "scale_b": Tensor(DType.FP32, of_b)}


@lru_cache(maxsize=4096)
def problem_of(call: Call) -> Problem:
    given = {field.name: getattr(call, field.name) for field in fields(call)}
    given |= {name: value.view() for name, value in given.items() if isinstance(value, Tensor)}
    given["out_dtype"] = _dtype(call.out_dtype) if call.out_dtype else None
    weight_format, problem = given.pop("weight_format"), arguments.problem_of(**given)
    return replace(problem, weight_format=weight_format, b_aligned=True) if weight_format else problem


def _dtype(name: str) -> DType:
    if dtype := find_dtype(name):
        return dtype
    raise UnsupportedError(f"No kernel takes the dtype {name[:40]}.")
