"""Chooses a kernel's loads and its store, from the shared memory and the registers that its other parts leave.

Bias and scale vectors are prefetched into registers. One 16-bit matrix, such as a residual, is prefetched into the
output buffers if those can hold the whole tile. A heavy program stages its matrices through small rings. Any other
input is read from global memory at the end.
"""

from tilewright.kernels.epilogue.operations import INDICES
from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.tma.epilogue.base import NARROW_COLS, PROGRAM_REGISTERS, WIDE_COLS, SubtileLoop, Subtiles
from tilewright.kernels.tma.epilogue.direct_store import DirectStore
from tilewright.kernels.tma.epilogue.global_load import GlobalLoad
from tilewright.kernels.tma.epilogue.indices import Indices
from tilewright.kernels.tma.epilogue.load import InputLoad
from tilewright.kernels.tma.epilogue.pairs import Pairs
from tilewright.kernels.tma.epilogue.reducer import Reducer
from tilewright.kernels.tma.epilogue.register_load import RegisterLoad
from tilewright.kernels.tma.epilogue.smem_load import SmemLoad
from tilewright.kernels.tma.epilogue.smem_store import SmemStore
from tilewright.kernels.tma.epilogue.staged_load import StagedLoad
from tilewright.kernels.tma.epilogue.total_load import TotalLoad
from tilewright.kernels.tma.part import Part, Rules
from tilewright.kernels.tma.tile import CtaTile

MOST_PREFETCHED = 48  # elements in a thread's registers. Each is a load of its own
LEAST_STAGES = 3  # that room for an input must leave
LEAST_STAGES_BESIDE_RINGS = 4  # that rings of two slots must leave
MOST_SLOTS = 4


def policy_parts(program: Program) -> list[type[Part]]:
    """Those whose classes answer for what the policy may choose."""
    needed = {
        StagedLoad: program.is_heavy,
        TotalLoad: program.totalled,
        Reducer: program.reductions,
        Pairs: program.pair_distance,
    }
    return [SubtileLoop, DirectStore, SmemStore, InputLoad, *filter(needed.get, needed)]


