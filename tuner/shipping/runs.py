"""The shipped runs, and the manual's tables of them."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.kernels.gpu import H100, Gpu
from tilewright.results.home import SHIPPED
from tilewright.results.runs import Run
from tilewright.tuner.bench import report
from tilewright.tuner.bench.running import bench_each, with_row
from tilewright.tuner.measure.baselines import TORCH_ALONE, Baselines
from tilewright.tuner.measure.methods import FINAL, SUSTAINED, Method
from tilewright.tuner.measure.timer import Timer
from tilewright.tuner.shipping import unseen
from tilewright.tuner.shipping.tables import TUNED_SUITES, WIDE_TYPES
from tilewright.tuner.workloads import Workload, read_workloads

_DENSE, _OTHER_WORK = Baselines(no_pdl=False), Baselines(cublaslt=False, no_pdl=False)


class Race(NamedTuple):
    workload: Workload
    baselines: Baselines = TORCH_ALONE
    method: Method = FINAL
    fallback: bool = False  # the rows are of what a call runs by default


def races(seed: int) -> dict[str, Race]:
    """By the names of their files."""
    suites = {name: Race(read_workloads(name), _DENSE if name == "dense" else _OTHER_WORK) for name in TUNED_SUITES}
    return {
        "unseen": Race(unseen.draw(seed), fallback=True),
        **suites,
        "fp32": Race(read_workloads("fp32"), fallback=True),
        "wide-types": Race(read_workloads(*WIDE_TYPES)),
        "sustained": Race(suites["dense"].workload.only(["large"]), method=SUSTAINED),
    }


def path_of(name: str, gpu: Gpu) -> Path:
    card = (
        "" if gpu.name == H100.name else "-" + re.sub(r"\W+", "-", gpu.name.removeprefix("NVIDIA ")).strip("-").lower()
    )
    return SHIPPED.runs / f"{name}{card}.json"


def record(timer: Timer, name: str, race: Race) -> str:
    """Saves the run, and returns its groups as a Markdown table with its losses under it."""
    label = f"{race.workload.name} with fallback" if race.fallback else name
    run = Run(label, timer.gpu, (), str(race.method), timer.versions)
    rows = list(bench_each(timer, race.workload, race.baselines, race.method))
    for row in rows:
        run = with_row(run, row.dispatched if race.fallback else row.own)
    run.write(path_of(name, timer.gpu))
    notes = [f"- {note}" for note in [*report.loss_notes(run.measurements), *report.missing_peer_notes(rows)]]
    return "\n".join([f"## {label}, on the {run.gpu.name}", "", *_markdown(report.group_rows(rows)), "", *notes, ""])


def _markdown(rows: list[report.Row]) -> list[str]:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)

    columns = report.used_columns(rows)
    lines = [columns, ["---"] * len(columns), *([cell(row.get(name)) for name in columns] for row in rows)]
    return [f"| {' | '.join(line)} |" for line in lines]
