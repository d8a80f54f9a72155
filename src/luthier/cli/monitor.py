"""A run's events as they happen: a live bar on a terminal, plain lines elsewhere."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from luthier.cli.printing import print_export, print_labelled, print_notes, print_plan, say
from luthier.display import visible
from luthier.runs import tuning_wording, wording
from luthier.runs.events import Event, StepEvent
from luthier.runs.history import Pace

SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_SAMPLES = 10, 60


class Monitor:
    def __init__(self, console: Console) -> None:
        self.console, self.pace = console, Pace(0)
        self._every: int | None = None
        self._live = Live(console=console, transient=True, refresh_per_second=4) if console.is_terminal else None
        self._last_line, self._last_sample = time.monotonic(), -math.inf

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def _line(self, text: str, *, always: bool = False) -> None:
        if always or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            say(self.console, text)
            self._last_line = time.monotonic()

    def _step(self, event: StepEvent) -> None:
        self.pace.add(event)
        total = self.pace.total_steps
        count, is_last = f"step {event['step']:,}/{total:,}", event["step"] == total
        is_due = is_last or bool(self._every and event["step"] % self._every == 0)
        if self._live and not is_due:
            bar = Table.grid(padding=(0, 2))
            bar.add_row(ProgressBar(total, event["step"], width=18), Text(f"{count}  {self.pace.line()}"))
            self._live.update(bar)
        elif is_due or not self._every:
            self._line(f"{count}  {self.pace.line()}", always=is_due or len(self.pace.recent) == 1)

    def __call__(self, event: Event) -> None:
        with suppress(OSError):  # A closed terminal or pipe must not end a run.
            self._show(event)

    def _show(self, event: Event) -> None:
        match event["event"]:
            case "plan":
                self.pace, self._every = Pace(event["steps"]), event.get("log_every")
                if event.get("revised"):
                    print_labelled(self.console, [wording.steps_line(event)])
                else:
                    print_plan(self.console, event, event["stage"], event["stages"])
            case "phase" if self._live:
                self._live.update(Spinner("dots", Text(visible(event["name"]))))
            case "phase":
                self._line(event["name"], always="time" in event and ":" not in event["name"])
            case "queued":
                self._line("Waiting for the other runs in this folder", always=True)
            case "resume":
                self._line(f"Going on after step {event['step']:,}", always=True)
            case "trial":
                self._line(tuning_wording.trial_line(event), always=True)
            case "export":
                print_export(self.console, event)
            case "notice":
                print_notes(self.console, [event["text"]])
            case "sample" if time.monotonic() - self._last_sample >= SECONDS_BETWEEN_SAMPLES:
                self._last_sample = time.monotonic()
                print_labelled(self.console, wording.drawn_lines(event, 100))
            case "step":
                self._step(event)
            case "eval" if 0 < event["step"] < self.pace.total_steps and event["loss"] is not None:
                scores = f"held-out loss {event['loss']:.3f}"
                if isinstance(reward := event.get("reward"), float):
                    scores = f"held-out reward {reward:.3g}"
                elif isinstance(accuracy := event.get("accuracy"), float):
                    scores += f", accuracy {accuracy:.1%}"
                else:
                    scores += f", exact match {event['exact_match']:.1%}"
                self._line(f"step {event['step']:,}: {scores}", always=True)


@contextmanager
def resumable(console: Console) -> Iterator[Monitor]:
    """A monitor for a command that goes on where it stopped when it is repeated."""
    try:
        with Monitor(console) as monitor:
            yield monitor
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise
