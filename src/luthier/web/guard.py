"""Requests that are turned away before Gradio sees them."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from luthier.web.workspace import EXPORTS

DOWNLOADS = f"/gradio_api/file={EXPORTS}/"
FETCHING_ROUTES = ("/gradio_api/file", "/gradio_api/proxy")
"""Gradio would also serve its own folders through these, and fetch other sites."""
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


class Guard:
    def __init__(self, app: ASGIApp, own_host: str | None) -> None:
        """`own_host` is given where no password protects the page."""
        self.app, self.hosts = app, own_host and {own_host.strip("[]"), "localhost", "127.0.0.1", "::1"}

    def _objection(self, scope: Scope) -> str | None:
        headers, path = Headers(scope=scope), scope["path"]
        if path.startswith(FETCHING_ROUTES) and (not path.startswith(DOWNLOADS) or ".." in path.split("/")):
            return "Only exports can be downloaded."
        if self.hosts:
            # Another site can point a name of its own at loopback, or post to it from the user's browser.
            host = headers.get("host", "")
            if urlsplit(f"//{host}").hostname not in self.hosts:
                return "Without a password, the page answers only at localhost. For other names, set LUTHIER_PASSWORD."
            if urlsplit(headers.get("origin", f"//{host}")).netloc != host:
                return "Other sites may not use this page."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                framing = "; frame-ancestors 'self'" if self.hosts else ""
                MutableHeaders(scope=message)["Content-Security-Policy"] = POLICY + framing
            await send(message)

        objection = self._objection(scope) if scope["type"] == "http" else None
        await (PlainTextResponse(objection, 403) if objection else self.app)(scope, receive, with_policy)
