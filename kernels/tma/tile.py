"""A CTA's tile: the geometry that all parts of a kernel agree on."""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import NamedTuple

from tilewright.kernels.common.epilogue.precision import stored_dtypes
from tilewright.kernels.cuda import constants, index_function, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import MAX_REGISTERS, REGISTERS_PER_SM
from tilewright.kernels.problem import Major
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.layouts.atoms import WARP, WARPGROUP
from tilewright.layouts.cluster import Cluster
from tilewright.layouts.shared import BANK_ROW_BYTES, SharedTile
from tilewright.layouts.tiling import Tiling

ACCUMULATOR_BYTES = 4
PRODUCER_REGISTERS = 40

# One object for each value, since each remembers its layouts.
shared_tile, _cluster = cache(SharedTile), cache(Cluster)


class RegisterBudget(NamedTuple):
    """For each thread."""

    consumers: int
    ctas_per_sm: int

    @property
    def at_launch(self) -> int:
        threads = WARPGROUP * (self.consumers + 1) * self.ctas_per_sm
        return min(MAX_REGISTERS, REGISTERS_PER_SM // threads // 8 * 8)

    @property
    def consumer(self) -> int:
        """After the producer has given up what it can spare. Asking for more would wait for ever."""
        shared_out = self.at_launch * (self.consumers + 1) - PRODUCER_REGISTERS
        return min(MAX_REGISTERS, shared_out // self.consumers // 8 * 8)


@dataclass(slots=True)
class CtaTile:
    config: TmaConfig
    signature: Signature
    tiling: Tiling

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.config.consumers + 1)

    @property
    def warps(self) -> int:
        """The consumer warps that work on one tile."""
        return self.tiling.threads // WARP

    @property
    def cluster(self) -> Cluster:
        return _cluster(self.config.cluster_m, self.config.cluster_n, self.config.cluster_k)

    @property
    def accumulator_bytes(self) -> int:
        return self.config.tile_m * self.config.tile_n * ACCUMULATOR_BYTES

    def swapped(self, first: int, second: int) -> tuple[int, int]:
        """From an atom's (rows, columns) to (M, N), and back."""
        return (second, first) if self.config.swap else (first, second)

    @property
    def atom_extents(self) -> tuple[int, int]:
        return self.swapped(self.tiling.atom.rows, self.tiling.atom.cols)

    @property
    def a(self) -> SharedTile:
        """One stage of A in shared memory, as (M, K)."""
        return self._operand(self.config.tile_m, self.atom_extents[0], self.signature.dtype, self.signature.a_major)

    @property
    def b(self) -> SharedTile:
        """One stage of B, as (N, K). A gated product's planes lie one after the other."""
        return self._operand(self.config.tile_n, self.atom_extents[1], self.signature.b_dtype, self.signature.b_major)

    def _operand(self, rows: int, atom_rows: int, dtype: DType, major: Major) -> SharedTile:
        depth, k_major = self.config.tile_k, major is Major.K
        swizzle_bytes = gcd(BANK_ROW_BYTES, dtype.size_bytes(depth if k_major else atom_rows))
        return shared_tile(rows, depth, dtype.bytes, swizzle_bytes, k_major)

    def source(self) -> str:
        c, atom, (atom_m, atom_n) = self.config, self.tiling.atom, self.atom_extents
        stored = stored_dtypes(self.signature)
        declared = constants(
            Acc=self.signature.dtype.accumulator,
            Out=stored[0] if stored else self.signature.out_dtype,
            HEAVY=self.signature.epilogue.is_heavy,
            STORED=len(stored),
            SIBLINGS=self.signature.sibling_count,
            OUT_ALIGNED=self.signature.out_aligned,
            TILE_M=c.tile_m,
            TILE_N=c.tile_n // self.signature.planes,
            TILE_K=c.tile_k,
            ATOM_M=atom_m,
            ATOM_N=atom_n,
            ATOM_K=atom.depth,
            ATOM_VALUES=atom.values,
            ATOMS=self.tiling.values // atom.values,
            SWAP_AB=bool(c.swap),
            STAGES=c.stages,
            THREADS=self.threads,
            CONSUMERS=c.consumers,
            TILE_WARPS=self.warps,
            CLUSTER_M=c.cluster_m,
            CLUSTER_N=c.cluster_n,
            CLUSTER_K=c.cluster_k,
        )
        maps = _rank_maps(self.cluster) + _accumulator_maps(self.tiling, c.swap)
        outputs = enumerate(zip(self.signature.epilogue.stored, stored, strict=True))
        visits = "".join(
            f"  visit(StoredOutput<{index}, {place}, {dtype}>{{}});\n" for place, (index, dtype) in outputs
        )
        for_each = f"template <class Visit> DEVICE void for_each_stored(Visit visit) {{\n{visits}}}\n"
        return f"{declared}{maps}\n{read_sources(__file__, 'tile')}\n{for_each}"


@cache
def _rank_maps(cluster: Cluster) -> str:
    return "".join(index_function(f"rank_{name}", rank=cluster.coordinate(axis)) for axis, name in enumerate("mnk"))


@cache
def _accumulator_maps(tiling: Tiling, swap: bool) -> str:
    functions = []
    for name, position in zip("nm" if swap else "mn", (tiling.row_of, tiling.col_of), strict=True):
        (lanes, warpgroups), (values, repeats) = position
        functions += [
            index_function(f"thread_{name}", thread=lanes),
            index_function(f"value_{name}", value=values),
            index_function(f"atom_{name}", warpgroup=warpgroups, atom=repeats),
        ]
    return "".join(functions)
