"""A tiling is an MMA atom, repeated over groups of threads and over each thread's registers until it fills a tile."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from tilewright.layouts.atoms import MmaAtom
from tilewright.layouts.compose import composition
from tilewright.layouts.divides import zipped_divide
from tilewright.layouts.layout import Layout, make_layout
from tilewright.layouts.products import blocked_product
from tilewright.layouts.shapes import size


@dataclass(frozen=True)
class Tiling:
    """`groups` warps or warpgroups, along rows and columns, take neighbouring atoms, then repeat over the tile."""

    atom: MmaAtom
    rows: int
    cols: int
    groups: tuple[int, int] = (1, 1)

    def partition(self, tile: Layout) -> Layout:
        """Deals out any layout of the tile's (row, column): ((lane, group), (the atom's value, repeat)) to offset."""
        one_atom, atoms = zipped_divide(tile, (self.atom.rows, self.atom.cols))
        lanes, values = composition(one_atom, self.atom.accumulator)
        groups, repeats = zipped_divide(atoms, self.groups)
        return make_layout([make_layout([lanes, groups]), make_layout([values, repeats])])

    def partition_operand(self, tile: Layout, axis: int) -> Layout:
        """Deals out A's (row, k) for axis 0 or B's (column, k) for axis 1, as `partition` does the output.

        The repeats run along that axis first, then along K. Groups that differ along the other axis get the same.
        """
        extent, fragment = ((self.atom.rows, self.atom.a), (self.atom.cols, self.atom.b))[axis]
        one_atom, atoms = zipped_divide(tile, (extent, self.atom.depth))
        lanes, values = composition(one_atom, fragment)
        groups, repeats = zipped_divide(atoms, (self.groups[axis], 1))
        groups = composition(groups, Layout(self.groups, (1 - axis, axis)))
        return make_layout([make_layout([lanes, groups]), make_layout([values, repeats])])

    @cached_property
    def accumulator(self) -> Layout:
        """(thread, value) to the column-major index in the tile."""
        return self.partition(Layout((self.rows, self.cols)))

    @cached_property
    def row_of(self) -> Layout:
        return self.partition(Layout((self.rows, self.cols), (1, 0)))

    @cached_property
    def col_of(self) -> Layout:
        return self.partition(Layout((self.rows, self.cols), (0, 1)))

    def distinct_values(self, by_row: bool, by_col: bool) -> Layout:
        """Numbers a thread's values so that two get one number unless they differ in their row, or column, as asked.

        With `by_col` alone, it maps each value to the element of a bias that the value needs.
        """
        extents, strides, count = [], [], 1
        for extent, stride in self.accumulator[1].leaves:
            differs = by_row if stride < self.rows else by_col
            extents.append(extent)
            strides.append(count * differs)
            count *= extent if differs else 1
        return Layout(tuple(extents), tuple(strides))

    @cached_property
    def is_exact(self) -> bool:
        """Whether the division leaves no ragged edge, so that each element has exactly one owner."""
        return size(self.accumulator) == self.rows * self.cols

    @cached_property
    def threads(self) -> int:
        return size(self.accumulator[0])

    @cached_property
    def values(self) -> int:
        """Accumulators in each thread."""
        return size(self.accumulator[1])


def tilings(
    atoms: Iterable[MmaAtom], groups: Iterable[tuple[int, int]], repeats: Iterable[tuple[int, int]], max_values: int
) -> Iterator[Tiling]:
    """Every product of an atom, an arrangement of groups and a block of repeats whose accumulators fit."""
    for atom, arrangement, block in product(atoms, groups, repeats):
        if atom.values * size(block) <= max_values:
            tile = blocked_product(blocked_product(Layout((atom.rows, atom.cols)), Layout(arrangement)), Layout(block))
            yield Tiling(atom, size(tile[0]), size(tile[1]), arrangement)
