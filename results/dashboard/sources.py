"""Finding what the dashboard shows: runs, pytest-benchmark's saved JSON, tuned records, and traces of searches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.kernels.errors import StoreError
from tilewright.kernels.gpu import Gpu
from tilewright.results.dashboard.tuned import as_runs
from tilewright.results.files import MALFORMED, describe, read_json, reporting, skipping
from tilewright.results.home import Home
from tilewright.results.record import read_gpu
from tilewright.results.runs import Measurement, Run
from tilewright.results.searches import Trace

MAX_RUNS = 20  # the latest of a home
MAX_TRACES = 300


@dataclass(frozen=True, slots=True)
class HostTiming:
    """A benchmark that pytest-benchmark timed on the CPU."""

    name: str
    source: str
    median_us: float
    min_us: float
    iqr_us: float
    rounds: int


@dataclass(frozen=True, slots=True)
class Sources:
    runs: Sequence[Run] = ()  # the page opens on the first
    tuned: Sequence[Run] = ()  # stores' winners; a search times them in its own way, so they are compared with no run
    traces: Sequence[Trace] = ()
    host_timings: Sequence[HostTiming] = ()
    shipped_runs: bool = False  # and winners
    shipped_traces: bool = False

    @property
    def all_runs(self) -> list[Run]:
        return [*self.runs, *self.tuned]


def gather(paths: Sequence[Path], homes: Sequence[Home], shipped: Home) -> Sources:
    """The runs in `paths`, the last of them first; else those of `homes`; else the shipped ones. Traces likewise."""
    runs: list[Run] = []
    host_timings: list[HostTiming] = []
    named_homes = [Home.at(path) for path in paths if _is_home(path)]
    for given in paths:
        more_runs, more_timings = (_runs([Home.at(given)]), []) if _is_home(given) else _read(given)
        runs, host_timings = more_runs + runs, host_timings + more_timings
    tuned = _tuned(named_homes)
    if not (runs or named_homes):
        runs, tuned = _runs(homes), _tuned(homes)
    if shipped_runs := not (runs or tuned):
        runs, tuned = sorted(_runs([shipped]), key=lambda run: -len(run.measurements)), _tuned([shipped])
    traces = _traces(named_homes or homes)
    sources = Sources(runs, tuned, traces or _traces([shipped]), host_timings, shipped_runs, shipped_traces=not traces)
    if not (sources.all_runs or sources.traces or host_timings):
        searched = "".join(f"{home.data} holds no run, tuned record or search, and " for home in named_homes or homes)
        raise StoreError(
            f"There is nothing to show: {searched}this installation ships no measurements. "
            "`tilewright tune` and `tilewright bench` record yours."
        )
    return sources


def _is_home(path: Path) -> bool:
    home = Home.at(path)
    with reporting("read", path):
        return home.runs.is_dir() or home.traces.is_dir() or home.store.path.is_file()


def _runs(homes: Sequence[Home]) -> list[Run]:
    return _latest([run for home in homes for run in Run.read_all(home.runs)], MAX_RUNS)


def _tuned(homes: Sequence[Home]) -> list[Run]:
    runs = []
    for home in homes:
        with skipping():
            runs += as_runs(home.store)
    return runs


def _traces(homes: Sequence[Home]) -> list[Trace]:
    return _latest([trace for home in homes for trace in Trace.read_all(home.traces)], MAX_TRACES)


def _latest(documents: list[Any], count: int) -> list[Any]:
    return sorted(documents, key=lambda document: document.measured_at)[::-1][:count]


def _read(given: Path) -> tuple[list[Run], list[HostTiming]]:
    """A file, or a folder's files with the last by name first."""
    runs: list[Run] = []
    host_timings: list[HostTiming] = []
    files = sorted(given.rglob("*.json")) if given.is_dir() else [given]
    if not files:
        raise StoreError(f"Expected runs or pytest-benchmark's files in {given}, but it holds no JSON.")
    for path in files:
        data = read_json(path)
        is_pytests = isinstance(data, dict) and "benchmarks" in data
        more_runs, more_timings = _from_pytest_benchmark(data, path) if is_pytests else ([Run.parse(data, path)], [])
        runs, host_timings = more_runs + runs, host_timings + more_timings
    return runs, host_timings


def _from_pytest_benchmark(data: dict[str, Any], path: Path) -> tuple[list[Run], list[HostTiming]]:
    by_card: dict[Gpu, list[Measurement]] = defaultdict(list)
    host_timings = []
    try:
        for benchmark in data["benchmarks"]:
            if ours := benchmark.get("extra_info", {}).get("tilewright"):
                by_card[read_gpu(ours["gpu"])].append(Measurement.from_json(ours["measurement"]))
            else:
                stats = benchmark["stats"]
                median_us, min_us, iqr_us = (float(stats[name]) * 1e6 for name in ("median", "min", "iqr"))
                name, rounds = str(benchmark["name"]), int(stats["rounds"])
                host_timings.append(HostTiming(name, path.stem, median_us, min_us, iqr_us, rounds))
        method, moment = "Saved by pytest-benchmark.", data["datetime"]
        runs = [Run(path.stem, gpu, tuple(rows), method, measured_at=moment) for gpu, rows in by_card.items()]
    except MALFORMED as error:
        raise StoreError(f"Expected pytest-benchmark's JSON in {path}, but {describe(error)}.") from error
    return runs, host_timings
