"""The layout algebra. Every operation returns a result that obeys its law, or raises `LayoutError`."""

from tilewright.layouts.complements import complement
from tilewright.layouts.compose import composition
from tilewright.layouts.divides import logical_divide, zipped_divide
from tilewright.layouts.errors import LayoutError
from tilewright.layouts.inverses import left_inverse, right_inverse
from tilewright.layouts.layout import Layout, make_layout
from tilewright.layouts.merging import coalesce, nullspace
from tilewright.layouts.merging import filter as filter  # public, but `import *` must not hide the built-in
from tilewright.layouts.notation import parse
from tilewright.layouts.products import blocked_product, logical_product, raked_product
from tilewright.layouts.shapes import (
    compatible,
    congruent,
    coprofile,
    cosize,
    crd2idx,
    depth,
    idx2crd,
    rank,
    shape,
    size,
    stride,
    weakly_congruent,
)
from tilewright.layouts.strides import F2, E
from tilewright.layouts.swizzle import Swizzle
from tilewright.layouts.tilers import tiler_to_layout

__all__ = [
    "F2",
    "E",
    "Layout",
    "LayoutError",
    "Swizzle",
    "blocked_product",
    "coalesce",
    "compatible",
    "complement",
    "composition",
    "congruent",
    "coprofile",
    "cosize",
    "crd2idx",
    "depth",
    "idx2crd",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "make_layout",
    "nullspace",
    "parse",
    "raked_product",
    "rank",
    "right_inverse",
    "shape",
    "size",
    "stride",
    "tiler_to_layout",
    "weakly_congruent",
    "zipped_divide",
]
