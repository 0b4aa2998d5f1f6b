"""The short sweeps that the cost model is fitted on: many problems, with a thin sample of each one's configs."""

import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice

from tilewright.kernels.config import Config
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.problem import Problem
from tilewright.results.record import Key
from tilewright.tuner.calibration.problems import calibration_problems, untuned_problems
from tilewright.tuner.measure.methods import RERANK
from tilewright.tuner.tuning.loop import Request
from tilewright.tuner.tuning.sweeps import sweep_request

THINNING = 4  # neighbours in the model's order are mostly one kernel, launched in different ways
TOP_RANKED = 14  # of the shortlist, and as many again of the whole space


def sweep_requests(gpu: Gpu) -> Iterator[Request]:
    for problem in calibration_problems():
        sampled = partial(_is_sampled, problem)
        yield sweep_request(Key(gpu.name, problem), trials=75, at_random=25, leaders=3, final=RERANK, keep=sampled)
    for problem in untuned_problems():
        top_ranked = _top_ranked(problem, gpu)
        yield sweep_request(Key(gpu.name, problem), leaders=3, final=RERANK, keep=top_ranked.__contains__)


def _top_ranked(problem: Problem, gpu: Gpu) -> set[Config]:
    """What dispatch might pick. The model's optimism costs most there, and a thin sample seldom holds it."""
    shortlist = FAMILY.shortlist(problem, gpu)
    places = FAMILY.predict_us(shortlist, problem, gpu).argsort()[:TOP_RANKED]
    others = (config for config, _ in FAMILY.ranked(problem, gpu) if _is_sampled(problem, config))
    return {*(shortlist[place] for place in places), *islice(others, TOP_RANKED)}


def _is_sampled(problem: Problem, config: Config) -> bool:
    return zlib.crc32(f"{problem} {config}".encode()) % THINNING == 0
