"""A run's curves on one step axis, built up from its events."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from luthier.runs.events import EvalEvent, Event, PlanEvent, SampleEvent, StepEvent

Point = tuple[float, float]


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.plans: dict[int, PlanEvent] = {}
        self.steps: dict[tuple[int, int], StepEvent] = {}
        self.evaluations: dict[tuple[int, int], EvalEvent] = {}
        self.notices: list[str] = []
        self.samples: list[SampleEvent] = []
        """The last few."""
        self.phase = ""
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            match event["event"]:
                case "plan":
                    self.plans[event["stage"]] = event
                case "step":
                    self.steps[event["stage"], event["step"]] = event
                    self.phase = "Training"
                case "eval":
                    self.evaluations[event["stage"], event["step"]] = event
                case "sample":
                    self.samples = [*self.samples[-2:], event]
                case "phase":
                    self.phase = event["name"]
                case "notice" if event["text"] not in self.notices:
                    self.notices.append(event["text"])
                case "resume":  # What came after the checkpoint is about to happen again.
                    self.forget_after(event["stage"], event["step"])

    def forget_after(self, stage: int, step: int) -> None:
        self.steps = {key: each for key, each in self.steps.items() if key <= (stage, step)}
        self.evaluations = {key: each for key, each in self.evaluations.items() if key <= (stage, step)}

    @property
    def stage_lengths(self) -> dict[int, int]:
        """The last step of each stage."""
        return dict(self.steps.keys())

    def stage_starts(self) -> dict[int, int]:
        lengths = self.stage_lengths
        return {
            stage: sum(length for other, length in lengths.items() if other < stage)
            for stage in {*self.plans, *lengths}
        }

    def curve(self, name: str, *, held_out: bool = False) -> list[Point]:
        """One figure of the steps or the evaluations. A loss beside a reward says nothing, and is left out."""
        starts = self.stage_starts()
        events: Mapping[tuple[int, int], Mapping[str, Any]] = self.evaluations if held_out else self.steps
        return [
            (starts.get(stage, 0) + step, each[name])
            for (stage, step), each in events.items()
            if each.get(name) is not None and not (name == "loss" and "reward" in each)
        ]

    @property
    def training_loss(self) -> list[Point]:
        return self.curve("loss")

    @property
    def held_out_loss(self) -> list[Point]:
        return self.curve("loss", held_out=True)


def thinned(points: Sequence[Point], most: int = 500) -> list[Point]:
    """Means of neighbouring points, each at its true place on the axis."""
    size = -(-len(points) // most) or 1
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(sum(x for x, _ in group) / len(group), sum(y for _, y in group) / len(group)) for group in groups]
