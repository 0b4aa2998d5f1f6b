"""`tilewright bench models`: run the cases, save the run and print it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.kernels.errors import ArgumentError
from tilewright.operators import settings
from tilewright.results.comparison import compare_models
from tilewright.results.model_runs import ModelRun
from tilewright.tuner.bench.models import report
from tilewright.tuner.bench.models.cases import LAYERS, Case, Kind, read_cases
from tilewright.tuner.bench.models.race import describe_method, prepared_races
from tilewright.tuner.bench.models.ways import Setup, Way
from tilewright.tuner.bench.report import report_comparison, used_columns
from tilewright.tuner.progress import Progress
from tilewright.tuner.tables import Format, print_table, remark

_LEFT_TO_CSV = ("group", "noise", "baseline_noise", "failure")


def bench_models(
    sources: Sequence[str],
    group: str = "",
    layers: int = LAYERS,
    way: Way = Way.BACKEND,
    eager: bool = False,
    tuned: bool = False,
    profile: bool = False,
    compare: Path | None = None,
    output: Path | None = None,
    style: Format = Format.TABLE,
) -> None:
    suite, *paths = sources
    cases = read_cases(suite, paths, layers, groups_in(group))
    setup = Setup(way, eager)
    if not (cases := [case for case in cases if case.kind is not Kind.LOSS or way is Way.BACKEND]):
        raise ArgumentError(f"Expected no --way {way} for the loss, which is an operator and no model.")
    old = read_old(compare, (str(setup.baseline), str(setup)), [case.name for case in cases], profile, style)
    label = " ".join(dict.fromkeys(case.model for case in cases)) if paths else suite
    label += f" {way}" * (way is not Way.BACKEND) + " eager" * eager + " tuned" * tuned
    conclude(*_measure(cases, setup, label, tuned, profile, output), old, style)


def groups_in(option: str) -> list[str]:
    return [item.strip() for item in option.split(",") if item.strip()]


def read_old(
    compare: Path | None, sides: tuple[str, str], steps: Sequence[str], profile: bool, style: Format
) -> ModelRun | None:
    """The run to compare with. It refuses what would fail only after the steps have run."""
    if profile and style is not Format.TABLE:
        raise ArgumentError(f"Expected no --profile with --format {style}, which holds one table.")
    old = ModelRun.read(compare) if compare else None
    if old and (old.baseline, old.ours) != sides:
        raise ArgumentError(f"Expected the same sides as in {compare}, which races {old.ours} against {old.baseline}.")
    if old and not {row.name for row in old.measurements} & set(steps):
        raise ArgumentError(f"Expected {compare} to share a step with these models, but it has none of them.")
    return old


def conclude(run: ModelRun, path: Path, old: ModelRun | None, style: Format) -> None:
    show(run, style)
    remark(f"Measured on {run.gpu.name}: {run.method}. The run is in {path}.")
    if old:
        report_comparison(old, run, compare_models(old, run), "steps")


def show(run: ModelRun, style: Format) -> None:
    rows = [report.step_row(row, run.gpu) for row in run.measurements]
    if style is Format.TABLE:
        print_table(rows, columns=[name for name in used_columns(rows) if name not in _LEFT_TO_CSV])
        print()
        print_table(report.group_rows(run), title=f"Geometric means of the time of {run.baseline} over ours")
    else:
        print_table(rows, style)
    for line in report.loss_notes(run.measurements):
        remark(line)


def _measure(
    cases: list[Case], setup: Setup, label: str, tuned: bool, profile: bool, output: Path | None
) -> tuple[ModelRun, Path]:
    """The run is saved after each step."""
    for model in dict.fromkeys(case.model for case in cases if "quantization_config" in case.config):
        remark(f"{model} runs in bf16, without its quantization_config.")
    remark(f"Preparing {len(cases)} steps under {setup.baseline} and with {setup}. They are timed after that.")
    run, rows, progress = None, [], None
    for race in prepared_races(cases, setup, tuned):
        progress = progress or Progress(len(cases))
        rows.append(row := race.measure())
        progress.advance(report.line(row))
        if race.card and not run:
            run = ModelRun(label, race.card[0], (), describe_method(setup), race.card[1])
            run = replace(run, ours=str(setup), baseline=str(setup.baseline))
        if run:
            run = replace(run, measurements=tuple(rows))
            path = run.write(output or settings.home().model_runs / run.file_name)
        if profile and not row.failure:
            print_table(report.kernel_rows(race.kernels), title=row.name)
            print()
    if not run:
        raise ArgumentError(f"Expected a model that can be run, but {rows[0].name} failed. {rows[0].failure}")
    return run, path
