"""Many configs as columns, so that the cost model and the space treat them all at once."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Self

import numpy as np

from tilewright.kernels.hopper.blueprint import tiling_of
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.problem import Problem

_KNOBS = tuple(field.name for field in fields(HopperConfig))
_COLUMNS = (*_KNOBS, "atom_cols", "values")


class Table:
    """An attribute for each knob, then the width of an instruction and the accumulators of a thread."""

    def __init__(self, columns: np.ndarray) -> None:
        self._columns = columns
        vars(self).update(zip(_COLUMNS, columns, strict=True))

    def __getattr__(self, name: str) -> np.ndarray:
        raise AttributeError(name)

    @classmethod
    def of(cls, configs: Sequence[HopperConfig], kind: Problem) -> Self:
        rows = list(map(_row_maker(kind), configs))
        return cls(np.array(rows, dtype=np.int64).reshape(-1, len(_COLUMNS)).T.copy())

    def rows(self, which: np.ndarray) -> Self:
        return type(self)(self._columns[:, which])


@lru_cache(maxsize=64)
def _row_maker(kind: Problem) -> Callable[[HopperConfig], tuple[int, ...]]:
    """Dispatch asks about the same few configs for every new shape."""
    knobs = attrgetter(*_KNOBS)

    @lru_cache(maxsize=512)
    def row(config: HopperConfig) -> tuple[int, ...]:
        tiling = tiling_of(config, kind)
        assert tiling, f"`{config}` is illegal"
        return *knobs(config), tiling.atom.cols, tiling.values

    return row
