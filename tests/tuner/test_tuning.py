"""Tuning through the real worker process and rig, on a fake card."""

import json
from dataclasses import replace

import optuna
import pytest
from fake_card import GOOD, KEY, OTHER_GOOD, PROBLEM, QUICK_TORCH_M, QUICK_TORCH_US, SCRIPT, THAT, TORCH_US, time_us

import tilewright.operators as ops
from tilewright import tuner
from tilewright.kernels.config import FamilyName
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.operators import dispatch
from tilewright.results import Record
from tilewright.results.searches import Trace
from tilewright.tuner.fleet import open_storage
from tilewright.tuner.tuning import problems
from tilewright.tuner.tuning.arguments import parse_budget_s
from tilewright.tuner.tuning.effort import Effort
from tilewright.tuner.tuning.problems import Task, tune_each
from tilewright.tuner.workloads import Entry, Workload

FIVE = [f"{m}x64x64" for m in (8, 16, 32, 40, 48)]


def among(*configs, **effort):
    return Task(KEY, Effort(family=FamilyName.PORTABLE, **effort), hints=configs, keep=set(configs).__contains__)


def only_trace():
    (trace,) = Trace.read_all(dispatch.home().traces)
    return trace


def test_the_fastest_of_those_tried_is_stored_and_dispatched(worker):
    (row,) = tuner.tune("32x64x64", trials=12).to_dict("records")
    tried = [trial.config for trial in only_trace().trials]
    best = min(tried, key=time_us)
    assert len(set(tried)) == 12
    assert (row["status"], row["winner"], row["config"]) == ("tuned", "hopper", str(best))
    assert (row["time_us"], row["torch_us"]) == pytest.approx((time_us(best), TORCH_US))
    choice = dispatch.choose(PROBLEM, H100)
    assert (choice.config, choice.origin) == (best, "tuned")


def test_the_study_holds_each_trial_by_its_knobs(worker):
    tuner.tune("32x64x64", trials=5)
    (journal,) = dispatch.home().studies.glob("*.log")
    study = optuna.load_study(study_name=None, storage=open_storage(journal))
    record = dispatch.home().store.find(KEY, H100)
    assert len(study.trials) == 5
    assert "tile_n" in study.best_params
    assert study.best_params.items() <= record.config.knobs().items()


def test_torch_is_stored_where_every_candidate_loses(worker):
    (row,) = tuner.tune(f"{QUICK_TORCH_M}x64x64", trials=3).to_dict("records")
    assert (row["winner"], row["saved_us"], row["torch_us"]) == ("torch", 0, pytest.approx(QUICK_TORCH_US))
    choice = dispatch.choose(PROBLEM.with_m(QUICK_TORCH_M), H100)
    assert (choice.family, choice.origin) == ("torch", "tuned")
    with ops.options(fallback=False):
        assert str(dispatch.choose(choice.problem, H100).config) == row["config"]


