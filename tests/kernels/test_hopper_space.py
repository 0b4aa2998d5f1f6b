"""The Hopper family's rules and space, and the cover of a problem by a config's tiles, threads and k-tiles."""

import random
from dataclasses import replace

import numpy as np
import pytest
from harness import sample

from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.gpu import H100, H200
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.operands import typical_placement
from tilewright.kernels.params import PARTITION, fast_divmod
from tilewright.kernels.problem import Grouping, Precision, Problem
from tilewright.layouts import size
from tilewright.tuner.workloads.fusions import with_fusion

SQUARE = Problem.of(4096, 4096, 4096)
USUAL = HopperConfig(128, 256, 64, 4, consumers=2)


def on_every_sm(kernel):
    return H100.sm_count - H100.sm_count % kernel.cluster


def test_the_space_holds_thousands_of_configs_and_every_schedule():
    configs = FAMILY.configs(Problem.of(1300, 4096, 4096), H100)
    assert len(configs) > 2000
    for knob in ("swap", "pingpong", "stream_k"):
        assert {bool(getattr(config, knob)) for config in configs} == {False, True}
    assert {config.consumers for config in configs} == {1, 2, 3}
    assert {config.cluster_m * config.cluster_n for config in configs} == {1, 2, 4}


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_call_of_seconds_has_a_predicted_time(dtype):
    problem = Problem.of(2**17, 2**17, 2**17, dtype)
    times_s = FAMILY.predict_us(FAMILY.shortlist(problem, H100), problem, H100) / 1e6
    assert np.isfinite(times_s).all() and 4 < times_s.min() < 60


def test_the_space_fits_an_odd_m_and_splits_a_long_k():
    assert any(config.swap and config.tile_m == 104 for config in FAMILY.configs(Problem.of(200, 6144, 4096), H100))
    configs = FAMILY.configs(Problem.of(256, 256, 32768), H100)
    assert any(config.cluster_k == 8 for config in configs) and any(config.slices > 8 for config in configs)


@pytest.mark.parametrize("types", [{}, {"dtype": "e4m3", "block_scaled": True}], ids=str)
def test_large_groups_get_a_band_of_a_that_l2_keeps(types):
    """With the whole group as one band, the bf16 product was measured to take 1.8 times as long."""
    problem = Problem.of(8 * 4096, 4096, 7168, batch=8, grouping=Grouping.M, **types)
    assert {config.band for config in FAMILY.configs(problem, H100)} == {512, 1024, 2048, 4096}
    configs = FAMILY.shortlist(problem, H100)
    untuned = configs[FAMILY.predict_us(configs, problem, H100).argmin()]
    assert problem.dtype.size_bytes(untuned.band * problem.k) < 24e6
    if not types:
        short_us, whole_us = FAMILY.predict_us([replace(untuned, band=band) for band in (1024, 4096)], problem, H100)
        assert whole_us > 1.4 * short_us


def test_a_fused_product_that_meets_the_power_cap_multicasts():
    gelu = Program.parse("row:bf16;add acc0 in0,gelu t0;t1")
    for m, all_multicast in [(512, False), (8192, True)]:
        configs = FAMILY.shortlist(Problem.of(m, 16384, 4096, epilogue=gelu), H100)
        assert all(config.cluster_m * config.cluster_n > 1 for config in configs) == all_multicast
        assert not all(config.splits_k for config in configs)


@pytest.mark.parametrize("shape", [(7, 1000, 4104), (200, 6144, 4096), (1301, 4104, 1096)], ids=str)
def test_sampled_configs_give_each_element_one_thread_and_each_k_tile_one_cluster(shape, level):
    problem = Problem.of(*shape)
    for config in sample(FAMILY, problem, H100, level.pick(6, 60, 600)):
        owners = FAMILY.tiling(config, problem, H100).accumulator
        places = np.zeros(1, int)
        for extent, stride in owners.leaves:
            places = np.add.outer(stride * np.arange(extent), places).ravel()
        assert size(owners) == config.tile_m * config.tile_n and (np.sort(places) == np.arange(size(owners))).all()

        it = select(problem).scheduler.schedule(
            config, problem, H100, on_every_sm(FAMILY.kernels(config, problem, H100)[0])
        )
        for tiles, side, extent in (
            (it.tiles_m, config.tile_m * config.cluster_m, problem.m),
            (it.tiles_n, config.tile_n * config.cluster_n, problem.n),
            (it.k_tiles, config.tile_k, problem.k),
        ):
            assert (tiles - 1) * side < extent <= tiles * side
        assert_no_part_is_empty(it.k_tiles, it.slices * config.cluster_k)
        if it.whole_tiles < it.tiles:
            assert_no_part_is_empty(it.streamed_tiles * it.k_tiles, it.streaming_clusters)
            assert it.streaming_clusters <= it.clusters


