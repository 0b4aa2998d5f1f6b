"""Element types, named without torch so that compilers and stores need not import it."""

from enum import StrEnum
from functools import cached_property
from typing import Any


class DType(StrEnum):
    """The value is the spelling in files, and the type's name in `numeric.cuh`."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"
    FP64 = "fp64"
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    INT8 = "int8"
    INT32 = "int32"

    @cached_property
    def bits(self) -> int:
        return _FACTS[self][0]

    @cached_property
    def bytes(self) -> int:
        """Of one element, for a type that memory can address. Use `size_bytes` for a run of elements."""
        return self.bits // 8

    def size_bytes(self, elements: Any) -> Any:
        """Of a packed run of elements. It takes a count, or an array of counts."""
        return -(-elements * self.bits // 8)

    @cached_property
    def torch_name(self) -> str:
        return _FACTS[self][1]

    @property
    def is_fp8(self) -> bool:
        return self in (DType.E4M3, DType.E5M2)

    @property
    def accumulator(self) -> "DType":
        """The type in which products of this one are summed."""
        return {DType.FP64: DType.FP64, DType.INT8: DType.INT32}.get(self, DType.FP32)

    @property
    def product(self) -> "DType":
        """The output's type unless the caller names another."""
        return DType.BF16 if self.is_fp8 else DType.INT32 if self is DType.INT8 else self


_FACTS = {
    DType.BF16: (16, "bfloat16"),
    DType.FP16: (16, "float16"),
    DType.FP32: (32, "float32"),
    DType.FP64: (64, "float64"),
    DType.E4M3: (8, "float8_e4m3fn"),
    DType.E5M2: (8, "float8_e5m2"),
    DType.INT8: (8, "int8"),
    DType.INT32: (32, "int32"),
}
