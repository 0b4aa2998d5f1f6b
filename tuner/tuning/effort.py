"""How much work one problem gets."""

from dataclasses import dataclass

from tilewright.kernels.config import FamilyName
from tilewright.kernels.errors import ArgumentError
from tilewright.tuner.measure.methods import HEAT, RACE, Method
from tilewright.tuner.search.names import SamplerName

MOST_TRIALS = 2048  # the Gaussian process's memory and time grow with the square of it


@dataclass(frozen=True, slots=True)
class Effort:
    trials: int = 64  # configs that are checked and screened
    leaders: int = 6  # of those, in the heat: one short burst flatters some
    finalists: int = 2  # of those, in the race with torch
    heat: Method = HEAT
    race: Method = RACE
    sampler: SamplerName = SamplerName.GP
    pool: int = 4096  # the cost model's best, which the sampler picks from
    family: FamilyName | None = None  # else the most preferred that takes the problem

    def __post_init__(self) -> None:
        for name in ("trials", "leaders", "finalists"):
            if type(count := getattr(self, name)) is not int or not 1 <= count <= MOST_TRIALS:
                raise ArgumentError(f"Expected {name} to be a whole number from 1 to {MOST_TRIALS}, but got {count!r}.")


USUAL_EFFORT = Effort()
