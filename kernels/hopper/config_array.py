"""Many configs as columns, so that the cost model and the space treat them all at once."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Self

import numpy as np

from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.tilings import tiling_of
from tilewright.kernels.tma.selection import Selection

_KNOBS = tuple(field.name for field in fields(HopperConfig))
_COLUMNS = (*_KNOBS, "atom_cols", "values")


class ConfigArray(SimpleNamespace):
    """An attribute for each knob, then the width of an instruction and the accumulators of a thread."""

    @classmethod
    def of(cls, configs: Sequence[HopperConfig], selection: Selection) -> Self:
        rows = b"".join(map(_row_maker(selection), configs))
        columns = np.frombuffer(rows, dtype=np.int64).reshape(-1, len(_COLUMNS)).T.copy()
        return cls(**dict(zip(_COLUMNS, columns, strict=True)))

    def rows(self, which: np.ndarray) -> Self:
        return type(self)(**{name: column[which] for name, column in vars(self).items()})


@lru_cache(maxsize=64)
def _row_maker(selection: Selection) -> Callable[[HopperConfig], bytes]:
    """Dispatch asks about the same few configs for every new shape, and bytes are quicker to join than tuples."""
    knobs = attrgetter(*_KNOBS)

    @lru_cache(maxsize=512)
    def row(config: HopperConfig) -> bytes:
        tiling = tiling_of(config, selection)
        assert tiling, f"`{config}` is illegal"
        return array("q", [*knobs(config), tiling.atom.cols, tiling.values]).tobytes()

    return row
