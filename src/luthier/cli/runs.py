"""The commands about a run directory: `resume`, `stop`, `runs` and `watch`."""

from pathlib import Path
from typing import Annotated

import typer

import luthier
from luthier.cli.parameters import DetachOption, JsonOption, QueueOption, print_json
from luthier.display import program, quoted_path, short_path
from luthier.errors import InputError

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]


def resume(
    run: RunArgument,
    devices: Annotated[int | None, typer.Option(metavar="N", help="Another number of processes.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A field under runtime, checkpoints or trackers. Repeatable."),
    ] = None,
    detach: DetachOption = False,
    queue: QueueOption = False,
    as_json: JsonOption = False,
) -> None:
    """Go on with a stopped, failed or crashed run."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_ending, say

    console = open_console(stderr=as_json)
    was_done = luthier.Run.open(run).status == "done"
    with Monitor(console) as monitor:
        resumed = luthier.resume(
            run, devices=devices, set=overrides or (), detach=detach, queue=queue, on_event=monitor
        )
    if resumed.writes:
        if was_done:
            say(console, f"The run is done already. To train further, use train with --start-from {quoted_path(run)}")
        print_ending(console, resumed, as_json=as_json)


def stop(
    run: RunArgument,
    wait: Annotated[bool, typer.Option(help="Return only when it has stopped.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Save at the next step and stop."""
    from luthier.cli.printing import open_console, print_ending, say

    opened, console = luthier.Run.open(run), open_console(stderr=as_json)
    is_active = opened.status in ("running", "queued")
    say(console, "Stopping at the next step." if is_active else "The run is not running.")
    opened.stop(wait=wait)
    print_ending(console, opened, as_json=as_json)


def runs(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where to look. Default: here and in runs/.")] = ".",
    as_json: JsonOption = False,
) -> None:
    """List runs."""
    from luthier.cli.printing import open_console, print_table, say
    from luthier.runs.overview import overview, overview_cells
    from luthier.runs.run import find_runs

    if not Path(folder).is_dir():
        raise InputError(folder, "no such folder.", "Name the one that holds the runs.")
    lines = [overview(run) for run in find_runs(folder)]
    if as_json:
        print_json(lines)
    elif lines:
        console = open_console()
        rows = [[short_path(line["path"]), *overview_cells(line), Path(line["model"] or "").name] for line in lines]
        console.width = console.width if console.is_terminal else 1000
        print_table(console, ["Run", "Status", "Step", "Loss", "Held-out loss", "Model"], rows)
    else:
        say(open_console(), f"No runs here. Start one with: {program()} train data.csv")


def watch(run: RunArgument, as_json: JsonOption = False) -> None:
    """Follow a run until it ends. Ctrl-C leaves it running."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_ending

    opened, console = luthier.Run.open(run), open_console(stderr=as_json)
    with Monitor(console) as monitor:
        for event in opened.follow():
            monitor(event)
    print_ending(console, opened, as_json=as_json)
    if opened.status in ("failed", "crashed"):
        raise typer.Exit(1)
