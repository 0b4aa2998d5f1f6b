"""Errors that say where in the user's input they arose."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.kernels.errors import ArgumentError


@contextmanager
def error_context(place: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, csv.Error) as error:
        kind = type(error) if isinstance(error, ArgumentError) else ArgumentError
        raise kind(f"{place}: {error}") from None
