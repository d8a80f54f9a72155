"""The predictions made so far, kept beside the output so that an interrupted `predict` can go on."""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from luthier.display import short_path
from luthier.errors import InputError
from luthier.prediction.answering import Prediction

VERSION, SECONDS_BETWEEN_SYNCS = 2, 5
OPENING = b'{"luthier_predictions"'


def _change(stored_line: bytes, header: Mapping[str, Any]) -> str | None:
    """What the stored predictions were made with that is otherwise now. Version 1 did not record the conditions."""
    with suppress(ValueError, LookupError, TypeError):
        stored = json.loads(stored_line)
        if stored["luthier_predictions"] <= VERSION and stored["of"] == header["of"]:
            then = stored.get("conditions", header["conditions"])
            changed = [name for name, now in header["conditions"].items() if then[name] != now]
            was = f" ({then['precision']})" if changed == ["precision"] else ""
            return f"another {' and '.join(changed)}{was}" if changed else None
    return "other data, another model or other settings"


class Journal:
    """A first line that says whose it is, then a line for each row in order."""

    def __init__(self, file: IO[bytes], path: Path, identity: str, conditions: Mapping[str, str]) -> None:
        self.file, self.count, self._synced = file, 0, time.monotonic()
        header = {"luthier_predictions": VERSION, "of": identity, "conditions": dict(conditions)}
        file.seek(0)
        self._header = file.readline(10_000)
        has_rows, is_ours = bool(file.read(1)), OPENING.startswith(self._header[: len(OPENING)])
        if is_ours and not has_rows:
            self._header = (json.dumps(header) + "\n").encode()
            file.truncate(0)
            file.write(self._header)
            file.flush()
        elif change := _change(self._header, header):
            fix = "Repeat that command as it was, remove this file, or pick another --out."
            raise InputError(short_path(path), f"holds unfinished predictions for {change}.", fix)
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
def open_journal(out: Path, identity: str, conditions: Mapping[str, str]) -> Iterator[Journal]:
    """It is removed if the block succeeds, or has added nothing to keep."""
    path = journal_path(out)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"--out {short_path(out)}", "another process is writing it.", "Wait for that one."
            ) from None
        journal = Journal(file, path, identity, conditions)
        try:
            yield journal
        except BaseException:
            if not journal.count:
                path.unlink()
            raise
        path.unlink()
