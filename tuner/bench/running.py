"""Racing what dispatch would choose, problem by problem. Nothing is searched, and the store is only read."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.kernels.config import Config
from tilewright.kernels.errors import CompileError, UnsupportedError
from tilewright.kernels.family import family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.runtime import identity
from tilewright.operators import settings
from tilewright.results.record import Key
from tilewright.results.runs import Measurement, Run
from tilewright.tuner.bench.rows import BenchRow
from tilewright.tuner.measure.baselines import ALL_BASELINES, Baselines, choices
from tilewright.tuner.measure.errors import one_line
from tilewright.tuner.measure.methods import FINAL, Method
from tilewright.tuner.measure.timer import Callback, Timer
from tilewright.tuner.tuning.loop import Measure, Outcome, Request, run_each
from tilewright.tuner.workloads import Entry


def bench_each(
    timer: Timer, entries: Iterable[Entry], baselines: Baselines = ALL_BASELINES, method: Method = FINAL
) -> Iterator[BenchRow]:
    """One row for each entry, in order. Where no kernel of ours runs, the peers still do."""
    gpu, entries = timer.gpu, list(entries)
    chosen: dict[Key, tuple[Config | None, str]] = {}

    def prepare(request: Request) -> Measure:
        key = request.key
        config, _ = chosen[key] = _dispatched(key, gpu)

        def measure(prepare_next: Callback) -> Outcome:
            timer.load(key)
            candidates = request.baselines.candidates(key, gpu, [config] if config else [])
            return Outcome(key, results=timer.race(candidates, request.final, prepare_next))

        return measure

    requests = (Request(settings.key_of(it.problem, gpu), baselines=baselines, final=method) for it in entries)
    for entry, outcome in zip(entries, run_each(requests, prepare), strict=True):
        config, reason = chosen.get(outcome.key, (None, ""))
        yield BenchRow.of(entry, outcome.key, gpu, config, outcome.results, reason or outcome.reason)


def with_row(run: Run, row: Measurement) -> Run:
    """The run with one more row, and the fingerprint of the kernel that it timed."""
    fingerprints = dict(run.fingerprints)
    if row.config and row.time_us:
        fingerprints[run.row_name(row)] = identity.fingerprint(row.config, row.problem, run.gpu, settings.cubins())
    return replace(run, measurements=(*run.measurements, row), fingerprints=fingerprints)


def _dispatched(key: Key, gpu: Gpu) -> tuple[Config | None, str]:
    """Our config, or why there is none. As dispatch does, it passes over a kernel that does not build."""
    reason = ""
    try:
        for config in filter(None, (choice.config for choice in choices(key, gpu, fallback=False))):
            try:
                for kernel in family(config.family).kernels(config, key.problem, gpu):
                    settings.cubins().get(kernel)
                return config, ""
            except CompileError as error:
                reason = reason or one_line(error)
    except UnsupportedError as error:
        reason = str(error)
    return None, reason
