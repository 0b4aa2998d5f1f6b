"""How a quantised weight holds its values, and the sizes of its packed form.

A packed weight is a run of strips, each of 64 rows. A strip holds an fp32 scale for each row, and then a block for
every 128 of K. A block holds its codes, then its groups' scales, then their zero points.
"""

from enum import StrEnum
from typing import NamedTuple, Self

from tilewright.kernels.errors import ArgumentError

STRIP_ROWS = 64  # one wgmma's
BLOCK_DEPTH = 128
ROW_SCALE_BYTES = 4


class Encoding(StrEnum):
    INT4 = "int4"
    INT8 = "int8"
    FP8 = "fp8"  # e4m3
    MXFP4 = "mxfp4"  # e2m1, and a power of two for each 32
    NVFP4 = "nvfp4"  # e2m1, and an e4m3 for each 16


_INTEGERS = (Encoding.INT4, Encoding.INT8)
_FP4_GROUP_SIZES = {Encoding.MXFP4: (32,), Encoding.NVFP4: (16,)}
_GROUP_SIZES = (0, 32, 64, 128)


class WeightFormat(NamedTuple):
    """weight = (code - zero point) * the group's scale * the row's scale. It decides a kernel's source."""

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

    def why_invalid(self) -> str | None:
        sizes = _FP4_GROUP_SIZES.get(self.encoding, _GROUP_SIZES)
        if self.group_size not in sizes:
            return f"{self.encoding} takes a group size of {' or '.join(map(str, sizes))}, not {self.group_size}"
        return f"{self.encoding} has no zero points" if self.zero_points and not self.is_integer else None

    @property
    def is_integer(self) -> bool:
        return self.encoding in _INTEGERS

    @property
    def bits(self) -> int:
        """Of a code."""
        return 8 if self.encoding in (Encoding.INT8, Encoding.FP8) else 4

    @property
    def scale_bytes(self) -> int:
        """Of a group's scale."""
        return 0 if not self.group_size else 1 if self.encoding in _FP4_GROUP_SIZES else 2

    @property
    def block_groups(self) -> int:
        """In one row of a block. A zero point for the whole row is repeated in each block."""
        return BLOCK_DEPTH // (self.group_size or BLOCK_DEPTH)

    @property
    def block_sections(self) -> tuple[int, int, int]:
        """The bytes that one row has in a block: of codes, of scales and of zero points."""
        return BLOCK_DEPTH * self.bits // 8, self.block_groups * self.scale_bytes, self.block_groups * self.zero_points

    @property
    def block_bytes(self) -> int:
        return STRIP_ROWS * sum(self.block_sections)

    @property
    def stored_bits(self) -> float:
        """For each element, with its share of the scales and zero points."""
        return 8 * sum(self.block_sections) / BLOCK_DEPTH

    def row_bytes(self, k: int) -> int:
        """One row's share of its strip."""
        return ROW_SCALE_BYTES + -(-k // BLOCK_DEPTH) * sum(self.block_sections)


def padded_rows(n: int) -> int:
    return n + -n % STRIP_ROWS
