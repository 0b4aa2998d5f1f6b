"""The Hopper family: TMA loads, wgmma, and warpgroups that each have one job."""

from collections.abc import Sequence

import numpy as np

from tilewright.kernels.config import FamilyName
from tilewright.kernels.family import Family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper import correction, launch, rules, shortlist, space
from tilewright.kernels.hopper.blueprint import blueprint_of
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.kind import kind_of
from tilewright.kernels.hopper.table import Table
from tilewright.kernels.hopper.work import Work
from tilewright.kernels.operands import Placement
from tilewright.kernels.plan import Kernel, Plan, Residency
from tilewright.kernels.problem import Problem
from tilewright.layouts.tiling import Tiling


class Hopper(Family[HopperConfig]):
    name = FamilyName.HOPPER
    config_type = HopperConfig

    def why_unsupported(self, problem: Problem, gpu: Gpu) -> str | None:
        return rules.why_unsupported(problem, gpu)

    def why_illegal(self, config: HopperConfig, problem: Problem, gpu: Gpu) -> str | None:
        return rules.why_illegal(config, problem, gpu)

    def configs(self, problem: Problem, gpu: Gpu) -> Sequence[HopperConfig]:
        return space.search_space(problem, gpu)

    def shortlist(self, problem: Problem, gpu: Gpu) -> Sequence[HopperConfig]:
        return shortlist.shortlist(problem, gpu)

    def predict_us(self, configs: Sequence[HopperConfig], problem: Problem, gpu: Gpu) -> np.ndarray:
        return correction.predict_us(Work(Table.of(configs, kind_of(problem)), problem, gpu))

    def tiling(self, config: HopperConfig, problem: Problem, gpu: Gpu) -> Tiling:
        return blueprint_of(config.compiled(), kind_of(problem), gpu).tiling

    def kernels(self, config: HopperConfig, problem: Problem, gpu: Gpu) -> tuple[Kernel, ...]:
        return launch.kernels(config, problem, gpu)

    def plan(
        self,
        config: HopperConfig,
        problem: Problem,
        gpu: Gpu,
        placement: Placement,
        resident: Residency,
        zero_tail: bool = False,
    ) -> Plan:
        return launch.Planner(config, problem, gpu, placement, resident, zero_tail).plan()


FAMILY = Hopper()
