"""A picture of a tiling: which group of threads computes each atom, and who holds what inside one."""

from itertools import product

from tilewright.layouts.draw import owners_panel
from tilewright.layouts.draw_picture import Cell, Panel, Picture, check_cell_count
from tilewright.layouts.shapes import size
from tilewright.layouts.tiling import Tiling

__all__ = ["draw_tiling"]

CORNER = 16  # an atom repeats itself beyond this many rows and columns


def draw_tiling(tiling: Tiling) -> Picture:
    """The tile as a grid of atoms, and the threads in the top left corner of one atom."""
    title = (
        f"A {tiling.rows} x {tiling.cols} tile of {tiling.atom.shape}: "
        f"{tiling.threads} threads with {tiling.values} accumulators each"
    )
    return Picture(title, (_atoms_panel(tiling), _corner_panel(tiling)))


def _atoms_panel(tiling: Tiling) -> Panel:
    atom = tiling.atom
    (_, groups), (_, repeats) = tiling.accumulator
    (_, group_rows), (_, repeat_rows) = tiling.row_of
    (_, group_cols), (_, repeat_cols) = tiling.col_of
    caption = f"Atoms of {atom.rows} x {atom.cols}: group of {atom.threads} threads, and its repeat"
    check_cell_count(size(groups) * size(repeats), caption)
    cells = {}
    for group, repeat in product(range(size(groups)), range(size(repeats))):
        row, column = group_rows(group) + repeat_rows(repeat), group_cols(group) + repeat_cols(repeat)
        cells[row // atom.rows, column // atom.cols] = Cell(f"G{group}R{repeat}", group)
    last_row, last_column = max(cells)
    return Panel.of(caption, last_row + 1, last_column + 1, lambda row, column: cells[row, column])


def _corner_panel(tiling: Tiling) -> Panel:
    atom = tiling.atom
    whole = owners_panel("One atom", atom.accumulator, (atom.rows, atom.cols))
    corner = tuple(row[:CORNER] for row in whole.rows[:CORNER])
    if corner == whole.rows:
        return whole
    return Panel(f"The first {len(corner)} x {len(corner[0])} of one atom: thread and value", corner)
