"""Accesses to shared memory as thread-value layouts: how wide they can be, and the swizzle that suits them best."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from tilewright.layouts.atoms import WARP
from tilewright.layouts.compose import composition
from tilewright.layouts.divides import logical_divide
from tilewright.layouts.inverses import right_inverse
from tilewright.layouts.layout import Layout
from tilewright.layouts.shapes import size
from tilewright.layouts.shared import BANK_ROW_BYTES, CHUNK_BYTES
from tilewright.layouts.swizzle import Swizzle

BANK_BYTES = 4
# They move whole 16-byte chunks, by bits that number the row of banks, so a contiguous access stays free of conflicts.
_SWIZZLES = [
    Swizzle(bits, base, source - base) for bits in range(4) for base in range(4, 8 - bits) for source in range(7, 13)
]


@dataclass(frozen=True, slots=True)
class Access:
    """Each thread moves `width` elements at `threads(thread) + indices(index)`, for every index in turn."""

    threads: Layout
    indices: Layout
    width: int
    element_bytes: int

    def conflicts(self, swizzle: Swizzle) -> int:
        """The most words that meet in one bank among those that a warp could have had at once; 1 is the best."""
        access_bytes = max(self.width * self.element_bytes, BANK_BYTES)
        offsets = (swizzle(self.threads(lane) * self.element_bytes) for lane in range(min(WARP, size(self.threads))))
        distinct = list(dict.fromkeys(offset // access_bytes for offset in offsets))  # a repeat is broadcast
        at_once = BANK_ROW_BYTES // access_bytes
        return max(Counter((turn // at_once, place % at_once) for turn, place in enumerate(distinct)).values())


def vectorised(values: Layout, element_bytes: int) -> Layout:
    """(element of a vector, which vector) to value, for the widest vectors that are contiguous under `values`."""
    contiguous = right_inverse(values)
    width = min(size(contiguous), CHUNK_BYTES // element_bytes)
    return logical_divide(Layout(size(values)), composition(contiguous, Layout(width)))


@cache
def best_swizzle(*accesses: Access) -> Swizzle:
    """The narrowest swizzle of byte offsets with the fewest conflicts over all the accesses to one tile."""
    return min(_SWIZZLES, key=lambda swizzle: sum(access.conflicts(swizzle) for access in accesses))
