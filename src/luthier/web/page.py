"""The four tabs as one page."""

from importlib.resources import files
from typing import Any

import gradio as gr

from luthier.web.export_tab import ExportTab
from luthier.web.markup import AS_TYPED, QUIETLY, Update, html, panel
from luthier.web.new_run import NewRunTab
from luthier.web.runs_tab import RunsTab
from luthier.web.try_tab import TryTab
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
        ),
        "css": (shared / "parts.css").read_text() + (own / "page.css").read_text(),
        "head": f"<script>{(own / 'page.js').read_text()}</script>",
    }


def build_page(workspace: Workspace) -> Any:
    with gr.Blocks(title="Luthier", analytics_enabled=False) as page:
        panel(html().heading(workspace.root.name))
        with gr.Tabs() as tabs:
            with gr.Tab("New run", id="new") as new_tab:
                new_run = NewRunTab(workspace)
            with gr.Tab("Runs", id="runs") as runs_tab:
                runs = RunsTab(workspace)
            with gr.Tab("Try it", id="try") as try_tab:
                trial = TryTab(workspace)
            with gr.Tab("Export", id="export") as export_tab:
                export = ExportTab(workspace)
        started = gr.Textbox(visible="hidden")

        def open_run(name: str) -> Update:
            return {runs.selected: name, tabs: gr.Tabs(selected="runs")}

        def arrive(request: gr.Request) -> Update:
            name = request.query_params.get("run")
            return new_run.list_choices() | (open_run(name) if name in workspace.runs() else {})

        def offer_runs(selected: str) -> Any:
            names = [name for name, run in workspace.runs().items() if workspace.latest_weights(run)]
            return gr.update(choices=names, value=selected if selected in names else next(iter(names), None))

        new_run.connect(page, started)
        runs.connect(page)
        trial.connect()
        export.connect()
        page.load(arrive, None, new_run.listings | {runs.selected, tabs}, **QUIETLY)
        started.change(open_run, started, {runs.selected, tabs}, **QUIETLY)
        runs.selected.change(None, runs.selected, js=KEEP_IN_ADDRESS)
        runs_tab.select(runs.shown_run, runs.selected, runs.selected, **QUIETLY).then(
            None, runs.selected, js=KEEP_IN_ADDRESS
        )
        new_tab.select(new_run.list_choices, None, new_run.listings, **QUIETLY)
        try_tab.select(offer_runs, runs.selected, trial.run, **AS_TYPED)
        export_tab.select(offer_runs, runs.selected, export.run, **AS_TYPED)
        export_tab.select(export.list_downloads, None, export.downloads, **QUIETLY)
    return page
