"""A store is a file of records, one a line. Writers append under a lock; readers take none."""

import codecs
import json
import os
import re
import warnings
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.kernels.errors import StoreError
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import MAX_EXTENT
from tilewright.results.files import (
    MALFORMED,
    NewerFormatError,
    StoreWarning,
    check_format,
    describe,
    is_file,
    publish,
    reporting,
)
from tilewright.results.record import FORMAT, Key, Record

if TYPE_CHECKING:
    import pandas as pd

# How a line from `Record.to_line` starts. The groups are M, and the weight: N with K.
_BEFORE_M = b'{"format":%d,"key":{"m":' % FORMAT
_OWN_START = re.compile(re.escape(_BEFORE_M) + rb'(\d{1,10},)("n":\d+,"k":\d+,)')
_END_OF_KEY = b'},"config":'


@dataclass(frozen=True, slots=True)
class Line:
    """A line that is not blank, with its record or else what is wrong with it."""

    number: int
    text: bytes
    record: Record | None
    damage: str | None = None


class Store:
    """Lookups follow the file as it changes. A missing file is an empty store."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._indexed: tuple[object, _Index | StoreError] | None = None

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

    def lines(self) -> list[Line]:
        return [_parse(self.path, number, text) for number, text in self._texts().items()]

    def records(self) -> list[Record]:
        """Every record, in the file's order. Damaged lines are reported and skipped."""
        return intact(self.path, self.lines())

    def dataframe(self) -> "pd.DataFrame":
        """One row a record, with the columns of `tilewright store list --format csv`."""
        from tilewright.results.inventory import to_dataframe  # pandas is too slow to import for a lookup

        return to_dataframe(self)

    def is_foreign(self) -> bool:
        """Whether the file has lines, but no record among them."""
        texts = self._texts()
        return bool(texts) and not any(_parse(self.path, *line).record for line in texts.items())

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
            texts = self._texts()
            for line in _Index(self.path, dict(texts)).same_shape(record.key):
                if line.record and (line.record.key, line.record.replayed) == (record.key, record.replayed):
                    del texts[line.number]
            self._publish([*texts.values(), record.to_line().encode()])

    def rewrite(self, edit: Callable[[list[Line]], Iterable[bytes]]) -> None:
        """Replaces the file's lines all at once, with other writers held off."""
        with self._locked():
            self._publish(edit(self.lines()))

    def _publish(self, texts: Iterable[bytes]) -> None:
        publish(self.path, b"".join(text + b"\n" for text in texts))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # it imports asyncio, which readers can do without

        self._index()  # refuses a newer format before anything is created
        with reporting("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path.resolve()}.lock"):
                yield

    def _append(self, records: Iterable[Record]) -> None:
        text = "".join(f"{record.to_line()}\n" for record in records).encode()
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")  # a killed writer's last line must not swallow ours
            file.write(b"\n" + text if torn else text)
            file.flush()
            os.fsync(file.fileno())

    def _texts(self) -> dict[int, bytes]:
        """The lines that are not blank, by number."""
        if not is_file(self.path):
            return {}
        with reporting("read", self.path), self.path.open("rb", buffering=2**20) as file:
            if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # PowerShell's `>` writes it
                raise StoreError(f"Expected UTF-8 in {self.path}, but got UTF-16. Save it again as UTF-8.")
            file.seek(0)
            return {number: text for number, line in enumerate(file, 1) if (text := line.strip())}

    def _index(self) -> "_Index":
        with reporting("read", self.path):
            status = self.path.stat() if self.path.exists() else None
        version = status and (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._indexed is None or self._indexed[0] != version:
            try:
                self._indexed = version, _Index(self.path, self._texts())
            except NewerFormatError as error:
                self._indexed = version, error
        index = self._indexed[1]
        if isinstance(index, StoreError):
            raise index.with_traceback(None)
        return index

    def _index_or_nothing(self) -> "_Index":
        try:
            return self._index()
        except StoreError as error:  # a matmul can do without its store
            warnings.warn(f"{error} Its records are not in use.", StoreWarning, stacklevel=1)
            return _Index(self.path, {})


def _parse(path: Path, number: int, text: bytes) -> Line:
    try:
        data = json.loads(text)
        check_format(data, FORMAT, path)
        record = Record.from_json(data)
        record.to_line()  # JSON's readers take NaN, which cannot be written back
        return Line(number, text, record)
    except NewerFormatError:
        raise
    except json.JSONDecodeError:
        return Line(number, text, None, "it is not whole JSON")
    except UnicodeDecodeError:
        return Line(number, text, None, "it is not UTF-8")
    except MALFORMED as error:
        return Line(number, text, None, describe(error))


def intact(path: Path, lines: list[Line]) -> list[Record]:
    """The records among the lines, with one warning for all that are damaged."""
    if damaged := [line for line in lines if line.damage]:
        more = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warnings.warn(
            f"Skipped damaged line {damaged[0].number} of {path} ({damaged[0].damage}){more}. "
            "`tilewright store verify` lists such lines, and `tilewright store prune` removes them.",
            StoreWarning,
            stacklevel=1,
        )
    return [line.record for line in lines if line.record]


class _Index:
    """Sorts lines by the text of their shapes, and parses only what a lookup reaches: parsing all takes seconds."""

    def __init__(self, path: Path, texts: dict[int, bytes]) -> None:
        self._path, self._texts = path, texts
        self._shapes = _shapes(texts)
        others = [self._parse(number) for number in texts if number not in self._shapes]
        intact(path, others)
        respelled = {line.number: line.record.to_line().encode() for line in others if line.record}  # by another tool
        self._texts |= respelled
        self._shapes |= _shapes(respelled)
        # A list for each shape would set off the garbage collector, which is slow once torch is loaded.
        self._by_shape = sorted(self._shapes, key=self._shapes.__getitem__)
        # Shapes that the store lacks are not remembered, since there is no end to them.
        self._best: dict[tuple[Key, Gpu, bool], Record | None] = {}
        self._ms: dict[bytes, dict[Key, list[int]]] = {}

    def same_shape(self, key: Key) -> list[Line]:
        return [self._parse(number) for number in self._starting(b"%b%d," % (_weight(key), key.problem.m))]

    def best(self, key: Key, gpu: Gpu, replayed: bool = False) -> Record | None:
        if (key, gpu, replayed) not in self._best and (lines := self.same_shape(key)):
            own = (record for record in intact(self._path, lines) if (record.key, record.replayed) == (key, replayed))
            usable = (record for record in own if not record.why_unusable(gpu))
            self._best[key, gpu, replayed] = min(usable, key=Record.preference, default=None)
        return self._best.get((key, gpu, replayed))

    def ms(self, key: Key) -> list[int]:
        """Every M at which the key has a line, rising."""
        weight = _weight(key)
        if weight not in self._ms and (numbers := self._starting(weight)):
            self._ms[weight] = self._ms_by_key(numbers)
        return self._ms.get(weight, {}).get(key.with_m(1), [])

    def _ms_by_key(self, numbers: list[int]) -> dict[Key, list[int]]:
        by_spelling: dict[bytes, dict[int, int]] = defaultdict(dict)  # a key's text after M: each line's M
        for number in numbers:
            text = self._texts[number]
            m, _, spelling = text[len(_BEFORE_M) : text.find(_END_OF_KEY)].partition(b",")
            by_spelling[spelling][number] = int(m)
        by_key: dict[Key, set[int]] = defaultdict(set)
        for ms in by_spelling.values():
            if record := next(filter(None, (self._parse(number).record for number in ms)), None):
                by_key[record.key.with_m(1)].update(m for m in ms.values() if 0 < m <= MAX_EXTENT)
        return {key: sorted(ms) for key, ms in by_key.items()}

    def _starting(self, text: bytes) -> list[int]:
        first, end = (bisect_left(self._by_shape, bound, key=self._shapes.__getitem__) for bound in (text, text + b"~"))
        return self._by_shape[first:end]

    def _parse(self, number: int) -> Line:
        return _parse(self._path, number, self._texts[number])


def _weight(key: Key) -> bytes:
    return b'"n":%d,"k":%d,' % (key.problem.n, key.problem.k)


def _shapes(texts: dict[int, bytes]) -> dict[int, bytes]:
    """The weight's text and then M's, for each line that looks like one of our own."""
    starts = zip(texts.items(), map(_OWN_START.match, texts.values()), strict=True)
    return {number: start[2] + start[1] for (number, text), start in starts if start and text[-1:] == b"}"}
