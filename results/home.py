"""Where things are kept. Nothing is created until it is written."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import platformdirs

from tilewright.results.store import Store

_shared_store = lru_cache(maxsize=16)(Store)  # so that a file is indexed once in a process


@dataclass(frozen=True, slots=True)
class Home:
    data: Path  # what took a GPU to measure
    cache: Path  # what can be made again

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None) -> Self:
        """The option `home`: one folder for everything, or None for the user's data and cache folders."""
        if folder is None:
            return cls(platformdirs.user_data_path("tilewright"), platformdirs.user_cache_path("tilewright"))
        root = Path(folder).expanduser().absolute()
        return cls(root, root)

    @classmethod
    def from_environment(cls) -> Self:
        """The home of a process that sets no options, found without importing torch."""
        return cls.at(os.environ.get("TILEWRIGHT_HOME") or None)

    @property
    def store(self) -> Store:
        return _shared_store(self.data / "store.jsonl")

    @property
    def runs(self) -> Path:
        return self.data / "runs"

    @property
    def model_runs(self) -> Path:
        return self.data / "model_runs"

    @property
    def traces(self) -> Path:
        return self.data / "traces"

    @property
    def sweeps(self) -> Path:
        return self.data / "sweeps"

    @property
    def studies(self) -> Path:
        return self.data / "studies"

    @property
    def cubins(self) -> Path:
        return self.cache / "cubins"


SHIPPED = Home.at(Path(__file__).parent / "data")  # the package's own measurements, laid out like any home
