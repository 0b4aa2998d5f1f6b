"""From workload arguments to one workload."""

import csv
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Problem
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.workload import Entry, Workload

Source = str | PathLike[str] | Problem | Workload


def read_workloads(*sources: Source | Iterable[Source], settings: ReadSettings | None = None) -> Workload:
    s = settings or ReadSettings()
    workload = Workload()
    for source in sources:
        if isinstance(source, Workload):
            workload.extend(source)
        elif isinstance(source, Problem):
            workload.add(Entry(source))
        elif not isinstance(source, str | PathLike):
            workload.extend(read_workloads(*source, settings=s))
        elif shape := re.fullmatch(r"(\d+)x(\d+)x(\d+)", str(source)):
            m, n, k = map(int, shape.groups())
            workload.add(Entry(Problem.of(m, n, k, s.dtype or "bf16", s.a_major, s.b_major)))
        elif (path := Path(__file__).parent / "suites" / f"{source}.csv").exists():
            for row in csv.DictReader(path.read_text().splitlines()):
                sizes = {name: int(row.pop(name, 1)) for name in ("m", "n", "k", "batch")}
                group = row.pop("group")
                if not s.groups or group in s.groups:
                    workload.add(Entry(Problem.of(**sizes, **row), group=group))
        else:
            raise ArgumentError(f"Expected MxNxK, a suite or a file, but got {source!r}.")
    return workload
