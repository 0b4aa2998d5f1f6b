"""`tilewright tune`: search a workload's problems, and store the winners."""

from typing import Annotated

import typer

from tilewright.kernels.family import family as family_named
from tilewright.operators import settings
from tilewright.results.record import Record
from tilewright.tuner.flags import session_of
from tilewright.tuner.measure.errors import MeasurementError
from tilewright.tuner.search.samplers import DEFAULT_SAMPLER, SamplerName
from tilewright.tuner.search.study import TRIALS
from tilewright.tuner.session import recorded_sweeps
from tilewright.tuner.tables import Format, FormatOption, print_table, remark
from tilewright.tuner.tuning.loop import Status
from tilewright.tuner.tuning.summary import row, summary
from tilewright.tuner.workloads import Workload
from tilewright.tuner.workloads.arguments import takes_workload

_FOR_PEOPLE = ("problem", "count", "status", "time_us", "torch_us", "speedup", "winner", "config", "cubin_bytes")


@takes_workload
def tune(
    workload: Workload,
    trials: Annotated[int, typer.Option(help="Configs to measure for each problem.")] = TRIALS,
    budget: Annotated[str | None, typer.Option(help="Begin no problem after this long: 90s, 10m, 1h30m.")] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Search again what the store holds.")] = False,
    sampler: Annotated[SamplerName, typer.Option(help="What picks the configs.")] = DEFAULT_SAMPLER,
    family: Annotated[str | None, typer.Option(metavar="hopper|portable", help="Search this family.")] = None,
    replay: Annotated[bool, typer.Option("--replay", help="Look times up in recorded sweeps; needs no GPU.")] = False,
    gpus: Annotated[str | None, typer.Option(metavar="all|0,2,4-7", help="One worker on each of these.")] = None,
    storage: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="TILEWRIGHT_STORAGE", help="A PostgreSQL database that hosts share."),
    ] = None,
    style: FormatOption = Format.TABLE,
) -> None:
    """Search each problem's configs, race the best against torch, and store the winner. Running it again resumes."""
    session = session_of(trials, budget, retune, sampler, family, replay, gpus, storage)
    if replay:
        remark(
            f"Replaying times recorded on {recorded_sweeps().gpu.name}. Nothing is measured, and dispatch ignores it."
        )
    try:
        outcomes = session.run(workload)
    except KeyboardInterrupt:
        remark("Stopped. Every finished problem is in the store, and running it again carries on.")
        raise
    failed = [outcome for _, outcome in outcomes if outcome.status is Status.FAILED]
    if len(failed) == len(outcomes):
        raise MeasurementError(f"Nothing could be tuned. {failed[0].key.problem}: {failed[0].reason}")
    rows = [row(entry, it) | ({"cubin_bytes": _compile(it.record)} if replay else {}) for entry, it in outcomes]
    print_table(
        rows, style, columns=[name for name in _FOR_PEOPLE if name in rows[0]] if style is Format.TABLE else None
    )
    remark(summary(rows))
    remark(f"The winners are in {settings.home().store.path}.")
    if failed:
        raise typer.Exit(1)


def _compile(record: Record | None) -> int | None:
    """A replay runs no kernel, so this is what shows that its winner is a real one."""
    if not record:
        return None
    kernels = family_named(record.config.family).kernels(record.config, record.key.problem, recorded_sweeps().gpu)
    return sum(len(settings.cubins().get(kernel).image) for kernel in kernels)
