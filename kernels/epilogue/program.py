"""A traced epilogue: plain data that hashes, pickles and goes to JSON, since it is part of a problem's key."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from tilewright.kernels.dtypes import DType


class InputKind(StrEnum):
    NUMBER = "number"  # a Python number, passed by value
    ELEMENT = "element"  # one value on the device
    ROW = "row"  # a value for each column, such as a bias
    COLUMN = "column"  # a value for each row
    MATRIX = "matrix"

    @property
    def has_rows(self) -> bool:
        return self in (InputKind.COLUMN, InputKind.MATRIX)

    @property
    def has_cols(self) -> bool:
        return self in (InputKind.ROW, InputKind.MATRIX)


@dataclass(frozen=True, slots=True)
class Input:
    kind: InputKind
    dtype: DType
    batched: bool = False  # it differs between the matrices of a batch, or between groups


@dataclass(frozen=True, slots=True)
class Program:
    inputs: tuple[Input, ...] = ()
    accumulators: int = 1
    outputs: int = 1

    def to_json(self) -> Any:
        return None

    @classmethod
    def from_json(cls, data: Any) -> Self:
        return cls()


IDENTITY = Program()
