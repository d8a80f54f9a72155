"""Runs, previews and verdicts as a notebook shows them."""

import sys
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from luthier.runs.events import Event
from luthier.runs.history import History, Pace, plots
from luthier.runs.templating import templates

SECONDS_BETWEEN_UPDATES = 0.5


def _framed(macro: str, *arguments: Any) -> str:
    content = getattr(templates().get_template("notebook.html").module, macro)(*arguments)
    style = (files("luthier.runs") / "templates" / "parts.css").read_text(encoding="utf-8")
    # MathJax would typeset whatever a row has between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:860px"><style>{style}</style>{content}</div>'


def run_html(run: Any) -> str:
    status = run.status
    result = run.result if status != "running" else {}
    return _framed("run", run.path.name, status, result, plots(History(run.events())))


class ShownPlan(dict[str, Any]):
    """What `inspect` and `dry_run` return."""

    def _repr_html_(self) -> str:
        return _framed("preview", self.get("stages", [self]))


class ShownEvaluation(dict[str, Any]):
    def _repr_html_(self) -> str:
        return _framed("evaluation", self)


class ShownComparison(dict[str, Any]):
    def _repr_html_(self) -> str:
        return _framed("comparison", self)


class _Progress:
    """One output of the cell, drawn again as events come."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)
        self._history, self._pace, self._drawn = History(), Pace(), 0.0

    def __call__(self, event: Event) -> None:
        history, pace = self._history, self._pace
        history.add([event])
        if event["event"] == "plan":
            pace = self._pace = Pace(event)
        elif event["event"] == "step":
            pace.add(event)
        has_ended = event["event"] in ("done", "stopped", "failed")
        is_frequent = event["event"] in ("step", "sample") or ":" in str(event.get("name"))
        if is_frequent and time.monotonic() - self._drawn < SECONDS_BETWEEN_UPDATES:
            return
        line = event["event"].capitalize() if has_ended else history.phase
        if pace.recent:
            figures = f" · {pace.line()}" if line == "Training" else ""
            line += f" · step {pace.step:,} of {pace.total_steps:,}{figures}"
        notes = [text for plan in history.plans.values() for text in plan["warnings"]] + history.notices(event["event"])
        drawn = [] if event["event"] == "done" else plots(history)  # A finished run shows its own.
        shown = _framed("progress", line, pace, notes, drawn, history.samples[-1:])
        self._output.update({"text/html": shown, "text/plain": line}, raw=True)
        self._drawn = time.monotonic()


def live_progress() -> Callable[[Event], None] | None:
    """A listener that draws a run's progress, if this is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _Progress() if getattr(shell, "kernel", None) else None
