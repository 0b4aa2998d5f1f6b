"""How a quantised weight holds its values: what decides a kernel's source, and no more."""

from enum import StrEnum
from typing import NamedTuple, Self

from tilewright.kernels.errors import ArgumentError


class Encoding(StrEnum):
    INT4 = "int4"
    INT8 = "int8"
    FP8 = "fp8"  # e4m3
    MXFP4 = "mxfp4"  # e2m1, and a power of two for each 32
    NVFP4 = "nvfp4"  # e2m1, and an e4m3 for each 16


class WeightFormat(NamedTuple):
    """weight = (code - zero point) * scale. A scale for a whole row or tensor is an input of the epilogue."""

    encoding: Encoding
    group_size: int = 0  # how many elements along K share a scale; 0 for a whole row
    zero_points: bool = False

    def __str__(self) -> str:
        return f"{self.encoding}{f'-g{self.group_size}' * (self.group_size > 0)}{'-zp' * self.zero_points}"

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, group_size = text.removesuffix("-zp").partition("-g")
        try:
            return cls(Encoding(name), int(group_size or 0), text.endswith("-zp"))
        except ValueError:
            raise ArgumentError(f"Expected a weight format such as int4-g128, but got {text[:40]!r}.") from None
