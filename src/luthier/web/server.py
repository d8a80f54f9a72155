"""Serving the page."""

import os
import secrets
import signal
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from starlette.middleware import Middleware

from luthier.display import visible
from luthier.network import listen
from luthier.web.guard import Guard
from luthier.web.models import import_libraries
from luthier.web.page import build_page, look
from luthier.web.workspace import EXPORTS, MEGABYTE, Workspace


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
        page = build_page(Workspace(root, upload_mb))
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
