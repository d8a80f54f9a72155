"""Reading and packing the next step while an accelerator works on this one."""

from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class OneAhead(Generic[Item]):
    """Items, of which the next can be made early. It needs no thread, so nothing races with a checkpoint."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._next: Item | Exception | None = None

    def prepare(self) -> None:
        if self._next is None:
            try:
                self._next = next(self._items)
            except Exception as error:  # It is raised when its item is due.
                self._next = error

    def take(self) -> Item:
        self.prepare()
        item, self._next = self._next, None
        if isinstance(item, Exception):
            raise item
        assert item is not None
        return item
