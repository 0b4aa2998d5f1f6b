"""What dispatch decided for a problem, and why."""

from dataclasses import dataclass
from enum import StrEnum

from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.problem import Problem


class Origin(StrEnum):
    PINNED = "pinned"  # the call named a config
    TUNED = "tuned"  # the user's store
    SHIPPED = "shipped"  # the package's table for this GPU
    NEAREST = "nearest"  # the winners at neighbouring M
    MODEL = "model"  # the cost model alone
    FALLBACK = "fallback"  # no kernel of ours can run


@dataclass(frozen=True, slots=True)
class Choice:
    config: Config | None  # None where torch runs
    origin: Origin
    reason: str
    problem: Problem | None = None  # None for a call that no kernel could take

    @property
    def family(self) -> FamilyName:
        return self.config.family if self.config else FamilyName.TORCH

    def __str__(self) -> str:
        return f"{self.config or self.family} ({self.origin}): {self.reason}"
