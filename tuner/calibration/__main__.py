"""`python -m tilewright.tuner.calibration record | fit`, in a checkout. Both rewrite files of the checkout."""

import json
from collections import defaultdict
from dataclasses import asdict
from typing import Annotated

import typer

from tilewright.kernels.hopper import correction, cost
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.hopper.shortlist import SHORTLIST_FILE, WorkloadClass
from tilewright.kernels.problem import Problem
from tilewright.operators import settings
from tilewright.results.searches import Sweep
from tilewright.tuner.calibration import fitting, recording, shortlisting, sweep_file
from tilewright.tuner.measure.subprocess.client import SubprocessTimer
from tilewright.tuner.tuning.sweeps import sweep_each

PROBLEMS = 500  # that a shortlist is picked on

app = typer.Typer(no_args_is_help=True)


@app.command()
def record() -> None:
    """Time the calibration problems on an H100. Sweeps collect in the home, so running it again resumes."""
    sweeps = []
    with SubprocessTimer() as timer:
        for outcome in sweep_each(timer, recording.sweep_requests(timer.gpu), settings.home().data / "calibration"):
            print(f"{outcome.key.label}: {outcome.reason or 'recorded'}")
            sweeps.append(outcome.sweep)
    if not any(sweeps):
        raise typer.Exit(1)
    sweep_file.write_sweeps(filter(None, sweeps))


@app.command()
def fit(calibrations: Annotated[list[str] | None, typer.Argument(help="All of them by default.")] = None) -> None:
    """Fit the cost model to those times, and pick the shortlists under it. It needs no GPU."""
    sweeps = defaultdict(list)
    for sweep in sweep_file.read_sweeps():
        sweeps[_calibration(sweep.key.problem)].append(sweep)
    if unknown := set(calibrations or ()) - set(sweeps):
        raise typer.BadParameter(f"Expected some of {', '.join(sweeps)}, but got {', '.join(unknown)}.")
    for name in calibrations or sweeps:
        _fit_model(name, sweeps[name])
        _pick_shortlists(name, sweeps[name])


def _fit_model(name: str, sweeps: list[Sweep]) -> None:
    evidence = list(map(fitting.Evidence.of, sweeps))
    constants = fitting.fit_constants(evidence, cost.fitted(name))
    layers = {part: layer.tolist() for part, layer in asdict(fitting.fit_correction(evidence, constants)).items()}
    correction.correction_file(name).write_text(json.dumps(layers) + "\n", encoding="utf-8")
    cost.constants_file(name).write_text(json.dumps(asdict(constants), indent=1) + "\n", encoding="utf-8")
    cost.fitted.cache_clear()


def _pick_shortlists(name: str, sweeps: list[Sweep]) -> None:
    """Only the general sweeps sample the whole space."""
    shortlists, cubins = json.loads(SHORTLIST_FILE.read_text(encoding="utf-8")), settings.cubins()
    for workload in WorkloadClass:
        if _calibration(shortlisting.problems_of(workload, 1)[0]) == name:
            problems = shortlisting.problems_of(workload, PROBLEMS)
            own = (it for it in sweeps if name != cost.GENERAL and it.key.problem.planes == problems[0].planes)
            picks = shortlisting.pick(problems, cubins, shortlisting.timed_kernels(own))
            shortlists[workload] = shortlisting.entries(picks, problems, cubins)
    SHORTLIST_FILE.write_text(_one_config_a_line(shortlists), encoding="utf-8")


def _calibration(problem: Problem) -> str:
    return select(problem).mainloop.calibration


def _one_config_a_line(shortlists: dict[str, list[dict[str, int]]]) -> str:
    """For the sake of diffs."""
    lines = {name: ",\n".join(f" {json.dumps(entry)}" for entry in entries) for name, entries in shortlists.items()}
    return "{\n" + ",\n".join(f'"{name}": [\n{text}\n]' for name, text in lines.items()) + "\n}\n"


if __name__ == "__main__":
    app()
