"""The parts that a signature calls for, and what they say together before a config is chosen."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Grouping, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.epilogue.policy import policy_parts
from tilewright.kernels.tma.loaders.base import Loader
from tilewright.kernels.tma.part import Kind, MainLoop, Part, Rules, Tensors, Term
from tilewright.kernels.tma.schedule import Counts, TileSchedule
from tilewright.kernels.tma.schedulers.base import Scheduler
from tilewright.layouts.tiling import Tiling

WORKING_REGISTERS = 32  # addresses, counters and a subtile on its way out
GROUPED = "grouped"


class Selection:
    """A kernel takes those of `parts` that its config uses, and the loads and the store of the epilogue's policy."""

    def __init__(self, signature: Signature, parts: Iterable[type[Part]]) -> None:
        self.signature, self.parts = signature, tuple(parts)
        (self.scheduler,) = (part for part in self.parts if issubclass(part, Scheduler))
        (self.mainloop,) = (part for part in self.parts if issubclass(part, MainLoop))
        self.loaders = [part for part in self.parts if issubclass(part, Loader)]
        self._all = sorted((*policy_parts(signature.epilogue), *self.parts), key=lambda part: part.kind)

    @property
    def calibration(self) -> str:
        """Which fit of the cost model prices its kernels."""
        has_groups = self.signature.grouping is not Grouping.NONE and self.signature.dtype.bits == 16
        return GROUPED if has_groups and not self.mainloop.decodes else self.mainloop.calibration

    def problem_rules(self, problem: Problem) -> Rules:
        return chain.from_iterable([part.problem_rules(problem, self.signature) for part in self._all])

    def config_rules(self, config: TmaConfig) -> Rules:
        return chain.from_iterable([part.config_rules(config, self.signature) for part in self._all])

    def registers(self, tiling: Tiling, swap: bool) -> int:
        """What a consumer thread needs. The main loop and the epilogue never run at once, so they share."""
        by_kind: dict[Kind, int] = defaultdict(int)
        for part in self._all:
            by_kind[part.kind] += part.registers(tiling, self.signature, swap)
        return tiling.values + max(by_kind.values()) + WORKING_REGISTERS

    def repacked(self, problem: Problem, config: TmaConfig | None = None) -> list[DType]:
        """Under this config, or under any."""
        loaders = (loader for loader in self.loaders if not config or loader.is_used(config))
        return [dtype for loader in loaders for dtype in loader.repacked(problem, self.signature)]

    @property
    def reads_pieces(self) -> bool:
        return any(loader.reads_pieces for loader in self.loaders)

    def last_tile_moves(self, schedule: TileSchedule) -> tuple[Counts, Counts]:
        """Whether the last tile moves back along M, and along N: if every part allows it."""
        along_m: Counts = True
        along_n: Counts = True
        for part in self._all:
            allows_m, allows_n = part.allows_overlap(schedule, self.signature)
            along_m = along_m if allows_m is True else along_m & allows_m
            along_n = along_n if allows_n is True else along_n & allows_n
        return along_m, along_n

    def costs(self, schedule: TileSchedule, k: CostConstants) -> dict[Term, Counts]:
        totals: dict[Term, Counts] = dict.fromkeys(Term, 0.0)
        for part in self._all:
            for term, cost in part.costs(schedule, self.signature, k):
                totals[term] = totals[term] + cost
        return totals

    def reference(self, problem: Problem, tensors: Tensors) -> Tensors:
        """The operands, with the outputs that torch computes from them. Groups of rows arrange finished outputs."""
        for part in sorted(self._all, key=lambda part: part is self.scheduler and self.scheduler.ragged_m):
            tensors = tensors | part.reference(problem, tensors)
        return tensors
