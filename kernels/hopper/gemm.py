"""The kernel itself: which warps there are, and what each does."""

from collections.abc import Iterable

from tilewright.kernels.cuda import constants
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.part import Barrier, Kind, Part, Rules

WARP_SPECIALISATIONS = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2))  # consumer warpgroups in a CTA, and CTAs on an SM


class Gemm(Part):
    kind = Kind.KERNEL

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        yield (c.consumers, c.ctas_per_sm) in WARP_SPECIALISATIONS, "too many warpgroups for an SM"
        yield (
            not c.pingpong or (c.consumers == 2 and not c.splits_k),
            "ping-pong takes two consumers and the whole of K",
        )

    def barriers(self) -> Iterable[Barrier]:
        """A ping-pong consumer waits on its own before its main loop, and arrives on the other's after it."""
        yield Barrier("turn", self.tile.warps, 2 if self.tile.config.pingpong else 0)

    def definitions(self) -> str:
        return constants(PINGPONG=bool(self.tile.config.pingpong), CTAS_PER_SM=self.tile.config.ctas_per_sm)
