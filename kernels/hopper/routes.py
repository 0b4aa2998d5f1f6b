"""How an epilogue's tensors reach the threads that need them. `tile_inputs.cuh` carries it out.

Few elements are loaded early, into registers. One 16-bit matrix may be staged in shared memory, in the buffers that its
results will leave through. The rest are loaded late, when the sums are ready.
"""

from dataclasses import dataclass

from tilewright.kernels.epilogue.program import Input, InputKind
from tilewright.kernels.problem import Problem
from tilewright.layouts.atoms import WGMMA_ROWS
from tilewright.layouts.tiling import Tiling

MOST_EARLY = 48  # elements of a thread. Each is a load of its own
_REGISTER_BYTES = 4


@dataclass(frozen=True, slots=True)
class Routes:
    """Tensors are named by their place among the epilogue's."""

    early: frozenset[int]
    early_registers: int
    stageable: int | None  # it is staged if shared memory has room for the whole tile

    @classmethod
    def of(cls, tiling: Tiling, kind: Problem, swap: bool, spare_registers: int) -> "Routes":
        tensors = dict(enumerate(kind.epilogue.tensors.values()))
        elements = {place: _elements(given, tiling, kind, swap) for place, given in tensors.items()}
        early: set[int] = set()
        registers = 0
        for place in sorted(tensors, key=elements.__getitem__):
            fits = registers + elements[place] <= min(spare_registers, MOST_EARLY)
            if fits and tensors[place].dtype.bytes <= _REGISTER_BYTES:
                early.add(place)
                registers += elements[place]
        stageable = (place for place, given in tensors.items() if place not in early and _can_stage(given, kind))
        return cls(frozenset(early), registers, next(stageable, None))


def varies_along_atom(given: Input, swap: bool) -> bool:
    """Whether it differs between wgmma's columns, of which a thread has many."""
    return given.kind.has_rows if swap else given.kind.has_cols


def _elements(given: Input, tiling: Tiling, kind: Problem, swap: bool) -> int:
    """How many different ones a thread needs."""
    values = tiling.values // kind.planes
    if given.kind is InputKind.MATRIX:
        return values
    rows = 2 * tiling.rows // (WGMMA_ROWS * tiling.groups[0]) // (kind.planes if swap else 1)
    return values // rows if varies_along_atom(given, swap) else 1 if given.kind is InputKind.ELEMENT else rows


def _can_stage(given: Input, kind: Problem) -> bool:
    is_like_out = given.kind is InputKind.MATRIX and given.dtype.bytes == kind.out_dtype.bytes == 2
    return is_like_out and kind.out_aligned and kind.epilogue.outputs == 1
