"""The append-only event log."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_event(path: Path, name: str, fields: dict[str, Any]) -> Event:
    event: Event = finite({"event": name, "time": round(time.time(), 4), **fields})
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
    """Keeps a byte offset, and leaves an unfinished last line for the next call."""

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
        events = []
        for line in complete.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # A power cut can leave a block of zeros in the middle of the log.
        return [event for event in events if isinstance(event, dict) and "event" in event]


def last_events(path: Path) -> list[Event]:
    """Those in the end of the log, which is enough to tell a run's state however long it is."""
    return EventReader(path, max(0, path.stat().st_size - 100_000)).read() if path.exists() else []


def drop_unfinished_line(path: Path) -> None:
    path.touch()
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