def assert_no_part_is_empty(k_tiles, parts):
    shortest, longer_parts = PARTITION.fields((k_tiles, parts))
    assert shortest > 0 and shortest * parts + longer_parts == k_tiles


def test_a_prepared_division_is_exact():
    rng = random.Random(0)
    for value in [1, 2, 3, 7, 132, 2**31 - 1, *(rng.randrange(1, 2 ** rng.randrange(2, 31)) for _ in range(200))]:
        _, multiplier, shift = fast_divmod(value)
        for x in (0, value - 1, value, 2**31 - 1, rng.randrange(2**31)):
            assert ((x * (multiplier % 2**32) >> 32) + x) % 2**32 >> shift == x // value


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"stages": 5}, "shared memory"),
        ({"tile_m": 256}, "registers"),
        ({"tile_m": 100}, "no tile has these sides"),
        ({"tile_k": 48}, "bytes deep"),
        ({"cluster_m": 4, "cluster_n": 4}, "at most 8"),
        ({"cluster_k": 2, "cluster_m": 2}, "neither multicasts"),
        ({"pingpong": True, "stream_k": 2}, "ping-pong"),
        ({"slices": 65}, "fewer k-tiles than parts"),
        ({"slices": 2, "stream_k": 2}, "either streamed or sliced"),
        ({"consumers": 4}, "too many warpgroups"),
        ({"band": 0}, "out of range"),
        ({"cluster_k": -1}, "out of range"),
    ],
    ids=str,
)
def test_an_illegal_config_gets_its_reason(change, reason):
    assert FAMILY.why_illegal(USUAL, SQUARE, H100) is None
    assert reason in FAMILY.why_illegal(replace(USUAL, **change), SQUARE, H100)


@pytest.mark.parametrize(
    "problem",
    [
        Problem.of(1, 1, 1),
        Problem.of(33, 40, 24, "fp16", "m", "n", out_dtype="fp32"),
        Problem.of(33, 40, 24, "fp32", precision=Precision.TF32),
        Problem.of(33, 48, 32, "int8"),
        Problem.of(33, 48, 32, "e4m3", out_dtype="e4m3", block_scaled=True),
        Problem.of(33, 48, 32, "e4m3", batch=3, grouping=Grouping.M),
        with_fusion(Problem.of(33, 48, 32, "e4m3"), "gated_silu"),
        with_fusion(Problem.of(33, 48, 32, "bf16", "m", "n"), "gated_gelu"),
    ],
    ids=str,
)
def test_every_signature_has_a_shortlist_that_can_keep_k_whole(problem):
    configs = FAMILY.shortlist(problem, H100)
    assert any(not config.splits_k for config in configs)
    assert not any(FAMILY.why_illegal(config, problem.with_m(9999), H100) for config in configs)
    assert np.isfinite(FAMILY.predict_us(configs, problem, H100)).all()


@pytest.mark.parametrize("knobs", [{}, {"stream_k": 8}, {"slices": 64}], ids=str)
def test_the_workspace_is_bounded_whatever_m_is(knobs):
    config, tile_bytes = replace(USUAL, **knobs), 4 * USUAL.tile_m * USUAL.tile_n
    for m in (1, 300, 4096, 10**6):
        problem = SQUARE.with_m(m)
        plan = FAMILY.plan(config, problem, H100, typical_placement(problem), on_every_sm)
        assert plan.workspace_bytes <= (2 * H100.sm_count * tile_bytes if knobs else 0)


@pytest.mark.parametrize(("gpu", "m", "short"), [(H200, 16, 1), (H200, 128, 0), (H100, 16, 0)])
def test_only_an_h200_streams_a_weight_in_short_fetches_and_only_for_few_rows(gpu, m, short):
    problem, config = Problem.of(m, 4096, 4096, "bf16"), HopperConfig(64, 64, 64, 4)
    (launch,) = FAMILY.plan(config, problem, gpu, typical_placement(problem), lambda kernel: gpu.sm_count).launches
    assert [it.address.slot for it in launch.fields if getattr(it, "short_fetches", False)] == ["b"] * short
