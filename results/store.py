"""A store is a file of records, one a line. Writers append under a lock; readers take none."""

import os
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.kernels.atomic_write import remove_abandoned_drafts
from tilewright.kernels.errors import StoreError
from tilewright.kernels.gpu import Gpu
from tilewright.results.files import (
    NewerFormatError,
    StoreWarning,
    append_lines,
    publish,
    reporting,
)
from tilewright.results.index import Index
from tilewright.results.inventory import Finding, export_text, survey, to_dataframe
from tilewright.results.lines import Line, LineFile, intact, parse_line
from tilewright.results.record import Key, Record

if TYPE_CHECKING:
    import pandas as pd


class Store(LineFile):
    """Lookups follow the file as it changes. A missing file is an empty store."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._indexed: tuple[object, Index | StoreError] | None = None

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def find(self, key: Key, gpu: Gpu, *, replayed: bool = False) -> Record | None:
        """The best record of this key whose config is legal on `gpu`: a measurement, unless `replayed`."""
        return self._index_or_nothing().best(key, gpu, replayed)

    def neighbours(self, key: Key, gpu: Gpu, *, each_side: int = 1) -> list[Record]:
        """What `find` gives at the nearest smaller and larger M of the same key, by rising M."""
        index = self._index_or_nothing()
        ms = index.ms(key)
        below = range(bisect_left(ms, key.problem.m) - 1, -1, -1)
        above = range(bisect_right(ms, key.problem.m), len(ms))
        sides = [filter(None, (index.best(key.with_m(ms[place]), gpu) for place in side)) for side in (below, above)]
        return sorted((record for side in sides for record in islice(side, each_side)), key=lambda r: r.key.problem.m)

    def records(self) -> list[Record]:
        """Every record, in the file's order. Damaged lines are reported and skipped."""
        return intact(self.path, self.lines())

    def dataframe(self) -> "pd.DataFrame":
        """One row a record, with the columns of `tilewright store list --format csv`."""
        return to_dataframe(survey(self))

    def is_foreign(self) -> bool:
        """Whether the file has lines, but no record among them."""
        texts = self.texts()
        return bool(texts) and not any(parse_line(self.path, *line).record for line in texts.items())

    def check_writable(self) -> None:
        """Raises what `add` would raise, so that a caller can find out before measuring anything."""
        self.add()

    def add(self, *records: Record) -> None:
        """Appends. The records are on disk when this returns."""
        with self._locked():
            self._append(records)

    def merge(self, records: Iterable[Record]) -> list[Record]:
        """Appends the records that the store lacks, and returns them."""
        with self._locked():
            held = {record.to_line() for record in self.records()}
            new = list({line: record for record in records if (line := record.to_line()) not in held}.values())
            self._append(new)
        return new

    def replace(self, record: Record) -> None:
        """Adds a record in place of its key's older ones, which a slower new measurement would not displace."""
        with self._locked():
            texts = self.texts()
            for line in Index(self.path, texts).lines_of(record.key):
                if line.record and line.record.replayed == record.replayed:
                    del texts[line.number]
            self._publish([*texts.values(), record.to_line().encode()])

    def export(self, records: list[Record], *, overwrite: bool = False) -> None:
        """Makes these the file's records. It refuses to lose a line unless `overwrite`, and always a newer format."""
        text = export_text(records)
        kept = set(text.splitlines())
        lost = [line for line in self.lines() if not line.record or line.record.to_line() not in kept]
        if lost and not overwrite:
            raise StoreError(
                f"{self.path} holds lines that the export lacks ({len(lost)}, from line {lost[0].number}). "
                "Add to it with `tilewright store merge --store`, or replace it with --force."
            )
        publish(self.path, text.encode())

    @property
    def pruned_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.pruned")

    def prune(self, select: Callable[[list[Line]], list[Finding]]) -> list[Finding]:
        """Moves the lines that `select` finds to the end of `pruned_path`, with other writers held off."""
        if not self.path.exists():
            return []
        with self._locked():
            lines = self.lines()
            if removed := select(lines):
                append_lines(self.pruned_path, (finding.line.text for finding in removed))
                numbers = {finding.line.number for finding in removed}
                self._publish(line.text for line in lines if line.number not in numbers)
        return removed

    def _publish(self, texts: Iterable[bytes]) -> None:
        publish(self.path, b"".join(text + b"\n" for text in texts))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # it imports asyncio, which readers can do without

        self._index()  # refuses a newer format before anything is created
        with reporting("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path.resolve()}.lock"):
                remove_abandoned_drafts(self.path.resolve().parent)  # of a killed rewrite, which may have been the last
                yield

    def _append(self, records: Iterable[Record]) -> None:
        append_lines(self.path, (record.to_line().encode() for record in records))

    def _index(self) -> Index:
        with reporting("read", self.path):
            status = self.path.stat() if self.path.exists() else None
        version = status and (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._indexed is None or self._indexed[0] != version:
            try:
                self._indexed = version, Index(self.path, self.texts())
            except NewerFormatError as error:
                self._indexed = version, error
        index = self._indexed[1]
        if isinstance(index, StoreError):
            raise index.with_traceback(None)
        return index

    def _index_or_nothing(self) -> Index:
        try:
            return self._index()
        except StoreError as error:  # a matmul can do without its store
            warnings.warn(f"{error} Its records are not in use.", StoreWarning, stacklevel=1)
            return Index(self.path, {})
