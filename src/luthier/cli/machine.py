"""The commands about this machine: `doctor`, `clean` and `ui`."""

import os
from pathlib import Path
from typing import Annotated, cast

import typer

import luthier
from luthier.cli.parameters import JsonOption, print_json
from luthier.display import file_size, program, quoted_path, short_path
from luthier.errors import InputError, require
from luthier.network import is_loopback
from luthier.recipe.options import PRECISION

PASSWORD = "LUTHIER_PASSWORD"


def doctor(
    precision: Annotated[str | None, typer.Option(metavar=PRECISION.metavar, help=PRECISION.help)] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A field under runtime, such as runtime.compile=true."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Try every fast path on this machine, and say what is used."""
    from luthier.cli.printing import Monitor, open_console, print_labelled, print_notes, say
    from luthier.runs.diagnosis import Diagnosis, conclusion, machine_lines

    with Monitor(open_console(stderr=True)) as monitor:
        found = cast(Diagnosis, luthier.doctor(precision=precision, set=overrides or (), on_event=monitor))
    if as_json:
        print_json(found)
    else:
        console, width = open_console(), max(len(each["name"]) for each in found["checks"])
        print_labelled(console, machine_lines(found))
        say(console, "")
        for each in found["checks"]:
            style = {"failed": "red", "fell back": "yellow"}.get(each["status"], "")
            say(console, f"{each['name']:<{width}}  {each['status']:<9}  {each['detail']}".rstrip(), style)
        say(console, f"\n{conclusion(found)}")
        print_notes(console, found["warnings"])
    if not found["ok"]:
        raise typer.Exit(1)


def clean(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the runs are. Default: here and in runs/.")] = ".",
    remove: Annotated[bool, typer.Option("--remove", "--yes", help="Remove what nothing needs.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the disk space of caches and old checkpoints, and free it with --remove."""
    from luthier.cli.printing import open_console, print_table, say

    report, console = luthier.clean(folder, remove=remove), open_console(stderr=as_json)
    fate, size = "removed" if remove else "can go", file_size(report["removable_bytes"])
    rows = []
    for item in report["items"]:
        note = f"kept: {item['kept']}" if item["kept"] else fate
        rows.append([item["what"], short_path(item["path"]), file_size(item["bytes"]), note])
    if rows:
        console.width = console.width if console.is_terminal else 1000
        print_table(console, ["What", "Where", "Size", ""], rows)
    if not report["removable_bytes"]:
        say(console, "There is nothing to remove.")
    elif remove:
        say(console, f"Freed {size}.")
    else:
        where = "" if folder == "." else f" {quoted_path(folder)}"
        say(console, f"Nothing was removed. To free {size}: {program()} clean{where} --remove")
    if as_json:
        print_json(report)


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