class EpiloguePolicy:
    def __init__(self, tile: CtaTile, promotes: bool, spare_bytes: int, spare_registers: int) -> None:
        program = tile.signature.epilogue
        self._tile, self._promotes = tile, promotes
        self._has_buffers = bool(program.stored) and not tile.config.direct_store
        self._totals = []
        for name in program.totalled:
            self._totals.append(total := TotalLoad(tile, str(name), spare_registers))
            spare_registers -= total.held_registers()
        self._totals_bytes = sum(buffer.bytes for load in self._totals for buffer in load.buffers())
        self._spare_bytes = spare_bytes - self._totals_bytes
        self._tensors = {name: given for name, given in program.tensors.items() if name not in program.totalled}
        # The registers that a program is granted anyway can hold its first few inputs, unless they are in use.
        room = min(spare_registers + (-1 if promotes or program.is_heavy else 1) * PROGRAM_REGISTERS, MOST_PREFETCHED)
        loads = [
            RegisterLoad(tile, name, given) for name, given in self._tensors.items() if self._suits_registers(name)
        ]
        self._in_registers: dict[str, RegisterLoad] = {}
        for load in sorted(loads, key=RegisterLoad.held_registers):
            if load.held_registers() <= room:
                self._in_registers[load.name] = load
                room, spare_registers = room - load.held_registers(), spare_registers - load.held_registers()
        self._spare_registers = spare_registers
        others = {name: given for name, given in self._tensors.items() if name not in self._in_registers}
        for_smem = (name for name, given in others.items() if SmemLoad.takes(given, tile.signature))
        self._for_smem = next(for_smem, None) if self._has_buffers else None
        self._staged = [name for name in others if StagedLoad.takes(name, program)]
        self._slots_bytes = sum(StagedLoad.slots_bytes(tile, name) for name in self._staged)

    def fit_rules(self) -> Rules:
        yield self._spare_bytes >= 0, "the stages do not fit in shared memory"

    def wanted_bytes(self, stage_bytes: int) -> int:
        """What the stages should leave: two narrow buffers, so that one fills while the other drains, and inputs."""

        def leaves(size_bytes: int, stages: int) -> bool:
            return self._spare_bytes - size_bytes >= (stages - self._tile.config.stages) * stage_bytes

        wanted = self._two_buffers_bytes(NARROW_COLS) + self._slots_bytes
        if self._for_smem and leaves(self._whole_tile_bytes(NARROW_COLS), LEAST_STAGES):
            wanted = max(wanted, self._whole_tile_bytes(NARROW_COLS))
        elif self._most_slots > 1 and leaves(wanted + self._slots_bytes, LEAST_STAGES_BESIDE_RINGS):
            wanted += self._slots_bytes
        return self._totals_bytes + wanted

    def parts(self) -> list[Part]:
        tile, program, slots = self._tile, self._tile.signature.epilogue, self._slots
        has_room = self._for_smem and self._spare_bytes >= self._whole_tile_bytes(NARROW_COLS)
        in_smem = self._for_smem if has_room else None
        subtiles = self._subtiles(self._subtile_cols(bool(in_smem)))
        staged = {name: StagedLoad(tile, name, slots, len(self._staged)) for name in self._staged if slots > 0}
        loads = [
            self._in_registers.get(name) or (SmemLoad if name == in_smem else GlobalLoad)(tile, name)
            for name in self._tensors
            if name not in staged
        ]
        stores = self._stores(subtiles, self._spare_bytes - slots * self._slots_bytes, bool(in_smem))
        parts: list[Part] = [SubtileLoop(subtiles), *staged.values(), *stores, *loads, *self._totals]
        parts += [Reducer(subtiles, *entry) for entry in program.reductions.items()]
        parts += [Pairs(tile)] if program.pair_distance else []
        return parts + ([Indices(tile)] if program.ops.intersection(INDICES) else [])

    def _suits_registers(self, name: str) -> bool:
        """A rolled loop gathers no registers for a partner's column."""
        given, program = self._tensors[name], self._tile.signature.epilogue
        differs_for_partner = given.kind.has_cols and name in program.needed_by_partners
        return RegisterLoad.takes(given) and not (differs_for_partner and self._subtiles(NARROW_COLS).may_be_rolled)

    @property
    def _most_slots(self) -> int:
        return min(MOST_SLOTS, self._subtiles(NARROW_COLS).in_tile) if self._staged else 0

    @property
    def _slots(self) -> int:
        """In each ring."""
        free_bytes = max(0, self._spare_bytes - self._two_buffers_bytes(NARROW_COLS))
        return min(self._most_slots, free_bytes // max(1, self._slots_bytes))

    def _subtile_cols(self, holds_input: bool) -> int:
        """A thread keeps a subtile of each output, and of each input that it reads at the end."""
        if self._tile.signature.epilogue.is_heavy:
            return NARROW_COLS
        wide_bytes = self._whole_tile_bytes(WIDE_COLS) if holds_input else self._two_buffers_bytes(WIDE_COLS)
        return WIDE_COLS if self._spare_bytes >= wide_bytes else NARROW_COLS

    def _stores(self, subtiles: Subtiles, spare_bytes: int, holds_input: bool) -> list[Part]:
        program = self._tile.signature.epilogue
        if not self._has_buffers:
            return [DirectStore(self._tile)] if program.stored else []
        # A ping-pong consumer stores while the other multiplies, so holding subtiles back would gain it nothing.
        holds_back = not (self._tile.config.pingpong or self._promotes or program.outputs > 1 or program.is_heavy)
        return [SmemStore(subtiles, spare_bytes, self._spare_registers * holds_back, holds_input)]

    def _subtiles(self, cols: int) -> Subtiles:
        return Subtiles(self._tile, min(cols, self._tile.tiling.atom.cols))

    def _two_buffers_bytes(self, cols: int) -> int:
        return 2 * self._tile.config.consumers * Subtiles(self._tile, cols).bytes if self._has_buffers else 0

    def _whole_tile_bytes(self, cols: int) -> int:
        subtiles = self._subtiles(cols)
        return self._tile.config.consumers * subtiles.stores * subtiles.bytes
