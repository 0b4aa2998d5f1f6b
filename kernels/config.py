"""A config picks one kernel of a family and how to launch it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.errors import ConfigError


class FamilyName(StrEnum):
    HOPPER = "hopper"
    PORTABLE = "portable"
    TORCH = "torch"  # the baseline and the fallback; it has no configs


GENERATED = (FamilyName.HOPPER, FamilyName.PORTABLE)  # in order of preference


@cache
def family_module(name: FamilyName, module: str) -> ModuleType:
    """Families are found by their names, and imported on first use."""
    if name not in GENERATED:
        raise ConfigError(f"Expected a generated family ({', '.join(GENERATED)}), but got {name}.")
    return import_module(f"tilewright.kernels.{name}.{module}")


@dataclass(frozen=True)
class Config(ABC):
    """Opaque to users: it prints, and it goes to JSON and back. A family's fields are ints and bools."""

    family: ClassVar[FamilyName]

    @property
    @abstractmethod
    def splits_k(self) -> bool:
        """Whether partial sums are added, which makes a row's bits depend on the config."""

    def why_batch_variant(self, program: Program) -> str | None:
        """What it does that gives a row other bits than the family's other configs do."""
        return "splits K" if self.splits_k else None

    @property
    def least_ctas(self) -> int:
        """How many must run at once."""
        return 1

    @abstractmethod
    def __str__(self) -> str: ...

    def knobs(self) -> dict[str, int]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_json(self) -> dict[str, Any]:
        return {"family": self.family.value, **self.knobs()}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Config":
        try:
            knobs = dict(data)
            config_type = family_module(FamilyName(knobs.pop("family")), "config").CONFIG_TYPE
            if not all(isinstance(value, int) for value in knobs.values()):
                raise TypeError("every knob is a whole number or a boolean")
            return config_type(**knobs)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"Expected a config as `to_json` writes it, but got {data!r} ({error}).") from error
