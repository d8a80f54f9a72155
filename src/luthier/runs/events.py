"""The events of a run, as `events.jsonl` holds them and listeners receive them. A number that is not finite is null."""

from typing import Literal, NotRequired, TypedDict

from luthier.runs.plans import Estimate, PlanSummary
from luthier.runs.results import Ending, ExportReport, ScoreSummary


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


class PositionEvent(Position):
    event: Literal["resume", "skipped", "checkpoint"]
    path: NotRequired[str]


class PlanEvent(Timed, PlanSummary):
    event: Literal["plan"]
    stage: int
    stages: int


class PhaseEvent(Timed):
    event: Literal["phase"]
    name: str


class NoticeEvent(Timed):
    event: Literal["notice"]
    text: str


class StartEvent(Timed):
    event: Literal["queued", "start"]
    pid: NotRequired[int]


class ExportEvent(Timed, ExportReport):
    event: Literal["exporting", "export"]


class EndEvent(Timed, Ending):
    event: Literal["done", "stopped", "failed"]
    estimate: NotRequired[Estimate]
    """Of a dry run on several ranks."""


Event = (
    StartEvent | PlanEvent | PhaseEvent | NoticeEvent | StepEvent | EvalEvent | PositionEvent | ExportEvent | EndEvent
)
