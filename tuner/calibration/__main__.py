"""`python -m tilewright.tuner.calibration record | fit`, in a checkout. Both rewrite files of the checkout."""

import json
from dataclasses import asdict

import typer

from tilewright.kernels.hopper import correction, cost
from tilewright.kernels.hopper.shortlist import SHORTLIST_FILE, WorkloadClass
from tilewright.operators import settings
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
def fit() -> None:
    """Fit the cost model to those times, and pick the shortlists under it. It needs no GPU."""
    evidence = list(map(fitting.Evidence.of, sweep_file.read_sweeps()))
    constants = fitting.fit_constants(evidence, cost.fitted())
    layers = {name: layer.tolist() for name, layer in asdict(fitting.fit_correction(evidence, constants)).items()}
    correction.CORRECTION_FILE.write_text(json.dumps(layers) + "\n", encoding="utf-8")
    cost.CONSTANTS_FILE.write_text(json.dumps(asdict(constants), indent=1) + "\n", encoding="utf-8")
    cost.fitted.cache_clear()
    lists = ",\n".join(f'"{workload}": [\n{_shortlist_lines(workload)}\n]' for workload in WorkloadClass)
    SHORTLIST_FILE.write_text(f"{{\n{lists}\n}}\n", encoding="utf-8")


def _shortlist_lines(workload: WorkloadClass) -> str:
    """One config a line, for the sake of diffs."""
    problems, cubins = shortlisting.problems_of(workload, PROBLEMS), settings.cubins()
    entries = shortlisting.entries(shortlisting.pick(problems, cubins), problems, cubins)
    return ",\n".join(f" {json.dumps(entry)}" for entry in entries)


if __name__ == "__main__":
    app()
