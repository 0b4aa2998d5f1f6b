"""The main loop of fp32 in full precision: six products of the operands' bf16 pieces."""

import numpy as np

from tilewright.kernels.common.split_fp32 import PIECE, PIECES
from tilewright.kernels.common.survey import WORD_K
from tilewright.kernels.cuda import constants, index_function, struct, swizzle_function
from tilewright.kernels.dtypes import DType
from tilewright.kernels.hopper.mainloops.wgmma import WgmmaMainLoop
from tilewright.kernels.hopper.source import wgmma_from_registers_source
from tilewright.kernels.problem import Major, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.loaders.pieces import pieces_tile
from tilewright.kernels.tma.part import Costs, Rules, Term
from tilewright.kernels.tma.schedule import Configs, Counts, TileSchedule
from tilewright.layouts import composition
from tilewright.layouts.atoms import wgmma_from_registers
from tilewright.layouts.shared import SharedTile
from tilewright.layouts.tiling import Tiling

TILE_K = WORD_K  # the pieces lie word by word
LEAST_K = 128
FRAGMENT_REGISTERS = 32
TURN_COLS = 96  # from this width, one consumer's chain lasts while the other adds its own
SPLITTING_OPS = 100  # a thread's instructions, for one atom and k-tile


class Bf16x6MainLoop(WgmmaMainLoop):
    device_type = "Bf16x6MainLoop"
    promotes = True
    products = 6
    calibration = "bf16x6"

    @classmethod
    def multiplied(cls, signature: Signature) -> DType:
        return PIECE

    @classmethod
    def growths(cls, c: Configs) -> tuple[Counts, Counts]:
        added = PIECES * PIECE.bits / DType.FP32.bits - 1
        return 1 + added * c.swap, 1 + added * (1 - c.swap)

    @classmethod
    def depths(cls, signature: Signature) -> list[int]:
        return [TILE_K]

    @classmethod
    def loaded_majors(cls, signature: Signature) -> tuple[Major, Major]:
        return signature.a_major, signature.b_major

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        yield problem.b_dtype is DType.FP32, f"wgmma does not multiply fp32 by {problem.b_dtype}"
        yield problem.k >= LEAST_K, f"with K under {LEAST_K}, plain FMAs are more accurate than the tensor cores"

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        yield c.tile_k == TILE_K, f"a stage of fp32 in full precision must be {TILE_K} deep"

    @classmethod
    def suits(cls, tiling: Tiling) -> bool:
        """Consumers side by side along the columns would split the same numbers."""
        return tiling.groups[1] == 1

    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """A chain's products, the carries, and a k-tile's fragments."""
        return tiling.atom.values + tiling.values // 2 + FRAGMENT_REGISTERS

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """A consumer splits each atom's rows, and waits for two chains and adds them."""
        c = schedule.config
        atoms = 2 * c.values / c.atom_cols
        splitting, adding = atoms * SPLITTING_OPS, 2 * c.values
        yield Term.DECODE_NS, np.where(c.pingpong, 1, c.consumers) * (splitting + adding) * k.decode_op_ns
        waits_ns = atoms * (k.stage_read_ns + 2 * k.promotion_drain_ns)
        yield Term.SERIAL_NS, waits_ns + splitting * k.own_decode_op_ns + adding * k.promotion_value_ns

    @property
    def smem_operands(self) -> dict[str, SharedTile]:
        return {"SmemPieces": pieces_tile(self.tile)}

    def instruction(self) -> str:
        return wgmma_from_registers_source(self.tile.tiling.atom, PIECE, k_major=True)

    def definitions(self) -> str:
        c, atom = self.tile.config, wgmma_from_registers(self.tile.tiling.atom.cols)
        whole = self.tile.b if c.swap else self.tile.a
        assert atom.a
        threads, values = composition(composition(whole.layout, (atom.rows, atom.depth)), atom.a)
        members = [
            constants(RUN=2 if whole.row_major else 1, LINE_BYTES=whole.span_bytes),
            index_function("offset", row=whole.layout[0], k=whole.layout[1]),
            index_function("fragment", thread=threads, value=values),
            swizzle_function(whole.swizzle),
        ]
        turns = constants(TAKES_TURNS=c.consumers == 2 and not c.pingpong and atom.cols >= TURN_COLS)
        return turns + struct("SmemWhole", "".join(members)) + super().definitions()
