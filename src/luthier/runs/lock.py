"""The lock that a run's writer holds. The system frees it when the process ends, however it ends."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from luthier.display import program, quoted_path, short_path
from luthier.errors import InputError

HANDED_OVER = "LUTHIER_LOCK"
"""Names a descriptor that holds the lock already, so that a detached run is never seen unlocked."""


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(folder: Path) -> bool:
    try:
        with (folder / ".lock").open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    inherited = os.environ.pop(HANDED_OVER, None)
    descriptor = int(inherited) if inherited else os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + 1  # Readers hold the lock for an instant to see whether it is free.
        while not _try(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                cause = "is running already."
                raise InputError(short_path(folder), cause, f"Follow it with: {program()} watch {quoted_path(folder)}")
            time.sleep(0.02)
        if not inherited:
            (folder / "stop").unlink(missing_ok=True)
        yield descriptor
    finally:
        os.close(descriptor)  # Closing, unlike unlocking, leaves the lock with any process that it was handed to.
