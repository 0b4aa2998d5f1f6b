"""The page: its figures are worked out here, and the scripts in `assets/` draw them."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from statistics import fmean
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from tilewright.kernels.gpu import Gpu
from tilewright.results.comparison import Change, compare
from tilewright.results.dashboard.knobs import importance
from tilewright.results.dashboard.roofline import roof, traffic_bytes
from tilewright.results.dashboard.sources import Sources
from tilewright.results.files import fields_of
from tilewright.results.runs import Measurement, Run, mean_ratio
from tilewright.results.searches import Trace

MAX_BASELINES = 5  # comparing every pair of runs would make the page grow with their square

View = dict[str, Any]


def render(sources: Sources) -> str:
    """Users' text enters the page only as JSON, and the scripts show it only as text."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "assets"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(data=view(sources), plotly=get_plotlyjs())


def view(sources: Sources) -> View:
    searches = [_search(trace) for trace in sources.traces if any(trial.time_us for trial in trace.trials)]
    knobs = dict.fromkeys(name for search in searches for name in search["knobs"])
    judged = [search["knobs"] for search in searches if search["knobs"]]
    return {
        "runs": [
            *(_run(run) | {"baselines": _baselines(run, sources.runs)} for run in sources.runs),
            *(_run(run) | {"baselines": []} for run in sources.tuned),
        ],
        "searches": searches,
        "knobs": {name: fmean(shares.get(name, 0) for shares in judged) for name in knobs},
        "host": [asdict(timing) for timing in sources.host_timings],
        "shipped_runs": sources.shipped_runs,
        "shipped_traces": sources.shipped_traces,
    }


def _run(run: Run) -> View:
    rows = run.measurements
    raced = [(row.count * row.time_us, row.count * row.torch_us) for row in rows if row.time_us and row.torch_us]
    roofs = dict.fromkeys(roof(row.problem, run.gpu) for row in rows if row.time_us)
    others = dict.fromkeys(name for row in rows for name in row.others_us)
    return {
        "label": run.label,
        "gpu": run.gpu.name,
        "measured_at": run.measured_at,
        "method": run.method,
        "versions": run.versions,
        "overall": asdict(run.overall()),
        "groups": [asdict(summary) for summary in run.by_group()],
        "others": [{"name": name, "ratio": mean_ratio(_over(row, name) for row in rows)} for name in others],
        "total_us": sum(ours for ours, _ in raced),
        "torch_total_us": sum(theirs for _, theirs in raced),
        "roofs": [asdict(limit) for limit in roofs if limit],
        "rows": [_row(row, run.gpu) for row in rows],
    }


def _over(row: Measurement, peer: str) -> float | None:
    return row.others_us[peer] / row.time_us if row.time_us and row.others_us.get(peer) else None


def _row(row: Measurement, gpu: Gpu) -> View:
    problem, limit = row.problem, roof(row.problem, gpu)
    shape, _, notes = str(problem).partition(" ")
    return row.to_json() | {
        "problem": str(problem),
        "m": problem.m,
        "weight": f"{shape.partition('x')[2]} {notes}",
        "config": str(row.config or ("" if row.unsupported else "torch")),
        "over_torch": row.over_torch,
        "over_cublaslt": row.over_cublaslt,
        "tflops": row.tflops,
        "intensity": problem.flops / traffic_bytes(problem),
        "of_roof": limit.least_us(problem) / row.time_us if limit and row.time_us else None,
    }


def _baselines(run: Run, runs: Sequence[Run]) -> list[View]:
    """Its comparisons with runs that share a problem: those of its label first, starting with the one before it."""
    place = next(index for index, other in enumerate(runs) if other is run)
    problems = {row.problem for row in run.measurements}
    others = sorted([*range(place + 1, len(runs)), *reversed(range(place))], key=lambda i: runs[i].label != run.label)
    related = (index for index in others if any(row.problem in problems for row in runs[index].measurements))
    comparisons = {index: compare(runs[index], run) for index in islice(related, MAX_BASELINES)}
    return [
        {"run": index, "problems": list(map(_change, found.problems)), "groups": list(map(_change, found.groups))}
        for index, found in comparisons.items()
    ]


def _change(change: Change) -> View:
    return {
        "problem": str(change.problem or "geometric mean"),
        "group": change.group,
        "old_us": change.old_us,
        "new_us": change.new_us,
        "slowdown": change.slowdown,
        "tolerance": change.tolerance,
        "verdict": change.verdict,
        "regression": change.is_regression,
    }


def _search(trace: Trace) -> View:
    return {
        "label": trace.key.label,
        "gpu": trace.key.gpu,
        "replayed": trace.replayed,
        "sampler": trace.sampler,
        "space_size": trace.space_size,
        "duration_s": trace.duration_s,
        "torch_us": trace.torch_us,
        "trials": [fields_of(trial) | {"config": str(trial.config)} for trial in trace.trials],
        "best_us": trace.best_so_far_us(),
        "knobs": importance(trace.trials),
    }
