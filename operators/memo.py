"""Prepared launches, by everything about a call but its addresses. The oldest make way for new ones."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

MOST_LAUNCHES = 4096

launches: dict[Hashable, Callable[..., Any]] = {}  # a plain dict, since every call reads it
_writing = Lock()


def remember(key: Hashable, launch: Callable[..., Any]) -> None:
    with _writing:
        if len(launches) >= MOST_LAUNCHES:
            for old in list(launches)[: MOST_LAUNCHES // 8]:
                launches.pop(old, None)
        launches[key] = launch
