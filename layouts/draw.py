"""Pictures of a layout, of the shared-memory banks that it touches, and of the threads that hold a tile."""

import collections

from tilewright.layouts.atoms import WARP, MmaAtom
from tilewright.layouts.draw_picture import PALETTE, Cell, Panel, Picture, check_cell_count
from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, Shape, expect_layout, to_text
from tilewright.layouts.shapes import rank, size
from tilewright.layouts.strides import terms
from tilewright.layouts.swizzle import Swizzle

__all__ = ["Picture", "draw_atom", "draw_banks", "draw_layout", "draw_swizzle", "draw_threads"]

BANKS, BANK_BYTES = 32, 4
MAX_STRIDE = 2**64


def draw_layout(layout: Layout) -> Picture:
    """The offsets, coloured by their order: mode 0 down, mode 1 across, and a panel for each index of the rest."""
    rows, columns = _grid_extents(layout)
    offsets = [layout(index) for index in range(size(layout))]
    distinct = sorted(set(offsets))
    groups = {offset: place * len(PALETTE) // len(distinct) for place, offset in enumerate(distinct)}
    cells = [Cell(str(offset), groups[offset]) for offset in offsets]
    return Picture(str(layout), _panels("Offsets", cells, rows, columns))


def draw_banks(layout: Layout, swizzle: Swizzle | None = None) -> Picture:
    """Where a layout of byte offsets lies in shared memory after `swizzle`, and the bank of each of those bytes."""
    rows, columns = _grid_extents(layout)
    _expect_integer_strides(layout)
    addresses = [int(layout(index)) for index in range(size(layout))]
    addresses = list(map(swizzle, addresses)) if swizzle else addresses
    banks = [address // BANK_BYTES % BANKS for address in addresses]
    groups = [bank * len(PALETTE) // BANKS for bank in banks]
    ways = max(_conflict_ways(addresses[first : first + rows]) for first in range(0, len(addresses), rows))
    verdict = f"up to {ways} rows of a column share one" if ways > 1 else "no two rows of a column share one"
    return Picture(
        f"{swizzle} on {layout}" if swizzle else str(layout),
        _panels("Byte offsets", list(map(Cell, map(str, addresses), groups)), rows, columns)
        + _panels(f"Banks: {verdict}", list(map(Cell, map(str, banks), groups)), rows, columns),
    )


def draw_swizzle(swizzle: Swizzle) -> Picture:
    """The banks of one period of `swizzle`, as rows of the chunks that it permutes."""
    chunk_bytes, chunks = 1 << swizzle.base, 1 << swizzle.bits
    return draw_banks(Layout((1 << abs(swizzle.shift), chunks), (chunks * chunk_bytes, chunk_bytes)), swizzle)


def draw_threads(thread_values: Layout, tile: Shape) -> Picture:
    """Which thread holds each element of a `(rows, columns)` tile, and as which of its values."""
    return Picture(f"{thread_values} on {to_text(tile)}", (owners_panel("Owners", thread_values, tile),))


def draw_atom(atom: MmaAtom) -> Picture:
    """The threads that hold an instruction's accumulator, and each operand that it takes from registers."""
    operands = [
        ("Accumulator", atom.accumulator, (atom.rows, atom.cols)),
        ("A (M by K)", atom.a, (atom.rows, atom.depth)),
        ("B (N by K)", atom.b, (atom.cols, atom.depth)),
    ]
    panels = tuple(owners_panel(name, layout, tile) for name, layout, tile in operands if layout is not None)
    return Picture(f"{atom.shape}: {atom.accumulator}", panels)


def owners_panel(name: str, thread_values: Layout, tile: Shape) -> Panel:
    """Cells read `T5V3` for value 3 of thread 5, and end in `+` if there are further holders."""
    _grid_extents(thread_values)
    _expect_integer_strides(thread_values)
    if rank(thread_values) != 2 or rank(tile) != 2:
        raise LayoutError(
            f"Expected a (thread, value) layout and (rows, columns), got {thread_values} and {to_text(tile)}."
        )
    rows, columns = _grid_extents(Layout(tile))
    threads = size(thread_values[0])
    holders = collections.defaultdict(list)
    for index in range(size(thread_values)):
        holders[thread_values(index)].append((index % threads, index // threads))
    if max(holders) >= rows * columns:
        raise LayoutError(f"Expected {thread_values} to stay inside {to_text(tile)}, but it reaches {max(holders)}.")

    def cell_at(row: int, column: int) -> Cell:
        held = holders.get(row + column * rows)
        if not held:
            return Cell(".", None)
        thread, value = min(held)
        return Cell(f"T{thread}V{value}" + "+" * (len(held) > 1), thread % 4 + thread // WARP * 4)

    return Panel.of(f"{name}, {rows} x {columns}: thread and value", rows, columns, cell_at)


def is_numeric(layout: Layout) -> bool:
    """Whether `layout` is free of symbols, as it must be to be drawn."""
    return all(
        isinstance(extent, int) and all(isinstance(factor, int) for _, factor in terms(stride))
        for extent, stride in layout.leaves
    )


def _conflict_ways(addresses: list[int]) -> int:
    """The most distinct words among `addresses` that start in one bank."""
    words = {address // BANK_BYTES for address in addresses}
    return max(collections.Counter(word % BANKS for word in words).values())


def _grid_extents(layout: Layout) -> tuple[int, int]:
    """The rows and columns of one panel of `layout`, which is refused here if it cannot be drawn."""
    if not is_numeric(expect_layout(layout)):
        raise LayoutError(f"Expected a layout without symbols to draw, got {layout}.")
    check_cell_count(size(layout), layout)
    if any(factor >= MAX_STRIDE for _, stride in layout.leaves for _, factor in terms(stride)):
        raise LayoutError(f"Expected strides below 2**64 to draw, got {layout}.")
    return (size(layout[0]), size(layout[1])) if rank(layout) > 1 else (1, size(layout))


def _expect_integer_strides(layout: Layout) -> None:
    if not all(isinstance(stride, int) for _, stride in layout.leaves):
        raise LayoutError(f"Expected integer strides, got {layout}.")


def _panels(caption: str, cells: list[Cell], rows: int, columns: int) -> tuple[Panel, ...]:
    """`cells`, given first mode fastest, cut into grids."""
    area = rows * columns
    return tuple(
        Panel(
            caption if len(cells) == area else f"{caption} at (_,_,{first // area})",
            tuple(tuple(cells[first + row : first + area : rows]) for row in range(rows)),
        )
        for first in range(0, len(cells), area)
    )
