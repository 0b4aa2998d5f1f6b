"""The calibration sweeps as one file of gzipped JSON Lines. It is in a checkout, and not in the wheel."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path

from tilewright.kernels.errors import StoreError
from tilewright.results.files import publish
from tilewright.results.searches import Sweep

PATH = Path(__file__).resolve().parents[2] / "tests" / "tuner" / "data" / "calibration.jsonl.gz"


def read_sweeps(path: Path = PATH) -> list[Sweep]:
    if not path.exists():
        raise StoreError(f"Expected the calibration sweeps in {path}. They come with a checkout, not with the wheel.")
    with gzip.open(path) as lines:
        return [Sweep.parse(json.loads(line), path) for line in lines]


def write_sweeps(sweeps: Iterable[Sweep], path: Path = PATH) -> None:
    lines = (f"{sweep.to_line()}\n" for sweep in sorted(sweeps, key=lambda sweep: sweep.file_name))
    publish(path, gzip.compress("".join(lines).encode(), mtime=0))
