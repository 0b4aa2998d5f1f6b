"""`tilewright sweep`: record sweeps, and compare the samplers on them."""

from typing import Annotated

import typer

from tilewright.kernels.family import GENERATED
from tilewright.operators import dispatch
from tilewright.tuner.measure.errors import MeasurementError
from tilewright.tuner.measure.worker import Worker
from tilewright.tuner.progress import Progress
from tilewright.tuner.search.comparison import compare_samplers
from tilewright.tuner.search.sweeps import SweepTask, Swept, sweep_each
from tilewright.tuner.tables import Format, FormatOption, print_table, remark
from tilewright.tuner.tuning.arguments import one_of
from tilewright.tuner.tuning.effort import MOST_TRIALS, USUAL_EFFORT
from tilewright.tuner.tuning.workload import recorded_sweeps
from tilewright.tuner.workloads import Workload
from tilewright.tuner.workloads.arguments import takes_workload

sweep = typer.Typer(help="Record sweeps for `tune --replay`, and compare the samplers on them.", no_args_is_help=True)


@sweep.command()
@takes_workload
def record(
    workload: Workload,
    family: Annotated[str | None, typer.Option(metavar="hopper|portable", help="Sweep this family.")] = None,
    style: FormatOption = Format.TABLE,
) -> None:
    """Time the cost model's best 800 configs and 400 more at random, then race the top 20. Running it again resumes."""
    name, entries, rows = one_of(GENERATED, family, "family") if family else None, workload.merged(), []
    with Worker() as worker:
        tasks = [SweepTask(dispatch.key_of(it.problem, worker.gpu), it.group, family=name) for it in entries]
        progress = Progress(len(tasks))
        for swept in sweep_each(worker, tasks, dispatch.home().sweeps):
            rows.append(_row(swept))
            progress.advance(f"{swept.key.label}: {swept.reason or 'recorded'}")
    print_table(rows, style)
    remark(f"The sweeps are in {dispatch.home().sweeps}.")
    if any("reason" in row for row in rows):
        raise typer.Exit(1)


@sweep.command()
def compare(
    trials: Annotated[
        int, typer.Option(min=1, max=MOST_TRIALS, help="Configs that a search measures.")
    ] = USUAL_EFFORT.trials,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Searches of a sweep by a sampler that uses chance.")] = 3,
    style: FormatOption = Format.TABLE,
) -> None:
    """Replay every sampler on every sweep, and show how much slower its winners are than the sweeps' best."""
    if not (sweeps := recorded_sweeps().finished()):
        raise MeasurementError("Expected a finished sweep, but found none; `tilewright sweep record` finishes them.")
    remark(f"Replaying {len(sweeps)} sweeps.")
    print_table([score.row() for score in compare_samplers(sweeps, trials=[trials], seeds=seeds)], style)


def _row(swept: Swept) -> dict[str, object]:
    if not (it := swept.sweep):
        return {"problem": swept.key.label, "reason": swept.reason}
    best = min((trial for trial in it.raced if trial.time_us), key=lambda trial: trial.time_us or 0)
    counts = {"configs": len(it.trials), "failed": sum(trial.time_us is None for trial in it.trials)}
    return {
        "problem": it.key.label,
        **counts,
        "time_us": best.time_us,
        "torch_us": it.torch_us,
        "config": str(best.config),
    }
