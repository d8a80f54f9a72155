"""The append-only event log."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from luthier.runs.events import Event


def finite(value: Any) -> Any:
    """The value with null for each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_event(path: Path, fields: Mapping[str, Any]) -> Event:
    event: Event = finite({"event": fields["event"], "time": round(time.time(), 4), **fields})
    line = (json.dumps(event) + "\n").encode()
    with path.open("ab", buffering=0) as log:
        size = log.tell()
        try:
            if log.write(line) != len(line):
                raise OSError(28, os.strerror(28), str(path))
        except OSError:
            log.truncate(size)
            raise
    return event


class EventReader:
    """Reads the events that are new since its last call, and leaves an unfinished line for the next."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset

    def read(self) -> list[Event]:
        try:
            with self.path.open("rb") as log:
                log.seek(self.offset)
                content = log.read()
        except FileNotFoundError:
            return []
        complete = content[: content.rfind(b"\n") + 1]
        self.offset += len(complete)
        events: list[Any] = []
        for line in complete.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # A power cut can leave a block of zeros in the middle of the log.
        return [cast(Event, event) for event in events if isinstance(event, dict) and "event" in event]


def last_events(path: Path) -> list[Event]:
    """The events at the end of the log, which tell a run's state however long it is."""
    return EventReader(path, max(0, path.stat().st_size - 100_000)).read() if path.exists() else []


def drop_unfinished_line(path: Path) -> None:
    path.touch()
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
