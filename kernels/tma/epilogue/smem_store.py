"""Stores results through output buffers in shared memory, by TMA if the output is aligned."""

from collections.abc import Iterable
from functools import cache
from math import gcd

from tilewright.kernels.cuda import constants, index_function
from tilewright.kernels.params import TENSOR_MAP, Param
from tilewright.kernels.plan import TensorMap
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.base import EpilogueOp, Subtiles, outputs, store_ns
from tilewright.kernels.tma.part import Buffer, Call, Costs, Declared, Rules, Term
from tilewright.kernels.tma.schedule import TileSchedule
from tilewright.kernels.tma.tile import shared_tile
from tilewright.layouts import Layout, composition
from tilewright.layouts.atoms import matrix_copy_rows, wgmma
from tilewright.layouts.shared import BANK_ROW_BYTES, MIN_SPAN_BYTES, SWIZZLE_ALIGNMENT, SharedTile

MAX_BUFFERS = 4
HOLDING_REGISTERS = 8  # for the place of the held subtiles' tile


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
        out_dtype = self.tile.signature.out_dtype
        self._subtile_registers = subtiles.values // (2 if out_dtype.bits == 16 else 1)
        self._held = max(
            0, min(stores - self._buffers, (spare_registers - HOLDING_REGISTERS) // self._subtile_registers)
        )
        # A TMA box divides every subtile, an atom's short last one too.
        atom = self.tile.tiling.atom
        box_m, box_n = self.tile.swapped(atom.rows, gcd(subtiles.cols, atom.cols))
        self._box = box_m, gcd(box_n, BANK_ROW_BYTES // out_dtype.bytes)
        self._smem = shared_tile(*subtiles.extents, out_dtype.bytes, out_dtype.size_bytes(self._box[1]), True)

    def fit_rules(self) -> Rules:
        yield self._smem.span_bytes >= MIN_SPAN_BYTES, "an instruction is too narrow for a store through shared memory"
        yield self._buffers > 0, "the stages leave no shared memory for the store"

    def buffers(self) -> Iterable[Buffer]:
        yield Buffer("out_buffers", self.tile.config.consumers * self._buffers * self._smem.bytes, SWIZZLE_ALIGNMENT)

    def held_registers(self) -> int:
        return self._held * self._subtile_registers

    def params(self) -> Declared:
        yield Param("out_maps", TENSOR_MAP.array(self.tile.signature.epilogue.outputs), self._maps)

    def definitions(self) -> str:
        buffers = constants(BUFFERS=self._buffers, BUFFER_BYTES=self._smem.bytes, BUFFERS_HOLD_INPUT=self._holds_input)
        stores = constants(HELD_SUBTILES=self._held, BOX_M=self._box[0], BOX_N=self._box[1])
        return buffers + stores + _buffer_maps(self._smem) + _copy_maps(self.tile.config.swap)

    def _maps(self, call: Call) -> list[TensorMap | None]:
        signature, swizzle_bytes = self.tile.signature, self._smem.span_bytes
        return [
            out.tensor_map(self._box, swizzle_bytes) if signature.out_aligned else None
            for out in outputs(call, signature)
        ]


@cache
def _buffer_maps(smem: SharedTile) -> str:
    swizzled = f"x ^ (x >> {smem.swizzle.shift} & {2**smem.swizzle.bits - 1 << smem.swizzle.base})"
    swizzle = f"static constexpr DEVICE int buffer_swizzle(int x) {{ return {swizzled}; }}\n"
    return index_function("buffer_offset", m=smem.layout[0], n=smem.layout[1]) + swizzle


@cache
def _copy_maps(swap: bool) -> str:
    """Where the row that each thread gives `stmatrix` starts."""
    atom = wgmma(16)
    starts = matrix_copy_rows(atom.accumulator, transposed=swap)
    return "".join(
        index_function(f"copy_{name}", thread=composition(Layout((atom.rows, atom.cols), axis), starts))
        for name, axis in zip("nm" if swap else "mn", ((1, 0), (0, 1)), strict=True)
    )
