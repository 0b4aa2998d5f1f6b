"""What races beside our configs: torch, other peers, and our own kernel with a feature off."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.family import best_family, why_illegal
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import Problem
from tilewright.operators import dispatch, settings
from tilewright.operators.dispatch import Choice, Origin
from tilewright.results.record import Key
from tilewright.tuner.measure.candidates import Candidate, Peer, WithoutEpilogue, WithoutPdl
from tilewright.tuner.measure.peers.cublaslt import takes as cublaslt_takes


@dataclass(frozen=True, slots=True)
class Baselines:
    """torch always races. Each of the others does where it applies."""

    cublaslt: bool = True
    no_pdl: bool = True  # ours again, with dependent launch off
    plain: bool = True  # for fused work, our own product without the epilogue
    compiled: bool = False  # for work with an epilogue, torch.compile, which takes seconds a problem

    def candidates(self, key: Key, gpu: Gpu, configs: Sequence[Config]) -> list[Candidate]:
        candidates: list[Candidate] = [*configs, Peer.TORCH]
        if self.no_pdl and gpu.capability >= 90:
            candidates += map(WithoutPdl, configs)
        if self.cublaslt and cublaslt_takes(key.problem):
            candidates.append(Peer.CUBLASLT)
        if self.compiled and key.problem.epilogue != IDENTITY:
            candidates.append(Peer.COMPILED)
        if self.plain and configs and (plain := plain_problem(key.problem)) and best_family(plain, gpu):
            candidates += _plain_candidates(replace(key, problem=plain), gpu, configs[0])
        return candidates


ALL_BASELINES = Baselines()
TORCH_ALONE = Baselines(cublaslt=False, no_pdl=False, plain=False)


def plain_problem(problem: Problem) -> Problem | None:
    """The product inside fused work. An 8-bit product has none: its epilogue is its scales."""
    if problem.epilogue == IDENTITY or problem.dtype.bytes == 1:
        return None
    return replace(problem, n=problem.n * problem.planes, epilogue=IDENTITY)


def _plain_candidates(key: Key, gpu: Gpu, fused: Config) -> list[WithoutEpilogue]:
    """An untuned choice would be too easy to keep up with, so then the fused kernel's config runs plain as well."""
    choice = next(choices(key, gpu, fallback=False))
    is_tuned = choice.origin in (Origin.TUNED, Origin.SHIPPED)
    configs = [choice.config] if is_tuned or why_illegal(fused, key.problem, gpu) else [choice.config, fused]
    return [WithoutEpilogue(config, key.problem) for config in dict.fromkeys(configs) if config]


def choices(key: Key, gpu: Gpu, *, fallback: bool) -> Iterator[Choice]:
    options = replace(settings.current(), fallback=fallback, batch_invariant=key.batch_invariant, sm_limit=key.sm_limit)
    return dispatch.choices(key.problem, gpu, options)
