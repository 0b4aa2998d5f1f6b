"""The Hopper family: TMA loads, wgmma, and warpgroups that each have one job."""

from collections.abc import Sequence

import numpy as np

from tilewright.kernels.config import FamilyName
from tilewright.kernels.family import Family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper import correction, rules, shortlist, space
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.hopper.tilings import traits_of
from tilewright.kernels.hopper.traffic import Traffic
from tilewright.kernels.operands import Placement
from tilewright.kernels.plan import Kernel, Plan, Residency
from tilewright.kernels.problem import Problem
from tilewright.kernels.tma.launch import Planner
from tilewright.layouts.tiling import Tiling


class Hopper(Family[HopperConfig]):
    name = FamilyName.HOPPER

    def why_unsupported(self, problem: Problem, gpu: Gpu) -> str | None:
        reason = rules.why_unsupported(problem, gpu)
        if not reason and problem.epilogue.is_heavy and not shortlist.shortlist(problem, gpu):
            return "no tile has the registers for this epilogue, or holds its pairs within a warp"
        return reason

    def why_illegal(self, config: HopperConfig, problem: Problem, gpu: Gpu) -> str | None:
        return rules.why_illegal(config, select(problem), problem.n, problem.k, gpu)

    def configs(self, problem: Problem, gpu: Gpu) -> Sequence[HopperConfig]:
        return space.search_space(problem, gpu)

    def shortlist(self, problem: Problem, gpu: Gpu) -> Sequence[HopperConfig]:
        return shortlist.shortlist(problem, gpu)

    def predict_us(self, configs: Sequence[HopperConfig], problem: Problem, gpu: Gpu) -> np.ndarray:
        return correction.predict_us(Traffic.of(configs, problem, gpu))

    def tiling(self, config: HopperConfig, problem: Problem, gpu: Gpu) -> Tiling:
        return traits_of(config.compiled(), select(problem).signature, gpu).tile.tiling

    def kernels(self, config: HopperConfig, problem: Problem, gpu: Gpu) -> tuple[Kernel, ...]:
        return Planner(config, problem, gpu, select(problem), traits_of).kernels()

    def plan(
        self,
        config: HopperConfig,
        problem: Problem,
        gpu: Gpu,
        placement: Placement,
        resident: Residency,
        zero_tail: bool = False,
    ) -> Plan:
        return Planner(config, problem, gpu, select(problem), traits_of).plan(placement, resident, zero_tail)


FAMILY = Hopper()
