"""The predictions made so far, kept beside the output so that an interrupted `predict` can go on."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from luthier.display import short_path
from luthier.errors import InputError
from luthier.prediction.answering import Prediction

VERSION, SECONDS_BETWEEN_SYNCS = 1, 5


class Journal:
    """A first line that says whose it is, then a line for each row in order."""

    def __init__(self, file: IO[bytes], path: Path, identity: str) -> None:
        self.file, self.count, self._synced = file, 0, time.monotonic()
        self._header = (json.dumps({"luthier_predictions": VERSION, "of": identity}) + "\n").encode()
        file.seek(0)
        first = file.readline(1000)
        if first != self._header:
            is_unused = first.startswith(b'{"luthier_predictions"') and not file.read(1)
            if not (is_unused or self._header.startswith(first)):
                cause = "holds unfinished predictions for other data, another model or other settings."
                raise InputError(
                    short_path(path), cause, "Repeat that command, remove this file, or pick another --out."
                )
            file.truncate(0)
            file.write(self._header)
            file.flush()
        end = len(self._header)
        for _ in self:
            self.count, end = self.count + 1, file.tell()
        file.truncate(end)

    def __iter__(self) -> Iterator[Prediction]:
        """The predictions up to the first line that a crash has left torn."""
        self.file.seek(len(self._header))
        while (line := self.file.readline()).endswith(b"\n"):
            try:
                prediction = Prediction(*json.loads(line))
            except (ValueError, TypeError):
                return
            yield prediction

    def append(self, prediction: Prediction) -> None:
        self.file.write((json.dumps(prediction) + "\n").encode())
        self.file.flush()
        self.count += 1
        if time.monotonic() - self._synced > SECONDS_BETWEEN_SYNCS:
            os.fsync(self.file.fileno())
            self._synced = time.monotonic()


def journal_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


@contextmanager
def open_journal(out: Path, identity: str) -> Iterator[Journal]:
    """It is removed if the block succeeds, or has added nothing to keep."""
    path = journal_path(out)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"--out {short_path(out)}", "another process is writing it.", "Wait for that one."
            ) from None
        journal = Journal(file, path, identity)
        try:
            yield journal
        except BaseException:
            if not journal.count:
                path.unlink()
            raise
        path.unlink()
