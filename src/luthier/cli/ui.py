"""The `ui` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from luthier.errors import InputError, require
from luthier.network import is_loopback

PASSWORD = "LUTHIER_PASSWORD"


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port to listen on.")] = 7860,
    workspace: Annotated[str, typer.Option(metavar="DIR", help="The folder with your data and runs.")] = ".",
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help=f"Any address but loopback needs a password in {PASSWORD}.")
    ] = "127.0.0.1",
    upload_mb: Annotated[int, typer.Option(min=1, metavar="N", help="The largest upload, in megabytes.")] = 500,
) -> None:
    """Train, follow, try and export from a web page."""
    from dotenv import load_dotenv

    root = Path(workspace).expanduser().resolve()
    if not root.is_dir() or not os.access(root, os.W_OK):
        cause = "is not a folder that you can write to."
        raise InputError(f"--workspace {workspace}", cause, "Create it, or pick another.")
    load_dotenv(root / ".env")
    password = os.environ.get(PASSWORD) or None
    os.environ[PASSWORD] = ""  # Runs have no use for it. Removed, it would come back when they read `.env`.
    if password is None and not is_loopback(host):
        cause = "other machines could reach the page, so it needs a password."
        raise InputError(f"--host {host}", cause, f"Set {PASSWORD} in the environment or in the workspace's .env file.")
    os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1"}
    require("gradio", "The web page", "ui")
    from luthier.web.server import serve

    serve(root, host, port, password, upload_mb)
