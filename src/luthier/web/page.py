"""The tabs as one page."""

from importlib.resources import files
from typing import Any

import gradio as gr

from luthier.web.documents_tab import DocumentsTab
from luthier.web.export_tab import ExportTab
from luthier.web.markup import AS_TYPED, QUIETLY, Update, html, panel
from luthier.web.new_run import NewRunTab
from luthier.web.runs_tab import RunsTab
from luthier.web.try_tab import TryTab
from luthier.web.use_tab import UseTab
from luthier.web.workspace import Workspace

KEEP_IN_ADDRESS = "(run) => { if (run) history.replaceState(null, '', '?run=' + encodeURIComponent(run)); }"


def look() -> dict[str, Any]:
    """The page's theme, with the system's fonts so that nothing is fetched from elsewhere."""
    own, shared = files("luthier.web") / "templates", files("luthier.runs") / "templates"
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    return {
        "theme": gr.themes.Default(primary_hue="amber", neutral_hue="stone", **fonts).set(
            button_primary_background_fill="*primary_700",
            button_primary_background_fill_hover="*primary_800",
            button_primary_background_fill_dark="*primary_700",
            button_primary_background_fill_hover_dark="*primary_600",
            color_accent="*primary_600",
            body_text_color_subdued="*neutral_600",
            block_title_text_color="*neutral_600",
            block_label_text_color="*neutral_600",
            body_text_color_subdued_dark="*neutral_300",
            input_placeholder_color="*neutral_500",
            input_placeholder_color_dark="*neutral_400",
        ),
        "css": (shared / "parts.css").read_text() + (own / "page.css").read_text(),
        "head": f"<script>{(own / 'page.js').read_text()}</script>",
    }


class Page:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        panel(html().heading(workspace.root.name))
        with gr.Tabs() as self.tabs:
            with gr.Tab("New run", id="new") as self.new_tab:
                self.new_run = NewRunTab(workspace)
            with gr.Tab("Runs", id="runs") as self.runs_tab:
                self.runs = RunsTab(workspace)
            with gr.Tab("Try it", id="try") as self.try_tab:
                self.trial = TryTab(workspace)
            with gr.Tab("Put to work", id="use") as self.use_tab:
                self.use = UseTab(workspace)
            with gr.Tab("Export", id="export") as self.export_tab:
                self.export = ExportTab(workspace)
            with gr.Tab("From documents", id="documents") as self.documents_tab:
                self.documents = DocumentsTab(workspace)
        self.started = gr.Textbox(visible="hidden")

    def _open_run(self, name: str) -> Update:
        return {self.runs.selected: name, self.tabs: gr.Tabs(selected="runs"), self.runs.timer: gr.Timer(active=True)}

    def _arrive(self, request: gr.Request) -> Update:
        name = request.query_params.get("run")
        return self.new_run.list_choices() | (self._open_run(name) if name in self.workspace.runs() else {})

    def _offer_runs(self, picked: str | None, selected: str) -> Any:
        """What has been picked stays. Until then it is the run that is open under Runs."""
        names = [name for name, run in self.workspace.runs().items() if self.workspace.latest_weights(run)]
        value = next((name for name in (picked, selected, *names) if name in names), None)
        return gr.update(choices=names, value=value)

    def _train_on_made_rows(self) -> Update:
        data = gr.update(value=self.documents.made, choices=self.workspace.files()[0])
        return {self.new_run.data: data, self.tabs: gr.Tabs(selected="new")}

    def _connect_visits(self) -> None:
        runs, use = self.runs, self.use
        others = self.new_tab, self.try_tab, self.use_tab, self.export_tab, self.documents_tab
        gr.on([tab.select for tab in others], lambda: gr.Timer(active=False), None, runs.timer, **QUIETLY)
        visited = self.runs_tab.select(runs.visit, runs.selected, [runs.selected, runs.timer], **QUIETLY)
        visited.then(None, runs.selected, js=KEEP_IN_ADDRESS)
        pickers = {self.try_tab: self.trial.run, self.use_tab: use.run, self.export_tab: self.export.run}
        for tab, picker in pickers.items():
            tab.select(self._offer_runs, [picker, runs.selected], picker, **AS_TYPED)
        self.new_tab.select(self.new_run.list_choices, None, self.new_run.listings, **QUIETLY)
        self.use_tab.select(use.list_files, None, use.file, **QUIETLY)
        self.use_tab.select(use.serving.look, None, use.server_views, **QUIETLY)
        self.export_tab.select(self.export.list_downloads, None, self.export.downloads, **QUIETLY)
        self.documents_tab.select(self.documents.list_documents, None, self.documents.files, **QUIETLY)

    def connect(self, page: Any) -> None:
        self.new_run.connect(page, self.started)
        self.trial.connect()
        for tab in (self.runs, self.use, self.export, self.documents):
            tab.connect(page)
        opened = {self.runs.selected, self.tabs, self.runs.timer}
        page.load(self._arrive, None, self.new_run.listings | opened, **QUIETLY)
        self.started.change(self._open_run, self.started, opened, **QUIETLY)
        self.runs.selected.change(None, self.runs.selected, js=KEEP_IN_ADDRESS)
        chosen = self.documents.train.click(self._train_on_made_rows, None, {self.new_run.data, self.tabs}, **QUIETLY)
        self.new_run.settle_after(chosen)
        self._connect_visits()
