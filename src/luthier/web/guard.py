"""Requests that are turned away before Gradio sees them."""

from pathlib import Path
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from luthier.network import comes_from_another_site, names_another_host
from luthier.web.workspace import EXPORTS

DOWNLOADS = f"/gradio_api/file={EXPORTS}/"
FETCHING_ROUTES = ("/gradio_api/file", "/gradio_api/proxy")
"""Gradio would also serve its own folders through these, and fetch other sites."""
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


def download(export: Path, root: Path) -> tuple[str, str, int]:
    """The name, address and size of a file among the exports."""
    return export.name, DOWNLOADS[1:] + quote(export.relative_to(root / EXPORTS).as_posix()), export.stat().st_size


class Guard:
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
