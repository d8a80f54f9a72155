"""The Runs tab: every run in the workspace, and one of them live."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, groupby, islice
from pathlib import Path
from typing import Any

import gradio as gr

import luthier
from luthier.display import Progress
from luthier.errors import InputError, first_line
from luthier.runs.history import COLOURS, FIGURES, Curve, step_plots
from luthier.runs.overview import overview
from luthier.runs.run import ROWS_TO_CHECK, Run, is_locked
from luthier.storage import digest
from luthier.web import models
from luthier.web.apart import call_apart
from luthier.web.correcting import Corrections, answer_column, known_answers
from luthier.web.jobs import BackgroundJob
from luthier.web.live import LiveRun, follow
from luthier.web.markup import AS_TYPED, QUIETLY, Update, error_html, explain, html, panel
from luthier.web.workspace import Workspace, require_no_risks

SECONDS_BETWEEN_LOOKS, MOST_OVERLAID = 3.0, len(COLOURS) - 1
KEEP_IN_ADDRESS = "(run) => { if (run) history.replaceState(null, '', '?run=' + encodeURIComponent(run)); }"
PICK_A_RUN = f"""element.addEventListener('click', (event) => {{
  const run = event.target.closest('[data-run]')?.dataset.run;
  if (!run) return;
  ({KEEP_IN_ADDRESS})(run);  // A reload may come before the reply.
  trigger('click', {{run}});
}});"""
KEEP_OVERLAY = "(names) => { sessionStorage.setItem('luthier-overlay', JSON.stringify(names ?? [])); }"
RECALL_OVERLAY = "() => sessionStorage.getItem('luthier-overlay') ?? '[]'"
ROWS_OF_A_KIND = 10


def overlay(runs: Sequence[LiveRun]) -> dict[str, list[Curve]]:
    """By figure, one colour a run: a line for its training, and dots for its held-out rows."""
    if len(runs) == 1:
        return runs[0].curves
    return {
        name: [
            curve._replace(colour=colour, label=live.run.path.name + (", held out" if curve.marked else ""))
            for live, colour in zip(runs, cycle(COLOURS))
            for curve in live.curves.get(name, ())
        ]
        for name in FIGURES
    }


def _stamp(run: Run) -> list[object]:
    """It changes whenever anything does that is shown of the run."""
    paths = run.events_path, run.path / "report.html", run.path / "stop"
    return [is_locked(run.path), *(path.stat().st_mtime_ns if path.exists() else 0 for path in paths)]


def _rows_to_mend(path: Path | None) -> list[list[str]]:
    if path is None:
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        kinds = groupby(islice(csv.reader(file), 1, None), lambda row: row[0])
        return [row[:4] for _, rows in kinds for row in islice(rows, ROWS_OF_A_KIND)]


def _listed(run: Run) -> Mapping[str, object]:
    try:
        return overview(run)
    except Exception:  # One damaged run must not hide the others.
        return {"name": run.path.name, "status": "damaged"}


class RunsTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.selected = gr.Textbox(visible="hidden")
        with gr.Row(elem_id="runs"):
            with gr.Column(scale=1, min_width=270):
                self.list = panel(js_on_load=PICK_A_RUN, elem_id="run-list")
            with gr.Column(scale=3, min_width=320, elem_id="details"):
                self.progress = panel(elem_id="progress")
                with gr.Row(elem_classes="actions"):
                    self.stop = gr.Button("Stop", variant="stop", size="md", visible=False)
                    self.resume = gr.Button("Resume", variant="primary", size="md", visible=False)
                self.problem = panel()
                self.outcome = panel(elem_id="outcome")
                self.mend = panel(elem_id="mend")
                self.corrections = Corrections(workspace, self.selected, "mend")
                self.plot = panel(elem_id="plot")
                self.others = gr.Dropdown(
                    [], value=[], multiselect=True, max_choices=MOST_OVERLAID, label="Overlay other runs"
                )
                self.side_by_side = panel(elem_id="side-by-side")
                with gr.Column(elem_id="comparer"):
                    self.comparing = BackgroundJob(
                        "Compare them on the same rows", "compare", about=[self.selected, self.others]
                    )
                with gr.Accordion("Log", open=False):
                    self.log = panel(elem_id="log")
                with gr.Accordion("What is trained", open=False):
                    self.plan = panel()
        self.sent = gr.Textbox("{}", visible="hidden")
        """A digest of what each view holds in this browser."""
        self.timer = gr.Timer(SECONDS_BETWEEN_LOOKS, active=False)
        """It runs only while this tab is open."""

    def connect(self, page: Any) -> None:
        def pick(selected: str, others: list[str] | None, event: gr.EventData) -> tuple[str, list[str], str]:
            """A run that is overlaid changes places with the one that was shown."""
            before, name = self.shown_run(selected), str(event.run)
            return name, [each for each in (before if x == name else x for x in others or ()) if each], ""

        def recall(stored: str) -> Any:
            names = list(self.workspace.runs())
            return gr.update(choices=names, value=[name for name in json.loads(stored) if name in names])

        looks = [self.timer.tick, self.selected.change, self.others.change, page.load]
        views = {self.list, self.progress, self.plot, self.outcome, self.mend, self.log, self.plan}
        views |= {self.stop, self.resume, self.others, self.side_by_side, self.sent}
        inputs = [self.selected, self.others, self.sent]
        gr.on(looks, self._look, inputs, views, trigger_mode="always_last", concurrency_limit=4, **AS_TYPED)
        self.list.click(pick, [self.selected, self.others], [self.selected, self.others, self.problem], **AS_TYPED)
        page.load(recall, self.sent, self.others, js=RECALL_OVERLAY, **AS_TYPED)
        self.others.change(None, self.others, js=KEEP_OVERLAY)
        self.comparing.connect(page, [], self._compare)
        self.corrections.connect(page)
        self.stop.click(self._stop, self.selected, self.problem, **QUIETLY)
        self.resume.click(self._resume, self.selected, [self.problem, self.resume], **QUIETLY)

    def shown_run(self, selected: str | None) -> str | None:
        """The selected run, or else the newest."""
        names = list(self.workspace.runs())
        return selected if selected in names else next(iter(names), None)

    def visit(self, selected: str, request: gr.Request) -> tuple[Any, Any]:
        """A reply that repeated the selected run could undo a click that came meanwhile."""
        name = self.shown_run(selected or request.query_params.get("run"))
        return gr.skip() if name == selected else name, gr.Timer(active=True)

    def _look(self, selected: str, others: list[str] | None, sent: str) -> Update:
        """The views that have changed. The others are not sent, so that an open list is left alone."""
        before, runs = json.loads(sent), self.workspace.runs()
        stamp = digest([selected, others, {name: _stamp(run) for name, run in runs.items()}])
        if before.get("stamp") == stamp:
            return {self.sent: gr.skip()}
        views = self._views(selected, others)
        now = {str(view._id): digest(content)[:8] for view, content in views.items()} | {"stamp": stamp}
        changed = {view: content for view, content in views.items() if before.get(str(view._id)) != now[str(view._id)]}
        return changed | {self.sent: json.dumps(now)}

    def _views(self, selected: str, others: list[str] | None) -> Update:
        runs, name = self.workspace.runs(), self.shown_run(selected)
        shown: Update = {self.list: html().run_list({key: _listed(run) for key, run in runs.items()}, name)}
        if name is None:
            return shown
        shown[self.others] = gr.update(choices=list(runs), visible=len(runs) > 1)
        try:
            compared = [runs[other] for other in others or () if other in runs and other != name]
            return shown | self._details(follow(self.workspace.run(name)), compared)
        except Exception as error:
            cause = explain(error)
            if not isinstance(error, InputError):
                cause = f"{name}: cannot be shown, since its files are damaged ({first_line(error)})."
            shown |= dict.fromkeys((self.plot, self.outcome, self.mend, self.log, self.plan, self.side_by_side), "")
            shown |= {button: gr.update(visible=False) for button in (self.stop, self.resume)}
            return shown | {self.progress: html().problem(cause)}

    def _details(self, live: LiveRun, others: Sequence[Run]) -> Update:
        state, compared, problems = live.state(), [], ""
        for other in others:
            try:
                compared.append(follow(other))
            except Exception:
                problems += str(html().problem(f"{other.path.name}: cannot be overlaid, since its files are damaged."))
        status, figures = state["status"], {run.path.name: _listed(run) for run in (live.run, *others)}
        report, mend = (self.workspace.shared_copy(live.run, name) for name in ("report.html", ROWS_TO_CHECK))
        links = [path and self.workspace.download(path) for path in (report, mend)]
        to_mend, names = _rows_to_mend(mend) if status == "done" else [], known_answers(state["result"])
        return {
            self.progress: html().progress(live.run.path.name, state, links[0]),
            self.plot: str(html().plots(step_plots(overlay([live, *compared])), state["samples"])) + problems,
            self.side_by_side: html().side_by_side(figures) if others else "",
            self.outcome: html().outcome(state["result"], bool(to_mend)) if status == "done" else "",
            self.mend: html().to_mend(to_mend, links[1], names, answer_column(live.run)) if to_mend else "",
            self.log: html().log(live.log(), live.printed() if status in ("crashed", "failed") else ""),
            self.plan: html().trained(state["plan"], (live.run.path / "recipe.yaml").read_text(errors="replace")),
            self.stop: gr.update(visible=status in ("running", "queued"), interactive=not live.run.stop_requested),
            self.resume: gr.update(visible=status in ("stopped", "failed", "crashed")),
        }

    def _compare(self, progress: Progress, selected: str, others: list[str] | None) -> str:
        names = dict.fromkeys([self.shown_run(selected), *(others or ())])
        runs = [self.workspace.run(name) for name in names]
        if unfinished := [run.path.name for run in runs if run.status != "done"]:
            raise InputError(unfinished[0], "is not done yet.", "Only finished runs can be compared.")
        try:
            return str(html().comparison(call_apart("compare", progress, runs=[str(run.path) for run in runs])))
        except InputError as error:
            fix = "In a terminal, luthier compare can score them on a file of other rows."
            raise InputError(cause=f"{error.place} {error.cause}".strip(), fix=fix) from None

    def _stop(self, selected: str) -> str:
        try:
            self.workspace.run(self.shown_run(selected)).stop(wait=False)
        except (InputError, OSError) as error:
            return error_html(error)
        return ""

    def _resume(self, selected: str) -> Iterator[tuple[str, Any]]:
        yield "", gr.update(interactive=False)
        problem = ""
        try:
            run = self.workspace.run(self.shown_run(selected))
            require_no_risks(run.recipe)
            models.release_memory()
            with models.using_libraries():
                luthier.resume(run, detach=True, queue=True)
        except Exception as error:
            problem = error_html(error)
        yield problem, gr.update(interactive=True)
