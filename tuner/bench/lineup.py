"""Who races our kernels, and how a race's standings become a benchmark's row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.family import best_family, why_illegal
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import Problem
from tilewright.operators import dispatch, settings
from tilewright.operators.choice import Choice, Origin
from tilewright.results.record import Key
from tilewright.results.runs import Measurement
from tilewright.tuner.measure.cublaslt import takes as cublaslt_takes
from tilewright.tuner.measure.methods import Elsewhere, Entrant, Peer, Standings, WithoutPdl
from tilewright.tuner.workloads import Entry

PLAIN = "plain GEMM"


@dataclass(frozen=True, slots=True)
class Lineup:
    """torch always races. Each of the others does where it applies."""

    cublaslt: bool = True
    no_pdl: bool = True  # ours again, with dependent launch off
    plain: bool = True  # for fused work, our own product without the epilogue
    compiled: bool = False  # for work with an epilogue, torch.compile, which takes seconds a problem

    def entrants(self, key: Key, gpu: Gpu, configs: Sequence[Config]) -> list[Entrant]:
        entrants: list[Entrant] = [*configs, Peer.TORCH]
        if self.no_pdl and gpu.capability >= 90:
            entrants += map(WithoutPdl, configs)
        if self.cublaslt and cublaslt_takes(key.problem):
            entrants.append(Peer.CUBLASLT)
        if self.compiled and key.problem.epilogue != IDENTITY:
            entrants.append(Peer.COMPILED)
        if self.plain and configs and (plain := plain_problem(key.problem)) and best_family(plain, gpu):
            entrants += _plain_entrants(replace(key, problem=plain), gpu, configs[0])
        return entrants


USUAL_LINEUP = Lineup()
TORCH_ALONE = Lineup(cublaslt=False, no_pdl=False, plain=False)


def plain_problem(problem: Problem) -> Problem | None:
    """The product inside fused work. An 8-bit product has none: its epilogue is its scales."""
    if problem.epilogue == IDENTITY or problem.dtype.bytes == 1:
        return None
    return replace(problem, n=problem.n * problem.planes, epilogue=IDENTITY)


def _plain_entrants(key: Key, gpu: Gpu, fused: Config) -> list[Elsewhere]:
    """An untuned choice would be too easy to keep up with, so then the fused kernel's config runs plain as well."""
    choice = next(choices(key, gpu, fallback=False))
    is_tuned = choice.origin in (Origin.TUNED, Origin.SHIPPED)
    configs = [choice.config] if is_tuned or why_illegal(fused, key.problem, gpu) else [choice.config, fused]
    return [Elsewhere(config, key.problem) for config in dict.fromkeys(configs) if config]


def choices(key: Key, gpu: Gpu, *, fallback: bool) -> Iterator[Choice]:
    options = replace(settings.current(), fallback=fallback, batch_invariant=key.batch_invariant, sm_limit=key.sm_limit)
    return dispatch.choices(key.problem, gpu, options)


@dataclass(frozen=True, slots=True)
class Contest:
    """One problem's race, read in two ways."""

    own: Measurement  # of our kernel, as with `fallback=False`
    dispatched: Measurement  # of what a call runs by default, which may be torch
    absent: dict[Peer, str]  # why a peer that was entered has no time

    @classmethod
    def of(
        cls, entry: Entry, key: Key, gpu: Gpu, config: Config | None, standings: Standings, reason: str = ""
    ) -> Self:
        """`reason` says why there is no config."""
        timings, torch = standings.timings, standings.timings.get(Peer.TORCH)
        ours = timings.get(config) if config else None
        plain_us = min((it.time_us for entrant, it in timings.items() if isinstance(entrant, Elsewhere)), default=None)
        others_us = {PLAIN: plain_us, Peer.COMPILED.value: standings.time_us(Peer.COMPILED)}
        offers = choices(key, gpu, fallback=False) if config else ()
        origin = next((offer.origin for offer in offers if offer.config == config), Origin.PINNED)
        own = Measurement(
            entry.problem,
            entry.group,
            entry.count,
            time_us=ours.time_us if ours else None,
            no_pdl_us=standings.time_us(WithoutPdl(config)) if config else None,
            torch_us=torch.time_us if torch else None,
            cublaslt_us=standings.time_us(Peer.CUBLASLT),
            others_us={name: time_us for name, time_us in others_us.items() if time_us},
            noise=max((it.noise for it in (ours, torch) if it), default=0.0),
            error=ours.error if ours else None,
            torch_error=torch.error if torch else None,
            config=config,
            origin=(origin if config else Origin.FALLBACK).value,
            unsupported=None if ours else standings.failures.get(config, reason) if config else reason,
        )
        absent = {peer: why for peer, why in standings.failures.items() if isinstance(peer, Peer)}
        if not torch or (config and next(choices(key, gpu, fallback=True)).config):
            return cls(own, own, absent)
        on_torch = replace(own, time_us=torch.time_us, error=torch.error, no_pdl_us=None, config=None, unsupported=None)
        return cls(own, on_torch, absent)
