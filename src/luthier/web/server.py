"""Serving the page, to those who may use it."""

import os
import secrets
import signal
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import gradio as gr
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from luthier.display import visible
from luthier.network import comes_from_another_site, listen, names_another_host
from luthier.web.models import import_libraries
from luthier.web.page import Page, look
from luthier.web.workspace import DOWNLOADS, EXPORTS, MEGABYTE, Workspace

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
