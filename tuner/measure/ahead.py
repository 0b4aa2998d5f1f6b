"""Preparing the next problem while the card is busy with this one."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


class Ahead(Iterator[Item]):
    """An iterator whose next item can be made early."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = iter(items)
        self._fetched: list[Item] = []

    def fetch(self) -> None:
        self._fetched = self._fetched or list(islice(self._items, 1))

    def __next__(self) -> Item:
        return self._fetched.pop() if self._fetched else next(self._items)
