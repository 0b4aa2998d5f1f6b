"""CTAs of a cluster that need the same operand tile share one load of it, by multicast."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.layouts.complements import complement
from tilewright.layouts.compose import composition
from tilewright.layouts.inverses import right_inverse
from tilewright.layouts.layout import Layout, make_layout
from tilewright.layouts.merging import nullspace
from tilewright.layouts.shapes import size


@dataclass(frozen=True)
class Multicast:
    tile_of: Layout  # rank in the cluster to the number of the operand tile that it needs

    @cached_property
    def group(self) -> Layout:
        """The multicast group: the steps in rank that leave the tile the same."""
        return nullspace(self.tile_of)

    @property
    def count(self) -> int:
        return size(self.group)

    @property
    def mask(self) -> int:
        """The ranks that share rank 0's tile, as bits. Shifted left, it serves every other group."""
        return sum(1 << self.group(place) for place in range(self.count))

    @cached_property
    def member_of(self) -> Layout:
        """Rank to its place in its group."""
        groups = complement(self.group, size(self.tile_of))
        return composition(Layout((self.count, size(groups)), (1, 0)), right_inverse(make_layout([self.group, groups])))


@dataclass(frozen=True)
class Cluster:
    """Ranks run along M first, then N, then K."""

    m: int = 1
    n: int = 1
    k: int = 1

    @property
    def size(self) -> int:
        return self.m * self.n * self.k

    def coordinate(self, axis: int) -> Layout:
        """Rank to its position along M (0), N (1) or K (2)."""
        return Layout((self.m, self.n, self.k), tuple(int(axis == other) for other in range(3)))

    @property
    def a(self) -> Multicast:
        return Multicast(Layout((self.m, self.n, self.k), (1, 0, self.m)))

    @property
    def b(self) -> Multicast:
        return Multicast(Layout((self.m, self.n, self.k), (0, 1, self.n)))
