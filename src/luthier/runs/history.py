"""A run's curves, speed and time left, built up from its events."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, cast

from luthier.display import duration, gigabytes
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


class Pace:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.recent: deque[StepEvent] = deque(maxlen=20)

    def add(self, step: StepEvent) -> None:
        self.recent.append(step)

    @property
    def step(self) -> int:
        return self.recent[-1]["step"] if self.recent else 0

    @property
    def tokens_per_second(self) -> float:
        return sum(step["tokens"] for step in self.recent) / max(1e-9, sum(step["seconds"] for step in self.recent))

    @property
    def seconds_left(self) -> float:
        return sum(step["seconds"] for step in self.recent) / len(self.recent) * (self.total_steps - self.step)

    def line(self) -> str:
        last = self.recent[-1]
        loss = "not finite" if last["loss"] is None else f"{last['loss']:.3f}"
        figures = f"loss {loss}  {self.tokens_per_second:,.0f} tokens/s"
        if "reward" in last:  # GRPO's loss says nothing of its progress.
            rewards = [cast(dict[str, float], step)["reward"] for step in self.recent]
            figures = f"reward {rewards[-1]:.3g}, lately {fmean(rewards):.3g}  {last['seconds']:.3g} s a step"
        return f"{figures}  {gigabytes(last['memory_bytes'])}  {duration(self.seconds_left)} left"
