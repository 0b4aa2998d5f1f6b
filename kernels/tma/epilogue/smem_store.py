"""Stores results through output buffers in shared memory, by TMA if the output is aligned."""

from collections.abc import Iterable, Iterator
from functools import cache
from math import gcd
from typing import NamedTuple

from tilewright.kernels.common.epilogue.precision import stored_dtypes
from tilewright.kernels.cuda import constants, index_function, struct, swizzle_function
from tilewright.kernels.operands import stored_slots
from tilewright.kernels.params import TENSOR_MAP, Param
from tilewright.kernels.plan import TensorMap
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import EpilogueOp, Subtiles, outputs, store_ns
from tilewright.kernels.tma.part import Buffer, Call, Costs, Declared, Rules, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.kernels.tma.tile import shared_tile
from tilewright.layouts.shared import BANK_ROW_BYTES, MIN_SPAN_BYTES, SWIZZLE_ALIGNMENT, SharedTile

MAX_BUFFERS = 4
HOLDING_REGISTERS = 8  # for the place of the held subtiles' tile


class BufferLayout(NamedTuple):
    """Of a subtile in a buffer, for elements of one size."""

    box: tuple[int, int]
    smem: SharedTile


class SmemStore(EpilogueOp):
    device_type = "SmemStore"

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        yield Term.VALUE_NS, (1 - schedule.config.direct_store) * store_ns(signature, k.smem_value_ns)

    def __init__(self, subtiles: Subtiles, spare_bytes: int, spare_registers: int, holds_input: bool) -> None:
        """Subtiles that would wait for a buffer are held in `spare_registers`, as far as those go."""
        super().__init__(subtiles.tile)
        self._subtiles, self._holds_input, stores = subtiles, holds_input, subtiles.stores
        fitting = spare_bytes // self.tile.config.consumers // subtiles.bytes
        self._buffers = stores if holds_input else min(MAX_BUFFERS, stores, fitting)
        dtypes = stored_dtypes(self.tile.signature)
        self._subtile_registers = subtiles.values // (2 if dtypes[0].bits == 16 else 1)
        self._held = max(
            0, min(stores - self._buffers, (spare_registers - HOLDING_REGISTERS) // self._subtile_registers)
        )
        self._layouts = {dtype.bytes: _layout(subtiles, dtype.bytes) for dtype in dtypes}

    def fit_rules(self) -> Rules:
        is_wide_enough = all(it.smem.span_bytes >= MIN_SPAN_BYTES for it in self._layouts.values())
        yield is_wide_enough, "an instruction is too narrow for a store through shared memory"
        yield self._buffers > 0, "the stages leave no shared memory for the store"

    def buffers(self) -> Iterable[Buffer]:
        size_bytes = self.tile.config.consumers * self._buffers * self._subtiles.bytes
        yield Buffer("out_buffers", size_bytes, SWIZZLE_ALIGNMENT)

    def held_registers(self) -> int:
        return self._held * self._subtile_registers

    def params(self) -> Declared:
        yield Param("out_maps", TENSOR_MAP.array(len(stored_slots(self.tile.signature))), self._maps)

    def definitions(self) -> str:
        pieces = [
            constants(BUFFERS=self._buffers, BUFFER_BYTES=self._subtiles.bytes, BUFFERS_HOLD_INPUT=self._holds_input),
            constants(HELD_SUBTILES=self._held),
            "template <int ELEMENT_BYTES> struct BufferLayout;\n",
            *(_layout_struct(*entry) for entry in self._layouts.items()),
        ]
        return "".join(pieces)

    def _maps(self, call: Call) -> Iterator[TensorMap | None]:
        for out in outputs(call, self.tile.signature):
            box, smem = self._layouts[out.dtype.bytes]
            yield out.tensor_map(box, smem.span_bytes) if self.tile.signature.out_aligned else None


def _layout(subtiles: Subtiles, element_bytes: int) -> BufferLayout:
    """A TMA box divides every subtile, an atom's short last one too."""
    atom = subtiles.tile.tiling.atom
    box_m, box_n = subtiles.tile.swapped(atom.rows, gcd(subtiles.cols, atom.cols))
    box_n = gcd(box_n, BANK_ROW_BYTES // element_bytes)
    return BufferLayout((box_m, box_n), shared_tile(*subtiles.extents, element_bytes, box_n * element_bytes, True))


@cache
def _layout_struct(element_bytes: int, layout: BufferLayout) -> str:
    (box_m, box_n), smem = layout
    members = constants(BOX_M=box_m, BOX_N=box_n) + index_function("offset", m=smem.layout[0], n=smem.layout[1])
    return "template <> " + struct(f"BufferLayout<{element_bytes}>", members + swizzle_function(smem.swizzle))
