"""The products of seeded random layers of experts, which the cost model of groups is fitted on."""

import random
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Problem
from tilewright.operators.moe.gate import ClampedSwiglu
from tilewright.tuner.bench.moe.cases import MODELS, WIDE, Layer
from tilewright.tuner.calibration.problems import log_uniform
from tilewright.tuner.workloads.models.experts import problems_of
from tilewright.tuner.workloads.models.layer import Gate
from tilewright.tuner.workloads.models.layer import Layer as Weight

HIDDEN, INNER, EXPERTS = (1024, 7168, 64), (384, 12288, 64), (8, 256, 8)  # the least, the most and the step
TOP = 2
MOST_WEIGHTS, MOST_FLOPS = 5e8, 9e11  # of the first product
SERVED_ROWS, TRAINED_ROWS = (0.03, 2000, 32), (100, 3000, 16)  # ladders of an expert's mean rows
CLAMPED_EVERY = 4  # layers
_JUDGED = {(layer.hidden, layer.inner) for layer in (*MODELS, WIDE)}


def grouped_problems() -> list[Problem]:
    rng, problems = random.Random(9), []
    for trains, ladder in ((True, TRAINED_ROWS), (False, SERVED_ROWS)):
        for place, rows in enumerate(np.geomspace(*ladder), 1):
            layer = _random_layer(rng, rows, place % CLAMPED_EVERY == 0)
            problems += (products := _products(layer, round(rows * layer.experts / TOP), trains))
            # As a layer poses them whose products are wide enough to gather into a copy
            problems += [replace(it, gather="") for it in products if it.epilogue.outputs > 1 or it is products[-1]]
    return list(dict.fromkeys(problems))


def _random_layer(rng: random.Random, rows: float, is_clamped: bool) -> Layer:
    while True:
        hidden, inner, experts = [log_uniform(rng, *span) for span in (HIDDEN, INNER, EXPERTS)]
        weights = 2 * experts * hidden * inner
        is_brief = weights <= MOST_WEIGHTS and 2 * rows * weights <= MOST_FLOPS
        if is_brief and rows * experts >= TOP and (hidden, inner) not in _JUDGED:
            return Layer("", hidden, inner, experts, TOP, is_clamped)


def _products(layer: Layer, tokens: int, trains: bool) -> list[Problem]:
    """Of the weights. Those of the biases' gradients are narrower, and left out."""
    is_clamped = layer.is_clamped
    gate = Gate(ClampedSwiglu() if is_clamped else "silu", interleaved=is_clamped, biased=is_clamped)
    weight = partial(Weight, k_major=not is_clamped, experts=layer.experts, experts_per_token=layer.top, gate=gate)
    gate_up, down = weight("gate_up", 2 * layer.inner, layer.hidden), weight("down", layer.hidden, layer.inner)
    posed = problems_of(gate_up, down, tokens, DType.BF16, trains)
    return [problem for _, problem in posed if problem.n >= min(layer.hidden, layer.inner)]
