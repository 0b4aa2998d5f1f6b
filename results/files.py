"""What every stored format shares: a version, JSON by value, and writes that are whole or absent."""

import gzip
import json
import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from tilewright.kernels import atomic_write
from tilewright.kernels.errors import ArgumentError, StoreError

T = TypeVar("T")

# What building a value from JSON of the wrong shape raises.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class NewerFormatError(StoreError):
    """A later release wrote the file."""


class StoreWarning(UserWarning):
    """Something stored was skipped."""


def now(precision: str = "seconds") -> str:
    return datetime.now(UTC).isoformat(timespec=precision)


def installed_versions(**others: str) -> dict[str, str]:
    """The versions that a measurement depends on; `others` adds such as the driver's and NVRTC's."""
    from importlib.metadata import distributions

    return {name: found.version for name in ("tilewright", "torch") for found in distributions(name=name)} | others


def check_times(value: Any, /, *names: str, **others_us: float) -> None:
    for name, time_us in ({name: getattr(value, name) for name in names} | others_us).items():
        if time_us is not None and not (isinstance(time_us, int | float) and 0 < time_us < math.inf):
            raise ArgumentError(f"Expected {name} to be a positive number, but got {time_us!r}.")


def check_types(value: Any, **types: Any) -> None:
    for name, expected in types.items():
        if not isinstance(found := getattr(value, name), expected):
            raise ArgumentError(f"Expected {name} to be {getattr(expected, '__name__', expected)}, but got {found!r}.")


def check_noise(noise: float) -> None:
    if not (isinstance(noise, int | float) and 0 <= noise < math.inf):
        raise ArgumentError(f"Expected noise to be a share of the time, zero or more, but got {noise!r}.")


def check_format(data: Any, known: int, path: Path) -> None:
    """Takes the version out of `data`."""
    if not isinstance(data, dict):
        raise TypeError("it is not an object")
    found = data.pop("format")
    if type(found) is not int:
        raise TypeError(f"its format is {found!r}, not a whole number")
    if found > known:
        raise NewerFormatError(
            f"{path} is in format {found}, but this release reads up to format {known}. "
            "It was left untouched; upgrade Tilewright to use it."
        )
    if found != known:
        raise ValueError(f"there is no format {found}")


def describe(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error).removesuffix(".")


def fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def build(kind: Callable[..., T], data: dict[str, Any], /, **parsed: Any) -> T:
    """A dataclass from its JSON fields, with `parsed` in place of those that are not plain values."""
    return kind(**data | parsed)


def to_text(value: Any) -> str:
    """One line of JSON."""
    return json.dumps(value, default=_plain, separators=(",", ":"), allow_nan=False)


def _plain(value: Any) -> Any:
    return value.to_json() if hasattr(value, "to_json") else fields_of(value)


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot {action} {path}: {error.strerror or error}.") from error


@contextmanager
def skipping() -> Iterator[None]:
    """For one file among several, which should not cost the others."""
    try:
        yield
    except StoreError as error:
        warnings.warn(f"{error} Skipping it.", StoreWarning, stacklevel=1)


def is_file(path: Path) -> bool:
    """False if there is nothing. A pipe can be read only once, and a device must not be replaced: both are refused."""
    with reporting("read", path):
        if path.exists() and not path.is_file():
            raise StoreError(f"Expected a plain file, but {path} is a folder, a pipe or a device.")
        return path.exists()


def publish(path: Path, content: bytes) -> None:
    """The file is whole and on disk afterwards, or it is as it was and this raises `StoreError`."""
    is_file(path)  # it refuses a device
    with reporting("write", path):
        atomic_write.publish(path, content, fsync=True)


class Document:
    """A dataclass that is one JSON file, compressed if the file's name ends in `.gz`."""

    KIND: ClassVar[str]
    FORMAT: ClassVar[int]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        raise NotImplementedError

    @property
    def file_name(self) -> str:
        raise NotImplementedError

    def write(self, path: Path) -> Path:
        if is_file(path):
            self._refuse_newer(path)
        data = json.loads(to_text({"kind": self.KIND, "format": self.FORMAT, **fields_of(self)}))
        if path.suffix == ".gz":
            publish(path, gzip.compress(to_text(data).encode(), mtime=0))
        else:
            publish(path, json.dumps(data, indent=1).encode() + b"\n")
        return path

    def save(self, folder: Path) -> Path:
        """Writes under the document's own name."""
        return self.write(folder / self.file_name)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_json(path), path)

    @classmethod
    def parse(cls, data: Any, path: Path) -> Self:
        """From the JSON that `path` held."""
        try:
            check_format(data, cls.FORMAT, path)
            if (kind := data.pop("kind")) != cls.KIND:
                raise ValueError(f"it is a {kind}")
            return cls.from_json(data)
        except NewerFormatError:
            raise
        except MALFORMED as error:
            raise StoreError(f"Expected a {cls.KIND} in {path}, but {describe(error)}.") from error

    @classmethod
    def read_all(cls, folder: Path) -> list[Self]:
        """Every document in the folder, by name. One that cannot be read is reported and skipped."""
        documents = []
        for path in sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")]):
            with skipping():
                documents.append(cls.read(path))
        return documents

    @classmethod
    def _refuse_newer(cls, path: Path) -> None:
        try:
            cls.read(path)
        except NewerFormatError:
            raise
        except StoreError:
            pass  # a damaged file is replaced


def read_json(path: Path) -> Any:
    with reporting("read", path):
        content = path.read_bytes()
    try:
        return json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)
    except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise StoreError(f"Expected JSON in {path}, but it is damaged ({error}).") from error
