"""Chooses a kernel's loads and its store, from the shared memory and the registers that its other parts leave.

Bias and scale vectors are prefetched into registers. One 16-bit matrix, such as a residual, is prefetched into the
output buffers if those can hold the whole tile. Any other input is read from global memory at the end.
"""

from tilewright.kernels.tma.epilogue.base import PROGRAM_REGISTERS, SubtileLoop, Subtiles
from tilewright.kernels.tma.epilogue.direct_store import DirectStore
from tilewright.kernels.tma.epilogue.global_load import GlobalLoad
from tilewright.kernels.tma.epilogue.load import InputLoad
from tilewright.kernels.tma.epilogue.register_load import RegisterLoad
from tilewright.kernels.tma.epilogue.smem_load import SmemLoad
from tilewright.kernels.tma.epilogue.smem_store import SmemStore
from tilewright.kernels.tma.part import Part
from tilewright.kernels.tma.tile import CtaTile

POLICY_PARTS: tuple[type[Part], ...] = (SubtileLoop, DirectStore, SmemStore, InputLoad)
MOST_PREFETCHED = 48  # elements in a thread's registers. Each is a load of its own
WIDE_COLS, NARROW_COLS = 64, 32  # of a subtile
LEAST_STAGES = 3  # that room for an input must leave


class EpiloguePolicy:
    def __init__(self, tile: CtaTile, promotes: bool, spare_bytes: int, spare_registers: int) -> None:
        self._tile, self._promotes, self._spare_bytes = tile, promotes, spare_bytes
        tensors = tile.signature.epilogue.tensors
        # The registers that a program is granted anyway can hold its first few inputs, unless promotion is using them.
        room = min(spare_registers + (-1 if promotes else 1) * PROGRAM_REGISTERS, MOST_PREFETCHED)
        loads = [RegisterLoad(tile, name, given) for name, given in tensors.items() if RegisterLoad.takes(given)]
        self._in_registers: dict[str, RegisterLoad] = {}
        for load in sorted(loads, key=RegisterLoad.held_registers):
            if load.held_registers() <= room:
                self._in_registers[load.name] = load
                room, spare_registers = room - load.held_registers(), spare_registers - load.held_registers()
        self._spare_registers = spare_registers
        others = ((name, given) for name, given in tensors.items() if name not in self._in_registers)
        self._for_smem = next((name for name, given in others if SmemLoad.takes(given, tile.signature)), None)

    def wanted_bytes(self, stage_bytes: int) -> int:
        """What the stages should leave: two narrow buffers, so that one fills while the other drains, or an input."""
        c = self._tile.config
        if c.direct_store:
            return 0
        input_bytes = self._whole_tile_bytes(NARROW_COLS) if self._for_smem else 0
        leaves_stages = self._spare_bytes - input_bytes >= (LEAST_STAGES - c.stages) * stage_bytes
        return max(self._two_buffers_bytes(NARROW_COLS), input_bytes * leaves_stages)

    def parts(self) -> list[Part]:
        tile, c, program = self._tile, self._tile.config, self._tile.signature.epilogue
        has_room = self._for_smem and not c.direct_store and self._spare_bytes >= self._whole_tile_bytes(NARROW_COLS)
        in_smem = self._for_smem if has_room else None
        wide_bytes = self._whole_tile_bytes(WIDE_COLS) if in_smem else self._two_buffers_bytes(WIDE_COLS)
        subtiles = self._subtiles(WIDE_COLS if self._spare_bytes >= wide_bytes else NARROW_COLS)
        # A ping-pong consumer stores while the other multiplies, so holding subtiles back would gain it nothing.
        holding = 0 if c.pingpong or self._promotes or program.outputs > 1 else self._spare_registers
        store = DirectStore(tile) if c.direct_store else SmemStore(subtiles, self._spare_bytes, holding, bool(in_smem))
        loads = [
            self._in_registers.get(name) or (SmemLoad if name == in_smem else GlobalLoad)(tile, name)
            for name in program.tensors
        ]
        return [SubtileLoop(subtiles), store, *loads]

    def _subtiles(self, cols: int) -> Subtiles:
        return Subtiles(self._tile, min(cols, self._tile.tiling.atom.cols))

    def _two_buffers_bytes(self, cols: int) -> int:
        return 2 * self._tile.config.consumers * Subtiles(self._tile, cols).bytes

    def _whole_tile_bytes(self, cols: int) -> int:
        subtiles = self._subtiles(cols)
        return self._tile.config.consumers * subtiles.stores * subtiles.bytes
