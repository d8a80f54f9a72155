"""The events of a run, and the append-only log that holds them."""

import json
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from luthier.runs.plans import Estimate, PlanSummary
from luthier.runs.results import Ending, ExportReport, ScoreSummary, Trial


class Timed(TypedDict):
    time: NotRequired[float]
    """Added by the log. The phases before a run exists have none."""


class Position(Timed):
    stage: int
    step: int
    overall_step: int


class StepCounts(TypedDict):
    examples: int
    tokens: int
    trained_tokens: int
    computed_tokens: int


class StepStats(StepCounts):
    """What a step measured. An objective adds its other terms."""

    loss: float
    lr: float
    grad_norm: float


class StepEvent(Position, StepStats):
    event: Literal["step"]
    steps: int
    memory_bytes: int
    seconds: float


class EvalEvent(Position, ScoreSummary):
    event: Literal["eval"]


class ShownAnswer(TypedDict):
    answer: str
    reward: float | None


class SampleEvent(Position):
    """One of a step's prompts, with its best answer and its worst."""

    event: Literal["sample"]
    prompt: str
    answers: list[ShownAnswer]


class PositionEvent(Position):
    event: Literal["resume", "skipped", "checkpoint"]
    path: NotRequired[str]


class PlanEvent(Timed, PlanSummary):
    event: Literal["plan"]
    stage: int
    stages: int
    revised: NotRequired[bool]
    """It follows the stage's first plan, with the steps fitted to `--minutes`."""


class PhaseEvent(Timed):
    event: Literal["phase"]
    name: str


class NoticeEvent(Timed):
    event: Literal["notice"]
    text: str
    until_verdict: NotRequired[bool]
    """The verdict says the same, and says it better."""


class TrialEvent(Timed, Trial):
    event: Literal["trial"]


class StartEvent(Timed):
    event: Literal["queued", "start"]
    pid: NotRequired[int]
    began: NotRequired[float]
    """When the command was given, or a queued run's turn came."""


class ExportEvent(Timed, ExportReport):
    event: Literal["exporting", "export"]


class EndEvent(Timed, Ending):
    event: Literal["done", "stopped", "failed"]
    estimate: NotRequired[Estimate]
    """Of a dry run on several ranks."""


Event = (
    StartEvent
    | PlanEvent
    | PhaseEvent
    | NoticeEvent
    | StepEvent
    | EvalEvent
    | SampleEvent
    | PositionEvent
    | TrialEvent
    | ExportEvent
    | EndEvent
)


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
            with suppress(ValueError):  # A power cut can leave a block of zeros in the middle of the log.
                events.append(json.loads(line))
        return [cast(Event, event) for event in events if isinstance(event, dict) and "event" in event]


def last_events(path: Path) -> list[Event]:
    """The events at the end of the log, which tell a run's state however long it is."""
    return EventReader(path, max(0, path.stat().st_size - 100_000)).read() if path.exists() else []


def drop_unfinished_line(path: Path) -> None:
    path.touch()
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
