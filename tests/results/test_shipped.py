"""The package's own measurements open, and its table serves."""

from pathlib import Path

import pytest

from tilewright.results.home import SHIPPED
from tilewright.results.inventory import IN_USE, examine
from tilewright.results.runs import Run, Summary
from tilewright.results.searches import Sweep

pytestmark = pytest.mark.filterwarnings("error::tilewright.results.files.StoreWarning")

ROOT = Path(__file__).parents[2]


def test_every_line_of_the_shipped_table_serves():
    findings = examine(SHIPPED.store.lines())
    assert findings
    assert [(found.line.number, found.status, found.reason) for found in findings if found.status not in IN_USE] == []


def test_a_new_user_s_dashboard_shows_them(command, tmp_path):
    status, _, err = command("dashboard", "-o", tmp_path / "page.html")
    assert (status, "shows the shipped ones" in err) == (0, True)


def test_the_sweeps_span_the_dense_suites_groups():
    sweeps = Sweep.read_all(SHIPPED.sweeps)
    assert len(sweeps) >= 16 and all(sweep.finished for sweep in sweeps)
    assert {sweep.group for sweep in sweeps} == {
        row.group for row in Run.read(SHIPPED.runs / "dense.json").measurements
    }


@pytest.mark.parametrize("suite", ["dense", "batched", "fused", "scaled", "grouped"])
def test_the_manual_gives_the_figures_of_the_shipped_runs(suite):
    rows, manual = Run.read(SHIPPED.runs / f"{suite}.json").measurements, (ROOT / "docs/benchmarks.md").read_text()
    for group in {row.group for row in rows}:
        it = Summary.of(group, [row for row in rows if row.group == group])
        (line,) = (line for line in manual.splitlines() if line.startswith(f"| {group} | {it.problems} |"))
        figures = it.over_torch, it.over_cublaslt, it.no_pdl_over_torch, it.worst_over_torch
        assert line.endswith(" | ".join(f"{figure:.3f}" for figure in figures if figure) + " |")
