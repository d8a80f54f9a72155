"""The Runs tab: every run in the workspace, and one of them live."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import gradio as gr
from markupsafe import Markup

import luthier
from luthier.errors import InputError, first_line
from luthier.runs.overview import overview
from luthier.runs.plot import COLOURS, Curve, loss_plot
from luthier.runs.run import Run
from luthier.storage import digest
from luthier.web import models
from luthier.web.confinement import require_no_remote_code
from luthier.web.live import LiveRun, follow
from luthier.web.markup import AS_TYPED, QUIETLY, Update, explain, html, panel
from luthier.web.workspace import Workspace

SECONDS_BETWEEN_LOOKS, MOST_OVERLAID = 1.5, len(COLOURS) - 1
PICK_A_RUN = """element.addEventListener('click', (event) => {
  const row = event.target.closest('[data-run]');
  if (row) trigger('click', {run: row.dataset.run});
});"""


def overlay(runs: Sequence[LiveRun]) -> list[Curve]:
    """One colour a run: a line for its training loss, and dots for its held-out loss."""
    if len(runs) == 1:
        return runs[0].curves
    return [
        curve._replace(colour=colour, label=f"{live.run.path.name}, held out" if curve.marked else live.run.path.name)
        for live, colour in zip(runs, cycle(COLOURS))
        for curve in live.curves
    ]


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
            with gr.Column(scale=3, min_width=320, visible="hidden") as self.details:
                self.progress = panel(elem_id="progress")
                with gr.Row(elem_classes="actions"):
                    self.stop = gr.Button("Stop", variant="stop", size="md", visible=False)
                    self.resume = gr.Button("Resume", variant="primary", size="md", visible=False)
                self.problem = panel()
                self.plot = panel(elem_id="plot")
                self.others = gr.Dropdown(
                    [], value=[], multiselect=True, max_choices=MOST_OVERLAID, label="Overlay other runs"
                )
                self.outcome = panel(elem_id="outcome")
                with gr.Accordion("Log", open=False):
                    self.log = panel(elem_id="log")
                with gr.Accordion("What is trained", open=False):
                    self.plan = panel()
        self.sent = gr.Textbox("{}", visible="hidden")
        """A digest of what each view holds in this browser."""

    def connect(self, page: Any) -> None:
        def pick(event: gr.EventData) -> tuple[str, str]:
            return str(event.run), ""

        looks = [gr.Timer(SECONDS_BETWEEN_LOOKS).tick, self.selected.change, self.others.change, page.load]
        views = {self.list, self.details, self.progress, self.plot, self.outcome, self.log, self.plan}
        views |= {self.stop, self.resume, self.others, self.sent}
        inputs = [self.selected, self.others, self.sent]
        gr.on(looks, self._look, inputs, views, trigger_mode="always_last", concurrency_limit=4, **AS_TYPED)
        self.list.click(pick, None, [self.selected, self.problem], **QUIETLY)
        self.stop.click(self._stop, self.selected, self.problem, **QUIETLY)
        self.resume.click(self._resume, self.selected, [self.problem, self.resume], **QUIETLY)

    def shown_run(self, selected: str | None) -> str | None:
        """The selected run, or else the newest."""
        names = list(self.workspace.runs())
        return selected if selected in names else next(iter(names), None)

    def _look(self, selected: str, others: list[str] | None, sent: str) -> Update:
        """The views that have changed. The others are not sent, so that an open list is left alone."""
        views, before = self._views(selected, others), json.loads(sent)
        now = {str(view._id): digest(content)[:8] for view, content in views.items()}
        changed = {view: content for view, content in views.items() if before.get(str(view._id)) != now[str(view._id)]}
        return changed | {self.sent: json.dumps(now)}

    def _views(self, selected: str, others: list[str] | None) -> Update:
        runs, name = self.workspace.runs(), self.shown_run(selected)
        shown: Update = {
            self.list: html().run_list({key: _listed(run) for key, run in runs.items()}, name),
            self.details: gr.update(visible=True if name else "hidden"),
        }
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
            shown |= dict.fromkeys((self.plot, self.outcome, self.log, self.plan), "")
            shown |= {button: gr.update(visible=False) for button in (self.stop, self.resume)}
            return shown | {self.progress: html().problem(cause)}

    def _details(self, live: LiveRun, others: Sequence[Run]) -> Update:
        state, compared, problems = live.state(), [], ""
        for other in others:
            try:
                compared.append(follow(other))
            except Exception:
                problems += str(html().problem(f"{other.path.name}: cannot be overlaid, since its files are damaged."))
        status = state["status"]
        return {
            self.progress: html().progress(live.run.path.name, state),
            self.plot: str(html().plot(Markup(loss_plot(overlay([live, *compared]))))) + problems,
            self.outcome: html().outcome(state["result"]) if status == "done" else "",
            self.log: html().log(live.log(), live.printed() if status in ("crashed", "failed") else ""),
            self.plan: html().trained(state["plan"], (live.run.path / "recipe.yaml").read_text(errors="replace")),
            self.stop: gr.update(visible=status in ("running", "queued"), interactive=not live.run.stop_requested),
            self.resume: gr.update(visible=status in ("stopped", "failed", "crashed")),
        }

    def _stop(self, selected: str) -> str:
        try:
            self.workspace.run(self.shown_run(selected)).stop(wait=False)
        except (InputError, OSError) as error:
            return str(html().problem(explain(error)))
        return ""

    def _resume(self, selected: str) -> Iterator[tuple[str, Any]]:
        yield "", gr.update(interactive=False)
        problem = ""
        try:
            run = self.workspace.run(self.shown_run(selected))
            require_no_remote_code(run.recipe)
            models.release_memory()
            with models.using_libraries():
                luthier.resume(run, detach=True, queue=True)
        except Exception as error:
            problem = html().problem(explain(error))
        yield problem, gr.update(interactive=True)
