"""The knobs of a family that is built from these parts."""

from dataclasses import dataclass, replace
from typing import Self

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.program import Program


@dataclass(frozen=True)
class TmaConfig(Config):
    tile_m: int
    tile_n: int  # of the product: a gated tile's output is half as wide
    tile_k: int
    stages: int
    consumers: int = 1  # warpgroups that multiply
    swap: bool = False  # swap-AB: N lies along the atom's rows, so that M may be any multiple of 8
    pingpong: bool = False
    ctas_per_sm: int = 1
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1  # cluster split-K
    direct_store: bool = False  # from registers, not through shared memory
    stream_k: int = 0  # the most clusters that share each tile of the last, partial wave
    slices: int = 1  # parallel split-K: parts of K whose products a second kernel adds

    # These reach the kernel as parameters, so they share a cubin.
    band: int = 2048  # the raster group: rows of the output that are finished together
    prefetch: int = 0  # k-tiles of the first tile that are pulled into L2 before the previous kernel ends
    late_signal: bool = False  # the next kernel may start only once this one has asked for its last tile
    leave_room: bool = False  # launch one CTA an SM, so that the next kernel's fit beside them

    @property
    def splits_k(self) -> bool:
        return self.cluster_k > 1 or self.stream_k > 0 or self.slices > 1

    def why_batch_variant(self, program: Program) -> str | None:
        """Swapped, every tile adds a row in the same runs. Unswapped, a run is as long as an instruction."""
        adds_rows = any(it.of_rows and not it.block and it.combine != "max" for it in program.reductions.values())
        return "adds a row in runs of its own" if adds_rows and not self.swap else super().why_batch_variant(program)

    @property
    def least_ctas(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    def compiled(self) -> Self:
        """The config that stands for all those with the same source."""
        launch = {"band": 1, "prefetch": 0, "late_signal": False, "leave_room": False}
        return replace(self, stream_k=min(self.stream_k, 1), slices=1, **launch)  # type: ignore[arg-type]

    def __str__(self) -> str:
        words = {
            "swap": self.swap,
            "pingpong": self.pingpong,
            f"ctas{self.ctas_per_sm}": self.ctas_per_sm > 1,
            f"cluster{self.cluster_m}x{self.cluster_n}": self.cluster_m * self.cluster_n > 1,
            f"split{self.cluster_k}": self.cluster_k > 1,
            f"stream{self.stream_k}": self.stream_k > 0,
            f"slices{self.slices}": self.slices > 1,
            "direct": self.direct_store,
            f"band{self.band}": self.band != TmaConfig.band,
            f"prefetch{self.prefetch}": self.prefetch > 0,
            "late": self.late_signal,
            "room": self.leave_room,
        }
        tile = f"{self.family} {self.tile_m}x{self.tile_n}x{self.tile_k} s{self.stages} wg{self.consumers}"
        return " ".join([tile, *(word for word, holds in words.items() if holds)])
