"""The tabs as one page, served to those who may use it."""

import os
import secrets
import signal
import tempfile
import threading
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from luthier.display import visible
from luthier.network import comes_from_another_site, listen, names_another_host
from luthier.storage import WORKSPACE
from luthier.web.documents_tab import READ_EDITS, DocumentsTab
from luthier.web.export_tab import ExportTab
from luthier.web.markup import AS_TYPED, QUIETLY, Update, html, panel
from luthier.web.models import import_libraries
from luthier.web.new_run import NewRunTab
from luthier.web.runs_tab import KEEP_IN_ADDRESS, RunsTab
from luthier.web.try_tab import TryTab
from luthier.web.use_tab import UseTab
from luthier.web.workspace import DOWNLOADS, EXPORTS, MEGABYTE, Workspace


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
        self.pickers = self.trial.run, self.use.run, self.export.run

    def _open_run(self, name: str) -> Update:
        return {self.runs.selected: name, self.tabs: gr.Tabs(selected="runs"), self.runs.timer: gr.Timer(active=True)}

    def _arrive(self, request: gr.Request) -> Update:
        name = request.query_params.get("run")
        return self.new_run.list_choices() | (self._open_run(name) if name in self.workspace.runs() else {})

    def _offer_runs(self, selected: str | None) -> Update:
        """Every tab's picker shows the page's one run. Until the user picks one, that is the newest with weights."""
        runs = self.workspace.runs()
        with_weights = (name for name, run in runs.items() if self.workspace.latest_weights(run))
        name = selected if selected in runs else next(with_weights, None)
        pinned = {self.runs.selected: name} if name and name != selected else {}
        return pinned | {picker: gr.update(choices=list(runs), value=name) for picker in self.pickers}

    def _train_on_made_rows(self, typed: str) -> Update:
        data = gr.update(value=self.documents.edited(typed), choices=self.workspace.files()[0])
        return {self.new_run.data: data, self.tabs: gr.Tabs(selected="new")}

    def _connect_visits(self) -> None:
        runs, use = self.runs, self.use
        others = self.new_tab, self.try_tab, self.use_tab, self.export_tab, self.documents_tab
        gr.on([tab.select for tab in others], lambda: gr.Timer(active=False), None, runs.timer, **QUIETLY)
        visited = self.runs_tab.select(runs.visit, runs.selected, [runs.selected, runs.timer], **QUIETLY)
        visited.then(None, runs.selected, js=KEEP_IN_ADDRESS)
        looks = [runs.selected.change, self.try_tab.select, self.use_tab.select, self.export_tab.select]
        latest = AS_TYPED | {"trigger_mode": "always_last"}
        gr.on(looks, self._offer_runs, runs.selected, {runs.selected, *self.pickers}, **latest)
        for picker in self.pickers:
            picker.input(None, picker, runs.selected, js="(run) => run")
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
        chosen = self.documents.train.click(
            self._train_on_made_rows, self.documents.typed, {self.new_run.data, self.tabs}, js=READ_EDITS, **QUIETLY
        )
        self.new_run.settle_after(chosen)
        self._connect_visits()


FETCHING_ROUTES = ("/gradio_api/file", "/gradio_api/proxy")
"""Gradio would also serve its own folders through these, and fetch other sites."""
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


class Guard:
    """Turns requests away before Gradio sees them."""

    def __init__(self, app: ASGIApp, is_open: bool) -> None:
        """The page is open where no password protects it."""
        self.app, self.is_open = app, is_open

    def _objection(self, scope: Scope) -> str | None:
        headers, path = Headers(scope=scope), scope["path"]
        if path.startswith(FETCHING_ROUTES) and (not path.startswith(DOWNLOADS) or ".." in path.split("/")):
            return "Only exports can be downloaded."
        if self.is_open and names_another_host(headers):
            return "Without a password, the page answers only at localhost. For other names, set LUTHIER_PASSWORD."
        if self.is_open and comes_from_another_site(headers):
            return "Other sites may not use this page."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                framing = "; frame-ancestors 'self'" if self.is_open else ""
                MutableHeaders(scope=message)["Content-Security-Policy"] = POLICY + framing
            await send(message)

        objection = self._objection(scope) if scope["type"] == "http" else None
        await (PlainTextResponse(objection, 403) if objection else self.app)(scope, receive, with_policy)


def serve(root: Path, host: str, port: int, password: str | None, upload_mb: int) -> None:
    """Serve the page until Ctrl-C or SIGTERM. Runs are processes of their own, and go on."""
    listen(host, port).close()
    os.chdir(root)  # A recipe's relative paths then mean what they would in a terminal there.
    os.environ[WORKSPACE] = str(root)
    address = f"[{host}]" if ":" in host else host

    def knows_password(_: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(), (password or "").encode())

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="luthier-ui-") as incoming, suppress(KeyboardInterrupt):
        os.environ["GRADIO_TEMP_DIR"] = incoming
        with gr.Blocks(title="Luthier", analytics_enabled=False) as page:
            Page(Workspace(root, upload_mb)).connect(page)
        # Gradio looks for work a thousand times a second, and each look takes a core from a run's threads.
        page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.05, 1.0
        page.launch(
            server_name=address,
            server_port=port,
            auth=knows_password if password else None,
            auth_message="Any user name will do.",
            allowed_paths=[str(root / EXPORTS)],
            max_file_size=upload_mb * MEGABYTE,
            app_kwargs={"middleware": [Middleware(Guard, is_open=not password)]},
            # Said outright, since Gradio would otherwise take these from the environment.
            **dict.fromkeys(("share", "ssr_mode", "pwa", "mcp_server", "run_history", "enable_monitoring"), False),
            footer_links=[],
            quiet=True,
            prevent_thread_lock=True,
            **look(),
        )
        print(visible(f"Luthier is at http://{address}:{port}, with the workspace {root}"))
        print("Ctrl-C closes the page. Runs go on without it.", flush=True)
        try:
            import_libraries()
            threading.Event().wait()
        finally:
            page.close(verbose=False)
