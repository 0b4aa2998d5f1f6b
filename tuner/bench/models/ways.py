"""The two sides of a race: a compiler or none, and on one side a way into our kernels."""

from dataclasses import dataclass
from enum import StrEnum

from tilewright.kernels.errors import ArgumentError


class Way(StrEnum):
    BACKEND = "backend"
    ENABLE = "enable"
    PATCH = "patch"


@dataclass(frozen=True, slots=True)
class Setup:
    way: Way | None = Way.BACKEND  # None for torch alone
    is_eager: bool = False

    def __post_init__(self) -> None:
        if self.is_eager and self.way is Way.BACKEND:
            raise ArgumentError("Expected --way enable or --way patch with --eager, since the back end is a compiler.")

    @property
    def baseline(self) -> "Setup":
        return Setup(None, self.is_eager)

    @property
    def backend(self) -> str | None:
        return None if self.is_eager else "tilewright" if self.way is Way.BACKEND else "inductor"

    def __str__(self) -> str:
        if self.way is None:
            return "eager torch" if self.is_eager else "Inductor"
        return "our back end" if self.way is Way.BACKEND else f"ops.{self.way}"
