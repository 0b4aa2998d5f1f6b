"""Which kernel a problem gets, on an H100 that need not be there."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from harness import CUBINS

import tilewright.operators as ops
from tilewright.kernels.family import best_family, family
from tilewright.kernels.gpu import H100, H200, Gpu
from tilewright.kernels.problem import Grouping, Problem
from tilewright.operators import dispatch, settings
from tilewright.results.home import Home
from tilewright.results.record import Key, Record
from tilewright.tuner.workloads.fusions import with_fusion

PROBLEM = Problem.of(256, 1024, 2048)


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "SHIPPED", Home.at(tmp_path))
    return dispatch.SHIPPED.store


@pytest.fixture
def tuned(shipped):
    return settings.home().store


@pytest.fixture(scope="module")
def ranked():
    return [config for config, _ in best_family(PROBLEM, H100).ranked(PROBLEM, H100)]


def record(config, m=PROBLEM.m, torch_us=20.0, **rest):
    return Record(Key(H100.name, PROBLEM.with_m(m)), config, 10.0, torch_us, **rest)


def chosen(problem=PROBLEM, gpu=H100, config=None):
    choice = dispatch.choose(problem, gpu, config=config)
    return choice.origin, choice.config


def test_each_origin_gives_way_to_the_one_before(shipped, tuned, ranked):
    assert chosen()[0] == "model"
    shipped.add(record(ranked[0], m=200))
    assert chosen() == ("nearest", ranked[0])
    shipped.add(record(ranked[1]))
    assert chosen() == ("shipped", ranked[1])
    tuned.add(record(ranked[2]))
    assert chosen() == ("tuned", ranked[2])
    assert chosen(config=ranked[3]) == ("pinned", ranked[3])


@pytest.mark.parametrize("forbidding", [{"fallback": False}, {"batch_invariant": True}])
def test_torch_runs_where_it_won_unless_an_option_forbids_it(tuned, ranked, forbidding):
    config = next(config for config in ranked if not config.splits_k)
    tuned.add(record(config, torch_us=9.0))
    choice = dispatch.choose(PROBLEM, H100)
    assert (choice.family, choice.origin) == ("torch", "tuned")
    assert "10.0 us, and torch took 9.0 us" in choice.reason
    with ops.options(**forbidding):
        assert chosen() == ("tuned", config)


def test_between_two_winners_the_cost_model_picks(tuned, ranked):
    tuned.add(record(ranked[-1], m=250), record(ranked[0], m=512))
    assert chosen() == ("nearest", ranked[0])


def test_torch_runs_between_two_of_its_wins_but_not_beside_one_of_ours(tuned, ranked):
    tuned.add(record(ranked[0], 128, torch_us=9.0), record(ranked[0], 250, torch_us=9.0), record(ranked[0], 300))
    assert chosen(PROBLEM.with_m(180)) == ("nearest", None)
    assert chosen(PROBLEM.with_m(256)) == ("nearest", ranked[0])


def test_a_far_or_unpromising_neighbour_is_ignored(tuned, ranked):
    tuned.add(record(ranked[0], m=8), record(ranked[-1], m=255))
    assert chosen()[0] == "model"


def test_winners_on_both_sides_are_ignored_if_neither_is_promising(tuned, ranked):
    tuned.add(record(ranked[-2], m=128), record(ranked[-1], m=512))
    assert chosen()[0] == "model"


def test_records_of_another_card_or_of_a_replay_are_ignored(tuned, ranked):
    tuned.add(record(ranked[0], replayed=True), Record(Key("Another", PROBLEM), ranked[0], 1.0, 2.0))
    assert chosen()[0] == "model"


H100_PCIE = Gpu("NVIDIA H100 PCIe", 90, 114, H100.smem_per_sm_bytes, clock_mhz=1755, dram_tb_s=2.04)
H20 = Gpu("NVIDIA H20", 90, 78, H100.smem_per_sm_bytes, l2_bytes=60 << 20, dram_tb_s=4.02)
GH200 = replace(H200, name="NVIDIA GH200 144G HBM3e", dram_tb_s=4.9)
MIG = Gpu(f"{H200.name} MIG 1g.18gb", 90, 16, H100.smem_per_sm_bytes, l2_bytes=15 << 19, dram_tb_s=0.6)
OTHER_CARDS = pytest.mark.parametrize("gpu", [H200, H100_PCIE, H20, GH200, MIG, H100.part(40)], ids=lambda it: it.name)


def test_a_card_s_rates_are_near_its_datasheet_s():
    assert [gpu.rates.tflops["16-bit"] for gpu in (H100_PCIE, H20, H200)] == pytest.approx([756, 148, 989], rel=0.02)


def test_a_card_with_no_winners_starts_from_its_nearest_relative_s(shipped, tuned):
    first, second, third = (config for config, _ in family("hopper").ranked(PROBLEM, GH200)[:3])
    ops.GlobalOptions().fallback = False
    shipped.add(record(first))
    assert chosen(gpu=GH200) == chosen(PROBLEM.with_m(250), GH200) == ("relative", first)
    assert first in dispatch.candidates(PROBLEM.with_m(1), GH200, settings.current())
    shipped.add(Record(Key(H200.name, PROBLEM), second, 10.0, 20.0))
    assert chosen(gpu=GH200) == ("relative", second)
    tuned.add(Record(Key(GH200.name, PROBLEM.with_m(250)), third, 10.0, 20.0))
    assert chosen(gpu=GH200) == ("nearest", third)
    assert [it.relatives()[0] for it in (H100_PCIE, MIG, H20.part(8))] == [H100.name, H200.name, H20.name]


def test_a_relative_s_winner_that_does_not_suit_the_card_is_passed_over(shipped):
    problem = Problem.of(2048, 1536, 2048)
    fills_an_h100 = replace(family("hopper").ranked(problem, H100)[0][0], tile_m=128, tile_n=192)
    shipped.add(Record(Key(H100.name, problem), fills_an_h100, 10.0, 20.0))
    assert shipped.find(Key(H100.name, problem), H100_PCIE)
    assert chosen(problem, H100_PCIE)[0] == "model"


def test_torch_s_win_on_a_relative_counts_unless_we_expect_to_win_clearly_here(shipped):
    problem = Problem.of(128, 3584, 8192)
    shipped.add(Record(Key(H200.name, problem), family("hopper").ranked(problem, H200)[0][0], 10.0, 9.9))
    assert chosen(problem, GH200) == ("relative", None)
    assert chosen(problem, H20)[1] is not None


def test_a_part_of_a_card_gets_no_cluster_that_it_cannot_launch(shipped):
    gpu, problem = replace(H100.part(8), cluster_sms=(8, 8, 0, 0, 0, 0, 0, 0)), Problem.of(2, 128, 4096)
    choices = dispatch.choices(problem, gpu, replace(settings.current(), fallback=False))
    assert max(choice.config.least_ctas for choice in choices) <= 2


@pytest.mark.parametrize(
    ("name", "sms"),
    [
        ("H100 PCIe", 114),
        ("H800 PCIe", 114),
        ("H100 NVL", 132),
        ("GH200 480GB", 132),
        ("H20-3e", 78),
        ("H200 MIG 1g.18gb", 16),
        ("A100", 16),
    ],
)
def test_a_share_of_a_card_is_told_from_the_whole_by_its_name(name, sms):
    assert replace(H100, name=f"NVIDIA {name}", sm_count=16).whole_sm_count == sms


def test_untuned_fp32_stays_torch_s_on_a_card_with_slow_fp64(shipped):
    problem = Problem.of(4096, 3072, 2048, "fp32")
    assert chosen(problem)[1] and not chosen(problem, replace(H100, name="NVIDIA H800"))[1]


@OTHER_CARDS
def test_every_hopper_card_runs_our_kernels_on_most_shapes_and_expects_no_more_than_its_peaks(shipped, gpu):
    problems = [Problem.of(m, n, 3072) for m in (1, 24, 200, 1000, 6000) for n in (2048, 5120)]
    choices = [choice for problem in problems if (choice := dispatch.choose(problem, gpu)).config]
    assert len(choices) >= 6
    for choice in choices:
        (time_us,) = family(choice.family).predict_us([choice.config], choice.problem, gpu)
        assert 0.85 < time_us / (least_us := rough_floor_us(choice.problem, gpu)) < 1.8 + 5 / least_us


def rough_floor_us(problem, gpu):
    moved_bytes = 2 * (problem.m + problem.n) * problem.k
    return max(problem.flops / gpu.rates.flops_per_us(problem), moved_bytes / gpu.rates.bytes_per_us)


def test_a_record_of_other_kernels_serves_while_its_config_is_legal(tuned, ranked):
    tuned.add(record(replace(ranked[0], stages=99), fingerprint="old"))
    assert chosen()[0] == "model"
    tuned.add(record(ranked[0], fingerprint="old"))
    assert chosen() == ("tuned", ranked[0])


def test_batch_invariance_passes_over_splits_of_k_and_other_families(tuned, ranked):
    splitting = next(config for config in ranked if config.splits_k)
    tuned.add(record(splitting), record(family("portable").shortlist(PROBLEM, H100)[0], m=300))
    with ops.options(batch_invariant=True):
        for m in (1, 17, 256, 280, 300, 8192):
            config = chosen(PROBLEM.with_m(m))[1]
            assert (config.family, config.splits_k) == ("hopper", False)
        with pytest.raises(ops.ConfigError, match="splits K"):
            chosen(config=splitting)


def test_an_sm_limit_has_its_own_records_and_never_runs_torch_which_would_ignore_it(tuned, ranked):
    tuned.add(record(ranked[0], torch_us=9.0))
    with ops.options(sm_limit=64):
        origin, config = chosen()
        assert (origin, config.family) == ("model", "hopper")
        tuned.add(Record(settings.key_of(PROBLEM, H100), ranked[1], 10.0, 9.0))
        assert chosen() == ("tuned", ranked[1])


def test_an_sm_limit_starts_from_the_winners_that_have_none(shipped, ranked):
    shipped.add(record(ranked[1], torch_us=9.0))
    with ops.options(sm_limit=H100.sm_count):
        assert chosen() == ("relative", ranked[1])


def test_other_cards_get_the_portable_family_and_old_ones_torch(shipped):
    ampere, turing = replace(H100, name="A100", capability=80), replace(H100, name="T4", capability=75)
    assert chosen(gpu=ampere) == ("model", None)
    assert chosen(gpu=turing) == ("fallback", None)
    with ops.options(fallback=False):
        assert chosen(gpu=ampere)[1].family == "portable"
        with pytest.raises(ops.UnsupportedError, match="sm_75"):
            chosen(gpu=turing)


@pytest.mark.parametrize(
    ("kind", "torch_us", "runs_torch"),
    [
        ({"grouping": Grouping.M}, 80.0, True),
        ({"grouping": Grouping.K, "a_major": "m", "b_major": "n"}, 80.0, True),
        ({"grouping": Grouping.M}, 95.0, False),  # guarding its offsets takes longer than it gains
        ({"grouping": Grouping.K}, 80.0, False),  # these two would be read on the host
        ({"grouping": Grouping.M, "dtype": "fp16"}, 80.0, False),
    ],
)
def test_groups_go_to_torch_where_it_is_faster_and_keeps_their_offsets_on_the_device(tuned, kind, torch_us, runs_torch):
    problem = Problem.of(256, 1024, 2048, batch=8, **kind)
    config = best_family(problem, H100).shortlist(problem, H100)[0]
    tuned.add(Record(Key(H100.name, problem), config, 100.0, torch_us))
    assert chosen(problem) == ("tuned", None if runs_torch else config)


@pytest.mark.parametrize("weight", [(4096, 4096), (28672, 4096), (4096, 14336), (1000, 3000)], ids=str)
def test_a_sweep_of_m_needs_few_kernels(level, weight):
    """With the shipped table, which holds the first three weights."""
    ops.GlobalOptions().fallback = False
    kernels = set()
    for m in [*range(1, 65), *range(65, 8193, level.pick(23, 1, 1))]:
        problem = Problem.of(m, *weight)
        config = dispatch.choose(problem, H100).config
        kernels.update(family(config.family).kernels(config, problem, H100))
    assert len(kernels) <= 32


def test_a_choice_asks_the_cost_model_once_and_never_enumerates_the_space(tuned, ranked, monkeypatch):
    tuned.add(*(record(config, m) for config, m in zip(ranked, (100, 200, 300, 400), strict=False)))
    hopper = family("hopper")
    monkeypatch.setattr(hopper, "configs", None)
    monkeypatch.setattr(hopper, "predict_us", Mock(wraps=hopper.predict_us))
    assert (chosen()[0], hopper.predict_us.call_count) == ("nearest", 1)


@pytest.mark.parametrize(("m", "tuned_m"), [(4095, 4096), (15, 16)])
def test_one_row_fewer_than_a_shipped_problem_runs_its_winners_kernel(m, tuned_m):
    problem = Problem.of(m, 4096, 4096)
    (origin, config), (_, winner) = chosen(problem), chosen(problem.with_m(tuned_m))
    assert (origin, config.compiled()) == ("nearest", winner.compiled())


@pytest.mark.parametrize("limit", [1, 2, 7])
def test_no_choice_has_a_cluster_larger_than_the_sm_limit(limit):
    problem = Problem.of(8, 256, 7168)
    with ops.options(sm_limit=limit):
        configs = [choice.config for choice in dispatch.choices(problem, H100, settings.current())]
    assert 0 < max(family(it.family).kernels(it, problem, H100)[0].cluster for it in configs) <= limit


@pytest.mark.parametrize("b_major", ["k", "n"])
def test_the_first_choice_for_a_large_product_with_a_residual_does_not_spill(shipped, b_major):
    problem = with_fusion(Problem.of(4096, 4096, 4096, b_major=b_major), "residual")
    assert CUBINS.build(family("hopper").kernels(chosen(problem)[1], problem, H100)) == {}


@pytest.mark.parametrize("shape", [(720, 3583, 3584), (2200, 2559, 1024), (2048, 32001, 4096)], ids=str)
def test_the_first_choice_for_an_unaligned_output_does_not_spill(shipped, shape):
    problem = Problem.of(*shape)
    assert CUBINS.build(family("hopper").kernels(chosen(problem)[1], problem, H100)) == {}
