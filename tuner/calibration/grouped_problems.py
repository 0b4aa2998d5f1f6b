"""The products of seeded random layers of experts, which the cost model of groups is fitted on."""

import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tilewright.kernels.problem import Problem
from tilewright.operators import counters
from tilewright.operators.moe.api import moe
from tilewright.operators.moe.gate import ClampedSwiglu
from tilewright.tuner.bench.moe.cases import MODELS, WIDE, Layer
from tilewright.tuner.calibration.problems import log_uniform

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
    def blank(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=trains)

    sides = (2 * layer.inner, layer.hidden), (layer.hidden, layer.inner)
    weights = [blank(layer.experts, k, n).mT if layer.is_clamped else blank(layer.experts, n, k) for n, k in sides]
    how: dict[str, Any] = {}
    if layer.is_clamped:
        how = {"activation": ClampedSwiglu(), "interleaved": True}
        how |= {"gate_up_bias": blank(layer.experts, 2 * layer.inner).detach()}
        how |= {"down_bias": blank(layer.experts, layer.hidden).detach()}
    scores, seen = blank(tokens, layer.top), list[Problem]()
    with counters.observing(seen.append), torch.enable_grad():
        y = moe(blank(tokens, layer.hidden), weights[0], weights[1], scores.long(), scores, **how)
        if trains:
            y.backward(y)
    return seen
