"""The configs that a search may try, in the cost model's order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Self

import numpy as np

from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.family import best_family, family, why_illegal, why_no_family
from tilewright.kernels.gpu import Gpu
from tilewright.results.record import Key

_CHANGE = 0.3  # the share of a knob's distance that any change of it makes, however small

Keep = Callable[[Config], bool]


@dataclass(frozen=True, eq=False)
class Space:
    configs: list[Config]
    predicted_us: np.ndarray

    @classmethod
    def of(
        cls,
        key: Key,
        gpu: Gpu,
        keep: Keep | None = None,
        most: int | None = None,
        *,
        name: FamilyName | None = None,
        hints: Iterable[Config] = (),
    ) -> Self:
        """The model's best `most`, and the hints, of the configs that suit the key and that `keep` accepts."""
        problem, owner = key.problem, family(name) if name else best_family(key.problem, gpu)
        if owner is None:
            raise UnsupportedError(f"No family takes it ({why_no_family(problem, gpu)}).")
        if reason := owner.why_unsupported(problem, gpu):
            raise UnsupportedError(f"The {name} family does not take it: {reason}.")

        usable = gpu.limited_to(key.sm_limit)

        def allows(config: Config) -> bool:
            return key.allows(config) and (keep is None or keep(config))

        ranked = dict(islice((pair for pair in owner.ranked(problem, usable) if allows(pair[0])), most))
        for hint in hints:
            if (
                hint not in ranked
                and hint.family is owner.name
                and allows(hint)
                and not why_illegal(hint, problem, gpu)
            ):
                ranked[hint] = float(owner.predict_us([hint], problem, usable)[0])
        if not ranked:
            raise UnsupportedError(f"None of the {owner.name} family's configs can be timed here.")
        return cls(list(ranked), np.array(list(ranked.values())))

    def __len__(self) -> int:
        return len(self.configs)

    def predicted_for(self, config: Config) -> float:
        return float(self.predicted_us[self.places[config]])

    @cached_property
    def places(self) -> dict[Config, int]:
        return {config: place for place, config in enumerate(self.configs)}

    @cached_property
    def knobs(self) -> dict[str, np.ndarray]:
        """Each knob that varies, with its value in each config."""
        columns = {name: np.array(list(map(attrgetter(name), self.configs))) for name in self.configs[0].knobs()}
        return {name: column for name, column in columns.items() if column.min() != column.max()}

    def distances(self, knobs: dict[str, int]) -> np.ndarray:
        """From each config to a setting of the knobs. Each knob adds up to 1, on a logarithmic scale."""
        positions, spans = self._scales
        gaps = np.abs(positions - _position(np.array([knobs[name] for name in self.knobs]))[:, None])
        return ((1 - _CHANGE) * gaps / spans + np.float32(_CHANGE) * (gaps > 1e-4)).sum(axis=0)

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        """By knob: its position in each config, and the span of those."""
        positions = _position(np.array(list(self.knobs.values())).reshape(-1, len(self)))
        return positions, np.ptp(positions, axis=1, keepdims=True)


def _position(values: np.ndarray) -> np.ndarray:
    return np.arcsinh(values.astype(np.float32))  # a logarithm that also takes 0
