"""Loads an input of which a thread needs few elements, such as a bias, into registers while the tile is multiplied."""

from functools import cache

from tilewright.kernels.cuda import constants, index_function
from tilewright.kernels.epilogue.program import Input
from tilewright.kernels.tma.epilogue.load import InputLoad
from tilewright.kernels.tma.tile import CtaTile
from tilewright.layouts import Layout
from tilewright.layouts.tiling import Tiling

REGISTER_BITS = 32


class RegisterLoad(InputLoad):
    def __init__(self, tile: CtaTile, name: str, given: Input) -> None:
        super().__init__(tile, name)
        by_row, by_col = tile.swapped(given.kind.has_rows, given.kind.has_cols)
        self._element_of, self._elements = _elements(tile.tiling, tile.signature.planes, by_row, by_col)

    @staticmethod
    def takes(given: Input) -> bool:
        return given.dtype.bits <= REGISTER_BITS

    def held_registers(self) -> int:
        return self._elements

    def _members(self) -> str:
        return constants(ELEMENTS=self._elements) + index_function("element", value=self._element_of)


@cache
def _elements(tiling: Tiling, planes: int, by_row: bool, by_col: bool) -> tuple[Layout, int]:
    """Which of a thread's elements each value needs, and how many elements one plane's values need."""
    element_of = tiling.distinct_values(by_row, by_col)
    return element_of, element_of(tiling.values // planes - 1) + 1
