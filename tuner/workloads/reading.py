"""From workload arguments to one workload. A file's format is recognised from its content."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO, Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.problem import Precision, Problem
from tilewright.tuner.workloads.entry import Entry
from tilewright.tuner.workloads.formats.blas import CUBLASLT_MARK, TUNABLEOP_MARK, read_cublaslt, read_tunableop
from tilewright.tuner.workloads.formats.error_context import error_context
from tilewright.tuner.workloads.formats.table import read_json_table, read_text_table
from tilewright.tuner.workloads.formats.trace import TRACE_MARK, read_trace
from tilewright.tuner.workloads.models import is_model_config, read_model
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.suites import SUITES, read_suite
from tilewright.tuner.workloads.workload import Workload

Source = str | PathLike[str] | Problem | Workload | Iterable["Source"]

MAX_LOADED_BYTES = 32 << 20  # tables, configs and TunableOp files, which are read whole
MAX_STREAMED_BYTES = 32 << 30  # traces and cuBLASLt logs
_HEAD_BYTES = 1 << 20
_SHAPE = re.compile(r"(\d{1,20})[xX\u00d7](\d{1,20})[xX\u00d7](\d{1,20})")
_FORMATS = "a table with the columns m, n and k, a TunableOp file, a cuBLASLt log, a profiler trace or a config.json"


def read_workloads(*sources: Source, settings: ReadSettings | None = None) -> Workload:
    """Everything in `MxNxK` shapes, built-in suites, files, problems and workloads, or in lists of them."""
    settings = settings or ReadSettings()
    workload = _read_source(sources, settings)
    if settings.tf32:
        workload = workload.with_entries(map(_in_tf32, workload))
    return workload.only(settings.groups) if settings.groups else workload


def _in_tf32(entry: Entry) -> Entry:
    if entry.problem.dtype is not DType.FP32:
        return entry
    return replace(entry, problem=replace(entry.problem, precision=Precision.TF32))


def _read_source(source: Source, settings: ReadSettings) -> Workload:
    if isinstance(source, Workload):
        return source
    if isinstance(source, Problem):
        return Workload([Entry(source)])
    if isinstance(source, str) and "://" in source:  # it may hold a password, so it is not repeated
        raise ArgumentError("Expected MxNxK, a suite or a file, but got a URL. A database goes after --storage.")
    if isinstance(source, str | PathLike):
        with error_context(str(source)):
            workload = _read_named(source, settings)
            if not workload:
                raise ArgumentError(" ".join(["Expected at least one problem, but found none.", *workload.notes]))
        workload.name = Path(source).name
        return workload
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise ArgumentTypeError(f"Expected a workload such as '16x4096x4096', a suite or a path, but got {source!r}.")
    workload = Workload()
    for each in source:
        workload.extend(_read_source(each, settings))
    return workload


def _read_named(name: str | PathLike[str], settings: ReadSettings) -> Workload:
    if isinstance(name, str) and (shape := _SHAPE.fullmatch(name.strip())):
        m, n, k = map(int, shape.groups())
        if 0 in (m, n, k):
            raise ArgumentError("Expected M, N and K to be 1 or more.")
        problem = Problem.of(m, n, k, settings.dtype or DType.BF16, settings.a_major, settings.b_major)
        return Workload([Entry(problem)])
    if isinstance(name, str) and name in SUITES:
        return read_suite(name, settings)
    try:
        path = Path(name).expanduser()
        if not path.exists():
            raise ArgumentError(f"Expected MxNxK, a suite ({', '.join(SUITES)}) or a file, but there is no such file.")
        with _opened(path / "config.json" if (path / "config.json").is_file() else path) as file:
            return _read_file(file, settings)
    except (OSError, EOFError, zlib.error) as error:
        raise ArgumentError(
            f"Expected a readable file, but got: {getattr(error, 'strerror', None) or error}."
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.stat().st_size > MAX_STREAMED_BYTES:
        raise ArgumentError(f"Expected at most {MAX_STREAMED_BYTES >> 30} GiB, but got {path.stat().st_size:,} bytes.")
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file  # type: ignore[misc]


def _read_file(file: IO[bytes], settings: ReadSettings) -> Workload:
    head = file.read(_HEAD_BYTES)
    encoding = json.detect_encoding(head)  # UTF-8, unless a byte-order mark or zero bytes show UTF-16
    start = head.decode(encoding, "replace").lstrip()
    # Kernel names and a program's own output may hold any bytes, and none of those are read.
    stream = io.TextIOWrapper(io.BufferedReader(_Rewound(head, file)), encoding, errors="replace", newline="")
    if start.startswith(("{", "[")) and TRACE_MARK.search(start):
        return read_trace(stream, is_bare_list=start.startswith("["))
    if CUBLASLT_MARK.search(start):
        return read_cublaslt(iter(lambda: stream.readline(_HEAD_BYTES), ""))
    data = head + file.read(MAX_LOADED_BYTES)
    if len(data) > MAX_LOADED_BYTES:
        raise ArgumentError(f"Expected at most {MAX_LOADED_BYTES >> 20} MiB; only a trace or a log may be larger.")
    if data.startswith(b"PK\x03\x04"):
        raise ArgumentError("Expected text, but got a workbook or an archive. Save the sheet as CSV.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"Expected UTF-8 or UTF-16 text, but line {line} is neither. Save it as UTF-8.") from None
    return _read_text(text, settings)


def _read_text(text: str, settings: ReadSettings) -> Workload:
    if TUNABLEOP_MARK.search(text):
        return read_tunableop(io.StringIO(text, newline=None))
    if re.match(r'\s*(\{\s*["\'}/\w]|\[\s*[\[{\]])', text):
        document = _parsed(text)
        return read_model(document, settings) if is_model_config(document) else read_json_table(document, settings)
    if (table := read_text_table(text, settings)) is None:
        raise ArgumentError(f"Expected {_FORMATS}, but it begins {text.lstrip()[:40]!r}.")
    return table


def _parsed(text: str) -> Any:
    """One JSON document, or the list of those that follow each other, as in JSON Lines."""
    decoder, documents, position = json.JSONDecoder(), [], 0
    try:
        while start := re.compile(r"\S").search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"Expected JSON, but it is damaged: {error}.") from None
    return documents[0] if len(documents) == 1 else documents


class _Rewound(io.RawIOBase):
    """A file with its head put back, since a pipe cannot seek. It also bounds what a compressed file unpacks to."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest, self._read_bytes = io.BytesIO(head), rest, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        self._read_bytes += len(data)
        if self._read_bytes > MAX_STREAMED_BYTES:
            raise ArgumentError(f"Expected at most {MAX_STREAMED_BYTES >> 30} GiB once unpacked, but got more.")
        buffer[: len(data)] = data
        return len(data)
