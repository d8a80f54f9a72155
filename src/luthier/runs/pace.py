"""Recent loss, speed and time left, from a run's step events."""

from collections import deque
from statistics import fmean
from typing import cast

from luthier.display import duration, gigabytes
from luthier.runs.events import StepEvent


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
