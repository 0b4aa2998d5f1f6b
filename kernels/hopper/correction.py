"""What the estimate misses, such as how launches overlap: a small network whose weights are in `correction.json`."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tilewright.kernels.hopper import cost
from tilewright.kernels.hopper.cost import Estimate
from tilewright.kernels.hopper.work import L2_KEPT_MB, Work

CORRECTION_FILE = Path(__file__).with_name("correction.json")
REACH = 0.3  # in log time. On work unlike any that it was fitted on, it can do no more harm than this
_TYPICAL_RATE, _TYPICAL_US = 3.0, 30.0  # only to bring features near 1


@dataclass(frozen=True, slots=True)
class Network:
    """One hidden layer. The last row of each holds its biases."""

    hidden: np.ndarray
    output: np.ndarray

    def factors(self, estimate: Estimate) -> np.ndarray:
        # einsum does without BLAS, whose threads take longer to wake than this takes.
        units = np.maximum(np.einsum("fc,fu->uc", features(estimate), self.hidden[:-1]) + self.hidden[-1:].T, 0)
        return np.exp(REACH * np.tanh(np.einsum("uc,u->c", units, self.output[:-1]) + self.output[-1]))


@cache
def fitted() -> Network:
    layers = json.loads(CORRECTION_FILE.read_text(encoding="utf-8"))
    return Network(**{name: np.array(weights) for name, weights in layers.items()})


def predict_us(work: Work) -> np.ndarray:
    estimate = Estimate(work, cost.fitted())
    return estimate.total_us * fitted().factors(estimate)


def features(it: Estimate) -> np.ndarray:
    """A row for each feature and a column for each config. All are shares or switches, so that no size is new."""
    w, c, d = it.work, it.work.c, it.work.division
    step_limits_ns = it.tensor_ns, it.smem_ns, it.ingest_ns, it.issue_ns, it.latency_ns
    times_us = [it.start_us, w.tiles * it.store_us, it.reduction_us, it.dram_us, it.gpc_us, it.edge_us]
    times_us += [w.steps * limit_ns / 1e3 for limit_ns in step_limits_ns]
    times_us += [mb / _TYPICAL_RATE for mb in (w.l2_mb / 3, w.written_mb, w.shared_mb)]
    cached_share = np.full(len(w.ctas), L2_KEPT_MB / (L2_KEPT_MB + w.a_mb + w.b_mb))
    return np.array(
        [
            *(time_us / it.total_us for time_us in times_us),
            *(w.busy_share, w.ctas_per_sm, w.next_kernel_fits, c.ctas_per_sm, c.late_signal),
            *(w.prefetched_steps / c.stages, w.streamed_share, w.skewed_share),
            *np.log2([c.cluster_m, c.cluster_n, c.cluster_k, w.band_rows]),
            w.gpc_mb / w.l2_mb,
            *(c.swap, c.pingpong, c.consumers, c.direct_store, c.tile_n % 32 > 0),
            *(1 / count for count in (c.stages, w.instructions_deep, w.tiles, d.tiles_m, d.tiles_n, d.slices)),
            *(c.stages / (c.stages + w.steps), w.prefetched_steps / w.steps, c.tile_m % 16 > 0),
            *(d.tiles / (w.tiles * d.clusters), w.problem.m / (d.tiles_m * c.tile_m * c.cluster_m)),
            *(_TYPICAL_US / (_TYPICAL_US + it.total_us), cached_share),
        ]
    )
