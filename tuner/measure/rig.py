"""One problem on one card: its operands and reference, and the screening and racing of whatever can run it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from tilewright.kernels.config import Config
from tilewright.kernels.operands import typical_placement
from tilewright.kernels.problem import Grouping, Precision, Problem
from tilewright.kernels.runtime.executable import bind
from tilewright.operators import baseline
from tilewright.tuner.measure import cublaslt, inductor
from tilewright.tuner.measure.card import Card
from tilewright.tuner.measure.errors import MeasurementError, one_line
from tilewright.tuner.measure.job import Job
from tilewright.tuner.measure.methods import (
    HEAT,
    RACE,
    SCREEN,
    Elsewhere,
    Entrant,
    Method,
    Peer,
    Standings,
    Timing,
    WithoutPdl,
    rough_us,
)
from tilewright.tuner.measure.operand_sets import OperandSets, poison, set_bytes, sets_wanted
from tilewright.tuner.measure.reference import Reference, reference_bytes
from tilewright.tuner.measure.stopwatch import STALLS_US, Burst, Call, Stopwatch

USABLE_MEMORY = 0.8  # of what is free; the rest is for workspaces, kernels and torch's temporaries
HOPELESS = 2.0  # times the best so far. Such a candidate gets a shorter burst, or none
LONG_CALL_US = 100.0  # the host easily stays ahead of such calls, so brief turns do without a graph
_FIRST_LAUNCH_US = 15.0  # what a kernel may lose to cold instructions
_WORKSPACE_STEP_BYTES = 1 << 20
_PROPOSALS_IN_HEAT = 3


@dataclass(frozen=True, slots=True)
class _Entry:
    """An entrant that has run once, and so is ready to be captured."""

    call: Call
    outputs: Sequence[torch.Tensor] = ()
    first_us: float = 0.0  # roughly what that one call took, if it is known
    capturable: bool = True


class Rig:
    def __init__(self, card: Card, job: Job) -> None:
        problem = job.problem
        self._card, self._job, self._stopwatch = card, job, Stopwatch(card)
        torch.set_float32_matmul_precision("high" if problem.precision is Precision.TF32 else "highest")
        self.sets = OperandSets(problem, _sets_that_fit(problem, card.free_bytes()), card.device)
        self._reference = Reference(problem, self.sets.slots(0))
        self._private_outputs = self.sets.outputs(self.sets.count)
        self._placement = typical_placement(problem)
        self._workspace = torch.empty(0, dtype=torch.uint8, device=card.device)
        self._best_us = math.inf
        self.pace_us = self._floor_us = rough_us(problem)
        with suppress(Exception):  # a race says why torch cannot run
            self.pace_us = self._turn_us(self._enter_torch(), SCREEN.calls(self._floor_us, self.sets.count))

    def screen(self, config: Config) -> float:
        """Checks a config, then gives its microseconds a call from one short burst."""
        entry = self._enter(config)
        calls = self._screening_calls
        if entry.first_us > HOPELESS * self._best_us + _FIRST_LAUNCH_US:
            self._stopwatch.owe_rest(self._best_us)  # the same work, spread thinner, draws less power
            if entry.first_us > SCREEN.burst_us:
                return entry.first_us
            time_us = self._turn_us(entry, math.ceil(calls * self._best_us / entry.first_us))
            if time_us > math.sqrt(HOPELESS) * self._best_us:
                return time_us
        else:
            self._stopwatch.owe_rest(entry.first_us)
        time_us = self._turn_us(entry, calls)
        self._best_us = min(self._best_us, time_us)
        return time_us

    def race(self, entrants: Sequence[Entrant], method: Method = RACE) -> Standings:
        bursts, errors, failures = {}, {}, {}
        rig_of = cache(lambda problem: Rig(self._card, replace(self._job, problem=problem)))
        # Destroying any graph frees the cuBLAS workspace that torch's graph would use, so those are captured last.
        for entrant in sorted(entrants, key=lambda entrant: entrant in (Peer.TORCH, Peer.COMPILED)):
            try:
                rig = rig_of(entrant.problem) if isinstance(entrant, Elsewhere) else self
                bursts[entrant], errors[entrant] = rig._qualify(entrant, method)
                self._stopwatch.owe_rest((bursts[entrant].calls + 1) * self._typical_us)
            except Exception as error:
                if not self._card.is_alive():
                    raise
                failures[entrant] = one_line(error)
        samples_us = self._stopwatch.race(bursts, method)
        return Standings({entrant: Timing.of(samples_us[entrant], errors[entrant]) for entrant in bursts}, failures)

    def _qualify(self, entrant: Entrant, method: Method) -> tuple[Burst, float | None]:
        """The entrant's burst, and the relative error of its result."""
        entry = self._enter(entrant)
        error = None if method.is_brief else self._reference.relative_error(entry.outputs)
        burst = self._burst(entry, method.calls(min(self._typical_us, self._best_us), self.sets.count), method)
        if not isinstance(entrant, Peer):  # some faults show only when launches overlap
            self.sets.poison_outputs(0)
            burst.replay()
            self._reference.check(self.sets.outputs(0))
        return burst, error

    @property
    def _typical_us(self) -> float:
        """What a good kernel should take. torch is a guide, except where it is far from the card's limits."""
        return min(self.pace_us, HOPELESS * self._floor_us)

    @property
    def _screening_calls(self) -> int:
        """The same for every candidate, so that a burst's fixed cost weighs on all alike."""
        return SCREEN.calls(self._typical_us, self.sets.count)

    def _burst(self, entry: _Entry, calls: int, method: Method) -> Burst:
        needs_graph = not method.is_brief or self._typical_us < LONG_CALL_US
        return self._stopwatch.burst(entry.call, calls, self.sets, captured=entry.capturable and needs_graph)

    def _turn_us(self, entry: _Entry, calls: int) -> float:
        return self._stopwatch.turn_us(self._burst(entry, calls, SCREEN), SCREEN)

    def _enter(self, entrant: Entrant) -> _Entry:
        if entrant is Peer.CUBLASLT:
            return self._enter_cublaslt()
        if isinstance(entrant, Peer):
            return self._enter_torch(compiled=entrant is Peer.COMPILED)
        config = entrant if isinstance(entrant, Config) else entrant.config
        return self._enter_config(config, self._job.pdl and not isinstance(entrant, WithoutPdl))

    def _enter_config(self, config: Config, pdl: bool) -> _Entry:
        job, card, sets = self._job, self._card, self.sets
        executable = bind(config, job.problem, self._placement, card.driver, job.cubins, pdl=pdl, sm_limit=job.sm_limit)
        workspaces = [self._poisoned_workspace(executable.workspace_bytes)] if executable.workspace_bytes else []

        def launch(values: tuple[float, ...]) -> None:
            executable(card.stream, *values, *[workspace.data_ptr() for workspace in workspaces])

        sets.poison_outputs(sets.count)
        card.stall(STALLS_US[0])
        card.start()
        launch(sets.private_values)
        card.stop()
        host_was_late = card.has_started()
        self._reference.check(self._private_outputs)
        first_us = 0.0 if host_was_late else card.elapsed_us()
        return _Entry(lambda index: launch(sets.values[index]), self._private_outputs, first_us)

    def _enter_torch(self, compiled: bool = False) -> _Entry:
        problem, sets = self._job.problem, self.sets
        binder = inductor.binder(problem, sets.slots(0)) if compiled else partial(baseline.bound, problem)
        bound = cache(lambda index: binder(sets.slots(index)))
        outputs = bound(0)()
        capturable = problem.grouping is Grouping.NONE or self._card.can_capture(bound(0))
        return _Entry(lambda index: bound(index)(), outputs, capturable=capturable)

    def _enter_cublaslt(self) -> _Entry:
        sets, workspace = self.sets, self._poisoned_workspace(cublaslt.WORKSPACE_BYTES)
        proposals = cublaslt.Proposals(self._job.problem, workspace.data_ptr(), self._card.stream)

        def call(proposal: int, index: int, _kept: object = workspace) -> None:
            proposals.run(proposal, *map(int, sets.values[index]))

        entries = [_Entry(partial(call, proposal)) for proposal in range(proposals.count)]
        times_us = {}
        for entry in entries:
            with suppress(MeasurementError):  # it may refuse what it proposed
                entry.call(0)
                times_us[entry] = self._turn_us(entry, self._screening_calls)
        if not times_us:
            raise MeasurementError("cuBLASLt proposed no kernel that runs.")
        leaders = sorted(times_us, key=times_us.__getitem__)[:_PROPOSALS_IN_HEAT]
        calls = HEAT.calls(times_us[leaders[0]], sets.count)
        samples_us = self._stopwatch.race({entry: self._burst(entry, calls, HEAT) for entry in leaders}, HEAT)
        best = min(leaders, key=lambda entry: Timing.of(samples_us[entry]).time_us)
        sets.poison_outputs(0)
        best.call(0)
        return _Entry(best.call, sets.outputs(0))

    def _poisoned_workspace(self, least_bytes: int) -> torch.Tensor:
        """An earlier candidate's partial sums must not stand in for ones that this one never wrote."""
        size = math.ceil(least_bytes / _WORKSPACE_STEP_BYTES) * _WORKSPACE_STEP_BYTES
        if len(self._workspace) < size:
            self._workspace = torch.empty(size, dtype=torch.uint8, device=self._card.device)
        workspace = self._workspace[:size]
        poison(workspace)
        return workspace


def _sets_that_fit(problem: Problem, free_bytes: int) -> int:
    each_bytes, fixed_bytes = 2 * set_bytes(problem), reference_bytes(problem)  # torch holds outputs of its own
    fitting = int((USABLE_MEMORY * free_bytes - fixed_bytes) // each_bytes)
    if fitting < 1:
        needed_bytes = (fixed_bytes + each_bytes) / USABLE_MEMORY
        raise MeasurementError(
            f"Measuring it takes {needed_bytes / 1e6:,.0f} MB of GPU memory, but {free_bytes / 1e6:,.0f} MB are free."
        )
    return min(fitting, sets_wanted(problem))
