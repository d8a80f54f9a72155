"""The commands about this machine: `doctor` and `clean`."""

from typing import Annotated, cast

import typer

import luthier
from luthier.cli.parameters import JsonOption, print_json
from luthier.display import file_size, program, quoted_path, short_path
from luthier.recipe.options import PRECISION


def doctor(
    precision: Annotated[str | None, typer.Option(metavar=PRECISION.metavar, help=PRECISION.help)] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A field under runtime, such as runtime.compile=true."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Try every fast path on this machine, and say what is used."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_labelled, print_notes, say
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
    """Show what caches and old checkpoints take. They are removed only with --remove."""
    from luthier.cli.printing import open_console, print_table, say

    report, console = luthier.clean(folder, remove=remove), open_console(stderr=as_json)
    fate, size = "removed" if remove else "can go", file_size(report["removable_bytes"])
    rows = [
        [
            item["what"],
            short_path(item["path"]),
            file_size(item["bytes"]),
            f"kept: {item['kept']}" if item["kept"] else fate,
        ]
        for item in report["items"]
    ]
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
