"""Tiles in shared memory: their layout, the swizzle that avoids bank conflicts, and wgmma's descriptor for them."""

from dataclasses import dataclass
from functools import cache, cached_property

from tilewright.layouts.divides import zipped_divide
from tilewright.layouts.layout import Layout, make_layout
from tilewright.layouts.products import blocked_product
from tilewright.layouts.swizzle import Swizzle

BANK_ROW_BYTES = 128  # 32 banks of 4 bytes; also the widest swizzle
CHUNK_BYTES = 16  # matrix instructions read this much from each of 8 lines at once
CORE_LINES = 8
MIN_SPAN_BYTES = 32  # the narrowest swizzle
SWIZZLE_ALIGNMENT = CORE_LINES * BANK_ROW_BYTES  # a tile that starts at a multiple of this suits every swizzle
_DESCRIPTOR_MODES = {128: 1, 64: 2, 32: 3}


def bank_conflicts(line_bytes: int, swizzle: Swizzle) -> int:
    """The most chunks that meet in one bank when the first chunk of 8 neighbouring lines is read; 1 is the best."""
    lines = Layout(CORE_LINES, line_bytes)
    banks = [swizzle(lines(line)) % BANK_ROW_BYTES for line in range(CORE_LINES)]
    return max(map(banks.count, banks))


@cache
def conflict_free_swizzle(line_bytes: int) -> Swizzle:
    """The narrowest of the hardware's swizzles, on byte offsets, under which lines of this pitch never conflict."""
    return next(swizzle for bits in range(4) if bank_conflicts(line_bytes, swizzle := Swizzle(bits, 4, 3)) == 1)


@dataclass(frozen=True)
class SharedTile:
    """A rows x cols tile, cut along its contiguous axis into strips `span_bytes` wide that lie back to back."""

    rows: int
    cols: int
    element_bytes: int
    span_bytes: int
    row_major: bool = True

    @property
    def bytes(self) -> int:
        return self.rows * self.cols * self.element_bytes

    @property
    def width(self) -> int:
        """Elements across a strip."""
        return self.span_bytes // self.element_bytes

    @property
    def lines(self) -> int:
        """The extent of the other axis."""
        return self.rows if self.row_major else self.cols

    @property
    def swizzle(self) -> Swizzle:
        return conflict_free_swizzle(self.span_bytes)

    @cached_property
    def layout(self) -> Layout:
        """(row, column) to bytes, before the swizzle."""
        strips = Layout((self.rows * self.cols // (self.lines * self.width), 1))
        elements = blocked_product(Layout((self.width, self.lines)), strips)
        along, across = (_scaled(mode, self.element_bytes) for mode in elements)
        return make_layout([across, along] if self.row_major else [along, across])

    def box_origins(self, box_lines: int) -> tuple[Layout, Layout]:
        """Box number to first row, and to first column, when each strip is moved in boxes of `box_lines`."""
        box = (box_lines, self.width) if self.row_major else (self.width, box_lines)
        rows, cols = (zipped_divide(Layout((self.rows, self.cols), axis), box)[1] for axis in ((1, 0), (0, 1)))
        return rows, cols

    @cached_property
    def descriptor(self) -> int:
        """wgmma's descriptor, less the address, for a swizzled operand whose columns run along K."""
        if self.row_major:
            leading, stride = CHUNK_BYTES, self.layout(CORE_LINES, 0)
        else:
            leading, stride = self.span_bytes * self.lines, self.layout(0, CORE_LINES)
        return leading >> 4 << 16 | stride >> 4 << 32 | _DESCRIPTOR_MODES[self.span_bytes] << 62


def _scaled(layout: Layout, factor: int) -> Layout:
    extents, strides = zip(*layout.leaves, strict=True)
    return Layout(extents, tuple(stride * factor for stride in strides))
