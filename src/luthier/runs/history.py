"""A run's curves, speed and time left, built up from its events, and plots of them."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import fmean
from typing import Any, NamedTuple, cast

from luthier.display import duration, gigabytes
from luthier.runs.events import EvalEvent, Event, PlanEvent, SampleEvent, StepEvent

Point = tuple[float, float]
COLOURS = ("#2f7ed8", "#e07b1a", "#2aa876", "#c94f7c", "#8a6fd1", "#8c8c2a")
FIGURES = {
    "reward": "Reward",
    "success": "Share of episodes that succeed",
    "calls": "Calls in an episode",
    "accuracy": "Preference accuracy",
    "margin": "Margin",
    "loss": "Loss",
    "answer_tokens": "Tokens in an answer",
}
"""By their key in events."""
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 280, 48, 20, 12, 40


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.plans: dict[int, PlanEvent] = {}
        self.steps: dict[tuple[int, int], StepEvent] = {}
        self.evaluations: dict[tuple[int, int], EvalEvent] = {}
        self._notices: dict[str, bool] = {}
        """Each with whether the verdict takes its place."""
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
                case "notice":
                    self._notices[event["text"]] = event.get("until_verdict", False)
                case "resume":  # What came after the checkpoint is about to happen again.
                    self.forget_after(event["stage"], event["step"])

    def notices(self, status: str) -> list[str]:
        return [text for text, until_verdict in self._notices.items() if not (until_verdict and status == "done")]

    def forget_after(self, stage: int, step: int) -> None:
        self.steps = {key: each for key, each in self.steps.items() if key <= (stage, step)}
        self.evaluations = {key: each for key, each in self.evaluations.items() if key <= (stage, step)}

    @property
    def stage_lengths(self) -> dict[int, int]:
        """The last step of each stage."""
        return dict(self.steps.keys())

    def curve(self, name: str, *, held_out: bool = False) -> list[Point]:
        """One figure of the steps or the evaluations. A loss beside a reward says nothing, and is left out."""
        lengths = self.stage_lengths
        stages = {*self.plans, *lengths}
        starts = {stage: sum(length for other, length in lengths.items() if other < stage) for stage in stages}
        events: Mapping[tuple[int, int], Mapping[str, Any]] = self.evaluations if held_out else self.steps
        return [
            (starts.get(stage, 0) + step, each[name])
            for (stage, step), each in events.items()
            if each.get(name) is not None and not (name == "loss" and "reward" in each)
        ]


def thinned(points: Sequence[Point], most: int = 500) -> list[Point]:
    """Means of neighbouring points, each at its true place on the axis."""
    size = -(-len(points) // most) or 1
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(sum(x for x, _ in group) / len(group), sum(y for _, y in group) / len(group)) for group in groups]


class Pace:
    def __init__(self, plan: PlanEvent | None = None) -> None:
        self.total_steps = plan["steps"] if plan else 0
        self._runs = plan.get("task", {}).get("folds", 1) if plan else 1
        """With the folds' models, which each take fewer, the steps are taken that many times."""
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
        return fmean(step["seconds"] for step in self.recent) * (self._runs * self.total_steps - self.step)

    def line(self) -> str:
        last = self.recent[-1]
        loss = "not finite" if last["loss"] is None else f"{last['loss']:.3f}"
        figures = f"loss {loss}  {self.tokens_per_second:,.0f} tokens/s"
        if "reward" in last:  # GRPO's loss says nothing of its progress.
            rewards = [cast(dict[str, float], step)["reward"] for step in self.recent]
            figures = f"reward {rewards[-1]:.3f}, recent mean {fmean(rewards):.3f}  {last['seconds']:.3g} s a step"
        return f"{figures}  {gigabytes(last['memory_bytes'])}  {duration(self.seconds_left)} left"


class Curve(NamedTuple):
    label: str
    points: Sequence[Point]
    colour: str
    marked: bool = False
    joined: bool = True


def _ticks(bottom: float, top: float, *, whole: bool = False) -> list[float]:
    span = top - bottom
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    step = max(step, 1) if whole else step
    return [index * step for index in range(math.floor(bottom / step), math.ceil(top / step - 1e-9) + 1)]


def curves(history: History, name: str) -> list[Curve]:
    return [
        Curve("training", history.curve(name), COLOURS[0]),
        Curve("held out", history.curve(name, held_out=True), COLOURS[1], marked=True),
    ]


