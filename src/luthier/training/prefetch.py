"""Reading and packing the next step while an accelerator works on this one."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

AHEAD_ON = ("cuda",)
"""A CPU has no idle core to gain from."""
Item = TypeVar("Item")


def one_ahead(items: Iterator[Item], device: torch.device) -> Generator[Item, None, None]:
    """The items, each made in a thread while the last is used. An error is raised when its item is due."""
    if device.type not in AHEAD_ON:
        yield from items
        return

    def pick_device() -> None:
        if device.type == "cuda":  # Each thread has a current GPU of its own, which pinning memory would wake.
            torch.cuda.set_device(device)

    with ThreadPoolExecutor(1, initializer=pick_device) as thread:
        pending = thread.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = thread.submit(next, items, None)
            yield item
