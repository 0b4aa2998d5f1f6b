"""The knobs of the Hopper family."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar, Self

from tilewright.kernels.config import Config, FamilyName


class Signal(IntEnum):
    """When the next kernel in the stream may start. The values are those of `parameters.cuh`."""

    AT_START = 0
    AFTER_WAIT = 1
    AFTER_LOADS = 2


@dataclass(frozen=True)
class HopperConfig(Config):
    family: ClassVar[FamilyName] = FamilyName.HOPPER

    tile_m: int
    tile_n: int  # of the product: a gated tile's output is half as wide
    tile_k: int
    stages: int
    consumers: int = 1  # warpgroups that multiply
    swap: bool = False  # N lies on wgmma's 64-row side, so that M may be any multiple of 8
    pingpong: bool = False
    ctas_per_sm: int = 1
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1
    direct_store: bool = False  # from registers, not through shared memory
    holds: bool = False  # rounds that find no free buffer wait in registers, and leave during the next tile
    stream_k: int = 0  # the most clusters that share each tile of the last, partial wave
    slices: int = 1  # parts of K whose products a second kernel adds

    # These reach the kernel as parameters, so they share a cubin.
    band: int = 2048  # rows of the output that are finished together
    prefetch: int = 0  # ringfuls of the first tile that are pulled into L2 before the previous kernel ends
    signal: int = Signal.AFTER_WAIT.value
    evict_first: bool = False  # the larger operand passes through L2 without displacing the smaller
    leave_room: bool = False  # launch one CTA an SM, so that the next kernel's fit beside them

    @property
    def splits_k(self) -> bool:
        return self.cluster_k > 1 or self.stream_k > 0 or self.slices > 1

    def compiled(self) -> Self:
        """The config that stands for all those with the same source."""
        launch = {"band": 1, "prefetch": 0, "signal": 0, "evict_first": False, "leave_room": False}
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
            "holds": self.holds,
            "direct": self.direct_store,
            f"band{self.band}": self.band != HopperConfig.band,
            f"prefetch{self.prefetch}": self.prefetch > 0,
            f"signal{self.signal}": self.signal != HopperConfig.signal,
            "evict": self.evict_first,
            "room": self.leave_room,
        }
        tile = f"hopper {self.tile_m}x{self.tile_n}x{self.tile_k} s{self.stages} wg{self.consumers}"
        return " ".join([tile, *(word for word, holds in words.items() if holds)])