def step_plots(by_figure: Mapping[str, Sequence[Curve]]) -> list[tuple[str, str]]:
    """The title and the plot of each figure that has points."""
    drawn = ((FIGURES[name], line_plot(each, FIGURES[name], "step")) for name, each in by_figure.items())
    return [(title, svg) for title, svg in drawn if svg]


def plots(history: History) -> list[tuple[str, str]]:
    return step_plots({name: curves(history, name) for name in FIGURES})


def line_plot(curves: Sequence[Curve], y_name: str, x_name: str, *, from_zero: bool = True) -> str:
    """SVG, which needs no script and follows the page's text colour."""
    curves = [curve._replace(points=thinned(curve.points)) for curve in curves if curve.points]
    if not curves:
        return ""
    last = max(1, *(x for curve in curves for x, _ in curve.points))
    heights = [y for curve in curves for _, y in curve.points]
    top = max(1e-6, *heights)
    y_ticks = _ticks(min(0, *heights) if from_zero else min(*heights, 0.95 * top), top)

    def across(x: float) -> str:
        return f"{LEFT + x / last * (WIDTH - LEFT - RIGHT):.1f}"

    def down(y: float) -> str:
        return f"{HEIGHT - BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - TOP - BOTTOM):.1f}"

    parts = [f'<text x="{WIDTH / 2}" y="{HEIGHT - 4}" text-anchor="middle">{x_name}</text>']
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {down(y)}H{WIDTH - RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{down(y)}" dy="4" text-anchor="end">{y:.3g}</text>')
    for x in (x for x in _ticks(0, last, whole=True) if x <= last):
        parts.append(f'<text x="{across(x)}" y="{HEIGHT - BOTTOM + 18}" text-anchor="middle">{x:,.0f}</text>')
    for curve in curves:
        line = " ".join(f"{across(x)},{down(y)}" for x, y in curve.points)
        dashes = ' stroke-dasharray="5 5"' if curve.marked else ""
        # Before and after alone say nothing about the way between.
        if not curve.marked or (curve.joined and len(curve.points) > 2):
            parts.append(f'<polyline points="{line}" fill="none" stroke="{curve.colour}" stroke-width="1.6"{dashes}/>')
        if curve.marked or len(curve.points) == 1:
            dots = (f'<circle cx="{across(x)}" cy="{down(y)}" r="3.5" fill="{curve.colour}"/>' for x, y in curve.points)
            parts.extend(dots)
    legend = " ".join(
        '<span style="margin-right:1em"><span '
        f'style="color:{curve.colour}">{"●" if curve.marked else "━"}</span>&nbsp;{escape(curve.label)}</span>'
        for curve in curves
    )
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{y_name} by {x_name}" fill="currentColor" '
        f'font-size="12" style="width:100%;max-width:820px">{"".join(parts)}</svg><div>{legend}</div>'
    )


def scatter_plot(points: Sequence[Sequence[float]], x_name: str, y_name: str) -> str:
    """Both axes have one scale, so that the points of a perfect model lie on the diagonal."""
    values = [value for point in points for value in point]
    ticks, side = _ticks(min(values), max(*values, min(values) + 1e-6)), HEIGHT - TOP - BOTTOM + 60
    left, bottom = LEFT + 24, TOP + side

    def along(value: float) -> float:
        return round((value - ticks[0]) / (ticks[-1] - ticks[0]) * side, 1)

    parts = [
        f'<path d="M{left} {bottom}l{side} -{side}" stroke="currentColor" stroke-dasharray="5 5" opacity="0.5"/>',
        f'<text x="{left + side / 2}" y="{bottom + 36}" text-anchor="middle">{x_name}</text>',
        f'<text transform="translate(12 {TOP + side / 2}) rotate(-90)" text-anchor="middle">{y_name}</text>',
    ]
    for tick in ticks:
        x, y = left + along(tick), bottom - along(tick)
        parts.append(f'<path d="M{left} {y}h{side}M{x} {TOP}v{side}" stroke="currentColor" opacity="0.15"/>')
        parts.append(f'<text x="{left - 8}" y="{y}" dy="4" text-anchor="end">{tick:g}</text>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick:g}</text>')
    dot = f'r="3" fill="{COLOURS[1]}" opacity="0.6"'
    parts += [f'<circle cx="{left + along(x)}" cy="{bottom - along(y)}" {dot}/>' for x, y in points]
    return (
        f'<svg viewBox="0 0 {left + side + RIGHT} {bottom + BOTTOM}" role="img" aria-label="{y_name} by {x_name}" '
        f'fill="currentColor" font-size="12" style="width:100%;max-width:420px">{"".join(parts)}</svg>'
    )
