"""The package's own measurements open, and its table serves."""

from pathlib import Path

import pytest

from tilewright.kernels.family import GENERATED, fingerprint
from tilewright.kernels.gpu import H100
from tilewright.operators import dispatch
from tilewright.results.home import SHIPPED
from tilewright.results.inventory import IN_USE, examine
from tilewright.results.runs import Run, Summary, mean_ratio
from tilewright.results.searches import Sweep
from tilewright.tuner.bench.report import ERROR_ALLOWANCE
from tilewright.tuner.search.comparison import compare_samplers
from tilewright.tuner.tuning.effort import USUAL_EFFORT
from tilewright.tuner.workloads import read_workloads

pytestmark = pytest.mark.filterwarnings("error::tilewright.results.files.StoreWarning")

ROOT = Path(__file__).parents[2]
TUNED_SUITES = ["dense", "batched", "fused", "scaled", "grouped"]


def test_every_line_of_the_shipped_table_serves():
    findings = examine(SHIPPED.store.lines())
    assert findings
    assert [(found.line.number, found.status, found.reason) for found in findings if found.status not in IN_USE] == []


def test_the_table_holds_every_suite_but_the_untuned_one():
    def held(*suites):
        return {bool(SHIPPED.store.find(dispatch.key_of(it, H100), H100)) for it in read_workloads(*suites).problems}

    assert held(*TUNED_SUITES, "layers") == {True}
    assert held("untuned") == {False}


def test_the_runs_and_sweeps_are_of_these_kernels():
    current = {name.value: fingerprint(name) for name in GENERATED}
    assert all(run.fingerprints == current for run in Run.read_all(SHIPPED.runs))
    assert {sweep.fingerprint for sweep in Sweep.read_all(SHIPPED.sweeps)} == {current["hopper"]}


@pytest.mark.parametrize("suite", TUNED_SUITES)
def test_a_run_is_of_the_table_s_configs_and_as_accurate_as_torch(suite):
    for row in Run.read(SHIPPED.runs / f"{suite}.json").measurements:
        assert row.config == SHIPPED.store.find(dispatch.key_of(row.problem, H100), H100).config
        assert row.error <= ERROR_ALLOWANCE * row.torch_error


def test_dispatch_leaves_the_untuned_losses_to_torch_and_keeps_most_problems():
    rows = Run.read(SHIPPED.runs / "untuned.json").measurements
    ours = [row.over_torch for row in rows if dispatch.choose(row.problem, H100).config]
    assert len(ours) >= 0.7 * len(rows) and min(ours) >= 0.9
    assert mean_ratio(ours + [1] * (len(rows) - len(ours))) >= 1.02


def test_the_default_search_lands_near_the_best_of_the_sweeps():
    (score,) = compare_samplers(Sweep.read_all(SHIPPED.sweeps), samplers=[USUAL_EFFORT.sampler])
    assert score.row()["median_percent"] <= 1 and score.row()["share_within_3_percent"] >= 0.95


def test_a_new_user_s_dashboard_shows_them(command, tmp_path):
    status, _, err = command("dashboard", "-o", tmp_path / "page.html")
    assert (status, "shows the shipped ones" in err) == (0, True)


def test_the_sweeps_span_the_dense_suites_groups():
    sweeps = Sweep.read_all(SHIPPED.sweeps)
    assert len(sweeps) >= 24 and all(sweep.finished for sweep in sweeps)
    assert {sweep.group for sweep in sweeps} == {
        row.group for row in Run.read(SHIPPED.runs / "dense.json").measurements
    }


@pytest.mark.parametrize("suite", TUNED_SUITES)
def test_the_manual_gives_the_figures_of_the_shipped_runs(suite):
    rows, manual = Run.read(SHIPPED.runs / f"{suite}.json").measurements, (ROOT / "docs/benchmarks.md").read_text()
    for group in {row.group for row in rows}:
        it = Summary.of(group, [row for row in rows if row.group == group])
        (line,) = (line for line in manual.splitlines() if line.startswith(f"| {group} | {it.problems} |"))
        more = (it.over_cublaslt, it.no_pdl_over_torch) if suite == "dense" else ()
        figures = it.over_torch, *more, it.worst_over_torch
        assert line.endswith(" | ".join(f"{figure:.3f}" for figure in figures) + " |")
