"""What planning and ranking need to know about a card."""

from dataclasses import dataclass, replace
from typing import Self

RESERVED_SMEM_BYTES = 1024  # the driver keeps this much for each resident CTA
REGISTERS_PER_SM = 65536
MAX_REGISTERS = 255  # of a thread


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    capability: int  # 90 for sm_90
    sm_count: int
    smem_per_sm_bytes: int

    @property
    def arch(self) -> str:
        """NVRTC's target. Hopper's own instructions need the `a` variant."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    def limited_to(self, sm_limit: int | None) -> Self:
        return replace(self, sm_count=min(self.sm_count, sm_limit or self.sm_count))

    def smem_per_cta_bytes(self, ctas_per_sm: int = 1) -> int:
        return self.smem_per_sm_bytes // ctas_per_sm - RESERVED_SMEM_BYTES


H100 = Gpu("NVIDIA H100 80GB HBM3", capability=90, sm_count=132, smem_per_sm_bytes=228 * 1024)
