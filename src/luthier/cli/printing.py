"""Plans, progress and results in the terminal. Users' text is never read as markup or control codes."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from luthier.cli.parameters import print_json
from luthier.display import program, quoted_path, short_path, shorten, visible
from luthier.runs import samples, verdict_wording, wording
from luthier.runs.events import Event, StepEvent
from luthier.runs.history import Pace
from luthier.runs.plans import PlanSummary, Preview, PreviewSpan
from luthier.runs.results import Comparison, EvaluationReport, ExportReport, Result
from luthier.runs.run import ACTIVE, ROWS_TO_CHECK, Run

COLOURS = {"better": "green", "unclear": "yellow", "worse": "red", "broken": "red"}
SECONDS_BETWEEN_LINES, SECONDS_BETWEEN_SAMPLES = 10, 60


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go quiet where Rich would exit: a reader that has seen enough must not end a run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def open_console(*, stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    return console


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(visible(text), style), soft_wrap=True)


def print_labelled(console: Console, lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        console.print(Text.assemble((f"{label:<9}", "bold"), visible(text)), soft_wrap=True)


def make_table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, ruled: bool = False) -> Table:
    table = Table(show_lines=True, expand=True) if ruled else Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(visible(title)), overflow="fold", ratio=1 if ruled and title != "Loss" else None)
    for row in rows:
        table.add_row(*(Text(visible(str(cell))) for cell in row))
    return table


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    console.print(make_table(header, rows))


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        say(console, f"Note: {note}", "yellow")


def print_example(console: Console, example: Preview, title: str, limit: int) -> None:
    marked = "held out, with the scored part" if example.get("held_out") else "with the trained part"
    title += f" ({example['side']})" if "side" in example else ""
    marked = f"{marked} in ⟦ ⟧" if "expected" not in example else "a prompt for the model to answer"
    say(console, f"\n{title}, {marked}:", "bold")
    text, spans = Text(), example["spans"]
    for span in spans if len(spans) <= 9 else [*spans[:4], PreviewSpan(text=" … ", trained=False), *spans[-4:]]:
        content = visible(shorten(str(span["text"]), limit))
        text.append(f"⟦{content}⟧" if span["trained"] else content, "bold green" if span["trained"] else "dim")
    text.rstrip()
    console.print(text, soft_wrap=True)
    for picture in example.get("pictures", ()):
        say(console, wording.picture_text(picture), "dim")
    if expected := example.get("expected"):
        say(console, f"Expected, and not trained: {shorten(expected, limit)}")


def print_plan(console: Console, plan: PlanSummary, stage: int, stages: int, limit: int = 400) -> None:
    if stages > 1:
        say(console, f"\nStage {stage} of {stages}", "bold underline")
    print_labelled(console, wording.plan_lines(plan))
    for number, example in enumerate(plan["preview"], 1):
        print_example(console, example, f"Example {number}", limit)
    console.print()
    print_notes(console, plan["warnings"])


def _print_assessment(console: Console, result: Result | EvaluationReport) -> None:
    if "verdict" in result:
        headline, *reasons = verdict_wording.verdict_lines(result)
        say(console, headline, f"bold {COLOURS[result['verdict']['outcome']]}")
        for reason in reasons:
            say(console, reason)
        console.print()
    if "task" in result:
        print_table(console, *verdict_wording.task_table(result))
        print_labelled(console, verdict_wording.detail_lines(result))


def print_evaluation(console: Console, report: EvaluationReport) -> None:
    print_notes(console, report["warnings"])
    _print_assessment(console, report)
    if "loss" in report:  # A GGUF file gives only answers.
        console.print()
        print_table(console, *wording.evaluation_table(report))
        if labels := report.get("labels"):
            console.print()
            confused = [("Confused", f"{wanted} taken for {given} ({n})") for wanted, given, n in labels["confused"]]
            print_labelled(console, [*wording.label_lines(labels), *confused])
    if report.get("worst"):
        say(console, "\nWorst examples", "bold")
        header, rows = wording.worst_table(report["worst"])
        console.print(make_table(header, ([shorten(cell, 200) for cell in row] for row in rows), ruled=True))


def print_comparison(console: Console, report: Comparison) -> None:
    print_notes(console, report["warnings"])
    for conclusion in report["conclusions"]:
        say(console, conclusion, "bold")
    console.print()
    print_table(console, *verdict_wording.comparison_table(report))
    console.print()
    if report["settings"]:
        print_table(console, *verdict_wording.settings_table(report))
    else:
        say(console, "No settings differ.")


def print_export(console: Console, report: ExportReport) -> None:
    print_notes(console, report.get("warnings", []))
    print_labelled(console, wording.export_lines(report))


def _print_result(console: Console, run: Run) -> None:
    """One screen, with the verdict first. The report has the rest."""
    result = run.result
    before, after = result["before"], result["after"]
    console.print()
    if tuning := result.get("tuning"):
        print_table(console, *verdict_wording.trial_table(tuning))
        say(console, f"{verdict_wording.search_conclusion(tuning)}\n")
    if "task" in result:
        _print_assessment(console, result)
    else:
        say(console, verdict_wording.verdict_lines(result)[0], "bold")
    lines = [("Loss", "from {} to {}".format(*wording.score_lines(before, after)[0][1:]))] if after else []
    if after and "reward" in after:
        lines = [("Answers", short_path(samples.path_of(run)))]
    for sample in result["samples"]:
        prompt, answer = (shorten(" ".join(sample[key].split()), 44) for key in ("prompt", "after"))
        lines.append(("Sample", f"{prompt} → {answer}"))
    lines += [("Output", short_path(run.output)), ("Report", short_path(run.path / "report.html"))]
    if (run.path / ROWS_TO_CHECK).exists():
        lines.append(("Check", short_path(run.path / ROWS_TO_CHECK)))
    print_labelled(console, [*lines, ("Next", f"{program()} chat {quoted_path(run.path)} --compare")])


def print_ending(console: Console, run: Run, *, as_json: bool) -> None:
    status, name = run.status, quoted_path(run.path)
    if not run.events_path.exists():
        print_notes(console, [f"{short_path(run.events_path)} is missing, and with it the run's curves."])
    if status == "done":
        _print_result(console, run)
    elif status in ACTIVE:
        commands = [("Follow", f"{program()} watch {name}"), ("Stop", f"{program()} stop {name}")]
        print_labelled(console, [("Run", f"{short_path(run.path)} is {status}"), *commands])
    else:
        say(console, run.result.get("error", "") if status == "failed" else f"The run has {status}.", "bold")
        print_labelled(console, [("Go on", run.resume_command)])
    if as_json:
        print_json({"run": str(run.path), **({} if status in ACTIVE else run.result), "status": status})


class Monitor:
    """Shows a run's events as they happen: a live bar on a terminal, plain lines elsewhere."""

    def __init__(self, console: Console) -> None:
        self.console, self.pace = console, Pace()
        self._every: int | None = None
        self._live = Live(console=console, transient=True, refresh_per_second=4) if console.is_terminal else None
        self._last_line, self._last_sample = time.monotonic(), -math.inf

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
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
                self.pace, self._every = Pace(event), event.get("log_every")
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
                self._line(verdict_wording.trial_line(event), always=True)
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
                elif "exact_match" in event:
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
