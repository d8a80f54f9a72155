"""The events of a run, as `events.jsonl` holds them and listeners receive them. A number that is not finite is null."""

from typing import Literal, NotRequired, TypedDict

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