def test_a_run_that_is_stopped_after_two_of_five_tunes_three_more(worker, monkeypatch):
    load, loaded = worker.load, []

    def interrupted_at_the_third(key):
        loaded.append(key)
        if len(loaded) == 3:
            raise KeyboardInterrupt
        load(key)

    monkeypatch.setattr(worker, "load", interrupted_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        tuner.tune(FIVE, trials=2)
    assert list(tuner.tune(FIVE, trials=2).status) == ["kept"] * 2 + ["tuned"] * 3
    assert len(dispatch.home().store.records()) == 5


def test_the_costliest_comes_first_and_the_budget_ends_the_run(worker, capsys):
    workload = Workload([Entry(PROBLEM, count=2), Entry(PROBLEM.with_m(8), count=1000)])
    table = tuner.tune(workload, trials=2, budget=1e-6)
    assert list(zip(table.m, table.status, strict=True)) == [(8, "tuned"), (32, "not reached")]
    saved_us = 1000 * (TORCH_US - table.time_us[0])
    assert table.saved_us[0] == pytest.approx(saved_us)
    remarks = capsys.readouterr().err
    assert "[1/2] 8x64x64 bf16" in remarks
    assert f"saves {saved_us:,.1f} us" in remarks
    assert "budget ran out" in remarks


def test_a_stale_record_is_tuned_again_and_retuning_replaces_a_faster_one(worker):
    store = dispatch.home().store
    store.add(Record(KEY, GOOD, 1.0, 2.0, fingerprint="older"))
    assert list(tuner.tune(PROBLEM, trials=2).status) == ["tuned"]
    store.replace(Record(KEY, GOOD, 1.0, 2.0))
    assert list(tuner.tune(PROBLEM, trials=2).status) == ["kept"]
    assert list(tuner.tune(PROBLEM, trials=2, retune=True).status) == ["tuned"]
    assert [record.torch_us for record in store.records()] == [pytest.approx(TORCH_US)]


def test_a_neighbours_winner_is_tried_first(worker):
    far_down = problems.Space.of(KEY, H100).configs[-1]
    dispatch.home().store.add(Record(KEY.with_m(40), far_down, 1.0, 2.0))
    tuner.tune(PROBLEM, trials=1)
    assert [trial.config for trial in only_trace().trials] == [far_down]


def test_the_options_are_part_of_the_key_and_narrow_the_search(worker):
    deep = Problem.of(8, 64, 2048)
    assert any(config.splits_k for config in problems.Space.of(replace(KEY, problem=deep), H100).configs[:4])
    with ops.options(batch_invariant=True, sm_limit=100):
        tuner.tune(deep, trials=4)
    trace = only_trace()
    assert (trace.key.batch_invariant, trace.key.sm_limit) == (True, 100)
    assert not any(trial.config.splits_k for trial in trace.trials)


def test_a_good_kernel_does_not_hide_the_next_ones_faults(worker):
    acts = ("skips its last tile", "is 5% off", "runs out of memory")
    (tuned,) = tune_each(worker, [among(GOOD, *(THAT[act] for act in acts))])
    failures = {SCRIPT.get(trial.config): trial.failure for trial in only_trace().trials}
    assert tuned.record.config == GOOD
    assert "512 of 2,048 elements, 512 of them NaN or unwritten" in failures["skips its last tile"]
    assert "Wrong result" in failures["is 5% off"]
    assert "out of memory" in failures["runs out of memory"]


def test_when_the_finalist_fails_in_its_graph_the_next_steps_up(worker, monkeypatch):
    flaky = THAT["skips in a graph"]
    monkeypatch.setattr(worker, "screen", lambda configs: [problems.Trial(it, 1.0 + (it != flaky)) for it in configs])
    (tuned,) = tune_each(worker, [among(GOOD, flaky, leaders=1, finalists=1)])
    assert tuned.record.config == GOOD


def test_a_problem_that_fails_costs_only_itself(worker):
    hopeless, illegal = among(THAT["is 5% off"]), Task(replace(KEY, problem=Problem.of(8, 8, 8, "int32")))
    outcomes = list(tune_each(worker, [hopeless, illegal, among(GOOD, OTHER_GOOD)]))
    assert "None of 1 candidates passed" in outcomes[0].reason
    assert "No family takes it" in outcomes[1].reason
    assert outcomes[2].record.config == min(GOOD, OTHER_GOOD, key=time_us)


def test_a_problem_too_large_for_the_card_is_skipped_with_its_need(worker, command):
    printed = command("tune", "32x64x64", "4096x4096x4096", "--trials", 1, "--format", "json", status=1)
    large, small = json.loads(printed.out)
    assert (large["status"], small["status"]) == ("failed", "tuned")
    assert "MB of GPU memory, but 4 MB are free" in large["reason"]


def test_a_store_that_cannot_be_written_is_found_before_anything_is_measured(home, command):
    (home / "store.jsonl").mkdir()
    assert "store.jsonl" in command("tune", "32x64x64", status=2).err


def test_an_empty_workload_gives_an_empty_table(worker):
    table = tuner.tune(Workload())
    assert table.empty
    assert "speedup" in table


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("10m", 600), (" 1H 30min", 5400), (2.5, 2.5)])
def test_budgets(text, seconds):
    assert parse_budget_s(text) == seconds


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--budget={text}" for text in ("", "0", "-5m", "soon", "10 5", "5ms", "nan")),
        *("--trials=0", "--trials=1000000", "--family=torch", "--sampler=best", "--gpus=x"),
    ],
)
def test_a_bad_flag_gets_one_line(command, flag):
    assert command("tune", "32x64x64", flag, status=2).err.count("\n") == 1
