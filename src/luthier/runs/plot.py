"""Curves as SVG, which needs no script and follows the page's text colour."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from luthier.runs.history import History, Point, thinned

COLOURS = ("#2f7ed8", "#e07b1a", "#2aa876", "#c94f7c", "#8a6fd1", "#8c8c2a")
FIGURES = {
    "reward": "Reward",
    "accuracy": "Preference accuracy",
    "margin": "Margin",
    "loss": "Loss",
    "answer_tokens": "Tokens in an answer",
}
"""By their key in events."""
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 280, 48, 20, 12, 40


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


def curves(history: History, name: str = "loss") -> list[Curve]:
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
            parts += [
                f'<circle cx="{across(x)}" cy="{down(y)}" r="3.5" fill="{curve.colour}"/>' for x, y in curve.points
            ]
    legend = " ".join(
        '<span style="margin-right:1em"><span '
        f'style="color:{curve.colour}">{"●" if curve.marked else "━"}</span>&nbsp;{escape(curve.label)}</span>'
        for curve in curves
    )
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{y_name} by {x_name}" fill="currentColor" '
        f'font-size="12" style="width:100%;max-width:820px">{"".join(parts)}</svg><div>{legend}</div>'
    )
