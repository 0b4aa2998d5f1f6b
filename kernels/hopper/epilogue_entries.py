"""A shortlist's entries, adapted to an epilogue whose reductions or pairs ask for other tiles than were fitted."""

from collections.abc import Iterator
from math import lcm
from typing import Any

from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.hopper.mainloops.from_smem import DEPTHS_BYTES
from tilewright.kernels.tma.schedule import ceil_div
from tilewright.layouts.atoms import WGMMA_ROWS

Entry = dict[str, Any]  # as in `shortlist.json`

_LARGE: Entry = {"consumers": 2, "depth_bytes": 128}
_SMALL: Entry = {"tile_n": 64, "cluster_k": 2, "direct_store": True, "prefetch": 12, "depth_bytes": 256}
# Unswapped, a thread holds much of a row: it leaves few partials of one, and its partners are its own.
_UNSWAPPED = [
    _LARGE | {"tile_m": 128, "tile_n": 256, "cluster_m": 2},
    _LARGE | {"tile_m": 128, "tile_n": 128, "pingpong": True, "cluster_m": 2},
    _LARGE | {"tile_m": 128, "tile_n": 128, "pingpong": True, "prefetch": 5},
]
# Tiles that are widened to hold pairs are fewer, so K is split to keep the SMs busy.
_SPLIT = [*(_SMALL | {"tile_m": rows, "swap": True} for rows in (8, 16, 32)), _SMALL | {"tile_m": WGMMA_ROWS}]


def adapted(entries: list[Entry], program: Program) -> Iterator[Entry]:
    """Some may be illegal."""
    if distance := program.pair_distance:
        yield from (_holding_pairs(entry, distance) for entry in (*entries, *_UNSWAPPED, *_SPLIT))
    else:
        yield from entries
        if any(reduction.of_rows for reduction in program.reductions.values()):
            yield from map(dict, _UNSWAPPED)


def _holding_pairs(entry: Entry, distance: int) -> Entry:
    """As wide as whole runs of pairs, and with shallower stages if that doubles them."""
    run = lcm(2 * distance, 16)
    tile_n = ceil_div(entry["tile_n"], run) * run
    depth_bytes = DEPTHS_BYTES[0] if tile_n >= 2 * entry["tile_n"] else entry["depth_bytes"]
    return entry | {"tile_n": tile_n, "depth_bytes": depth_bytes}
