"""The command about this machine: `doctor`."""

from typing import Annotated, cast

import typer

import luthier
from luthier.cli.parameters import JsonOption, print_json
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
