"""Optuna storages that many processes can share: a journal file on one host, or PostgreSQL for many."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from tilewright.kernels.errors import ArgumentError, SetupError, StoreError

Place = Path | str  # a journal file, or a PostgreSQL URL

_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://")
_SCHEMA_LOCK = 0x74696C65  # any number that every host uses
_CONNECT_TIMEOUT_S = 10


def open_storage(place: Place) -> BaseStorage:
    with reaching(place):
        if isinstance(place, Path):
            place.parent.mkdir(parents=True, exist_ok=True)
            return JournalStorage(_Journal(place.absolute()))
        return _open_postgres(place)


def without_password(place: Place) -> str:
    """For messages. A URL loses all that may hold a secret, even if it is malformed."""
    if isinstance(place, Path):
        return str(place)
    if not _is_postgres_url(place):
        return "the storage URL"
    return "postgresql://" + place.partition("://")[2].rpartition("@")[2].partition("?")[0]


@contextmanager
def reaching(place: Place) -> Iterator[None]:
    """Turns a storage's failure into one line. The cause is dropped, since a traceback could show the URL."""
    try:
        yield
    except (OSError, sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        cause = error.__cause__ or error
        reason = str(getattr(cause, "orig", cause)).strip().partition("\n")[0]
        raise StoreError(f"Cannot use {without_password(place)}: {reason}") from None


def _is_postgres_url(url: str) -> bool:
    """A raw `@` in a password would make its tail the host's name, which error messages show."""
    credentials, _, address = url.partition("://")[2].rpartition("@")
    is_clear = "@" not in credentials and "password=" not in credentials
    return bool(_SCHEME.match(url) and is_clear and re.match(r"(\[[\w:.]+\]|[^:/?]*)(:\d+)?($|[/?])", address))


def _open_postgres(url: str) -> BaseStorage:
    if not _is_postgres_url(url):
        raise ArgumentError("Expected a storage such as postgresql://user@host:5432/db, with %40 for a password's @.")
    url = re.sub(r"^postgres(ql)?(?=:)", "postgresql+psycopg2", url)  # SQLAlchemy's default driver varies by release
    options: dict[str, Any] = {"pool_pre_ping": True, "connect_args": {"connect_timeout": _CONNECT_TIMEOUT_S}}
    try:
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
    except ImportError:
        raise SetupError("Expected a PostgreSQL driver. Install one with: pip install psycopg2-binary") from None
    with engine.begin() as connection:  # hosts that start together would race to create Optuna's tables
        connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
        return optuna.storages.get_storage(RDBStorage(url, engine_kwargs=options))


class _Journal(JournalFileBackend):
    """Survives a killed writer: the system frees its lock, and the next writer drops its torn line."""

    def __init__(self, path: Path) -> None:
        self._path, self._writing = path, FileLock(f"{path}.flock")
        super().__init__(str(path), lock_obj=self._writing)  # type: ignore[arg-type]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._writing:
            with self._path.open("r+b") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                if file.read(1) not in (b"", b"\n"):
                    file.seek(0)
                    file.truncate(file.read().rfind(b"\n") + 1)
            super().append_logs(logs)

    def read_logs(self, log_number_from: int) -> Any:
        with self._writing:  # or a reader could join the start of a torn line to the end of its replacement
            return list(super().read_logs(log_number_from))
