"""The commands that prepare data, train, and follow runs."""

import os
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import luthier
from luthier.cli.parameters import (
    ConfigOption,
    DataArgument,
    DetachOption,
    JsonOption,
    QueueOption,
    SetOption,
    print_json,
    with_options,
)
from luthier.display import counted, program, quoted_path, short_path
from luthier.errors import InputError
from luthier.recipe.options import PRECISION, TRAIN_OPTIONS
from luthier.runs.plans import Estimate

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
DatasetOption = Annotated[list[str] | None, typer.Option("--dataset", metavar="DATA", help="Another way to give DATA.")]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Go on with the run in --out if it is there.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show the plan, memory and time, and keep nothing.")]


def _sources(data: list[str] | None, dataset: list[str] | None) -> list[str] | None:
    return [*(data or []), *(dataset or [])] or None


@with_options(TRAIN_OPTIONS)
def train(
    data: DataArgument = None,
    dataset: DatasetOption = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    detach: DetachOption = False,
    queue: QueueOption = False,
    resume: ResumeOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Train a model on your data."""
    from luthier.cli.printing import Monitor, open_console, print_ending, print_labelled
    from luthier.runs.wording import estimate_lines

    console, arguments = open_console(stderr=as_json), {"config": config, "set": overrides or (), **options}
    with Monitor(console) as monitor:
        if dry_run:
            estimate = luthier.dry_run(_sources(data, dataset), on_event=monitor, **arguments)
        else:
            arguments |= {"detach": detach, "queue": queue, "resume": resume}
            run = luthier.train(_sources(data, dataset), on_event=monitor, **arguments)
    if os.environ.get("RANK", "0") != "0":
        return
    if dry_run and as_json:
        print_json(estimate)
    elif dry_run:
        print_labelled(console, estimate_lines(cast(Estimate, estimate)))
    else:
        print_ending(console, run, as_json=as_json)


@with_options(TRAIN_OPTIONS)
def tune(
    data: DataArgument = None,
    dataset: DatasetOption = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    detach: DetachOption = False,
    queue: QueueOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Search settings for --minutes, and train with the best."""
    from luthier.cli.printing import Monitor, open_console, print_ending

    console, arguments = open_console(stderr=as_json), {"config": config, "set": overrides or (), **options}
    with Monitor(console) as monitor:
        run = luthier.tune(_sources(data, dataset), detach=detach, queue=queue, on_event=monitor, **arguments)
    print_ending(console, run, as_json=as_json)


@with_options(TRAIN_OPTIONS)
def inspect(
    data: DataArgument = None,
    dataset: DatasetOption = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="Examples to show.")] = 3,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Show what would be trained, without loading weights."""
    from luthier.cli.printing import Monitor, open_console, print_plan

    arguments = {"config": config, "set": overrides or (), **options}
    with Monitor(open_console(stderr=True)) as monitor:
        plan = luthier.inspect(_sources(data, dataset), rows=rows, on_event=monitor, **arguments)
    if as_json:
        print_json(plan)
        return
    stages = plan.get("stages", [plan])
    for number, stage in enumerate(stages, 1):
        print_plan(open_console(), stage, number, len(stages), limit=2000)


def convert(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="Another tool's config.")], as_json: JsonOption = False
) -> None:
    """Print another tool's config as a recipe. Its notes list the keys that are not applied."""
    from luthier.recipe.files import to_settings, to_yaml
    from luthier.recipe.loading import load_recipe

    recipe = load_recipe(config)
    if as_json:
        print_json(to_settings(recipe, complete=False))
    else:
        print(to_yaml(recipe, complete=False), end="")


@with_options([PRECISION])
def synthesize(
    documents: Annotated[
        list[str], typer.Argument(metavar="DOCS", help="PDF, DOCX, HTML, Markdown or text: files, folders or globs.")
    ],
    teacher: Annotated[str, typer.Option(metavar="MODEL", help="The model that writes, or MODEL@ADDRESS.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The JSON Lines file to write.")],
    questions: Annotated[int, typer.Option(min=1, metavar="N", help="Most questions about one passage.")] = 3,
    about: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The documents' subject, for questions to name.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Ask only about the first N passages.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Make questions and answers from documents. Repeat the command to go on after an interruption."""
    from luthier.cli.printing import open_console, print_labelled, print_notes, resumable

    options |= {"questions": questions, "about": about, "limit": limit, "set": overrides or ()}
    console = open_console(stderr=as_json)
    with resumable(console) as monitor:
        report = luthier.synthesize(documents, teacher, out, on_event=monitor, **options)
    print_notes(console, report["warnings"])
    earlier = f", of which {report['resumed_at']:,} were done earlier" if report["resumed_at"] else ""
    written = f"{counted(report['rows'], 'model-written row')}; {sum(report['dropped'].values()):,} dropped"
    lines = [
        ("Read", f"{counted(report['files'], 'file')}, {counted(report['passages'], 'passage')}{earlier}"),
        ("Output", f"{short_path(out)}: {written}"),
        ("Next", f"read some, since they can be wrong; then {program()} train {quoted_path(out)}"),
    ]
    print_labelled(console, lines)
    if as_json:
        print_json(report)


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
    from luthier.cli.printing import Monitor, open_console, print_ending, say

    console = open_console(stderr=as_json)
    was_done = luthier.Run.open(run).status == "done"
    settings = overrides or ()
    with Monitor(console) as monitor:
        resumed = luthier.resume(run, devices=devices, set=settings, detach=detach, queue=queue, on_event=monitor)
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
    from luthier.cli.printing import Monitor, open_console, print_ending

    opened, console = luthier.Run.open(run), open_console(stderr=as_json)
    with Monitor(console) as monitor:
        for event in opened.follow():
            monitor(event)
    print_ending(console, opened, as_json=as_json)
    if opened.status in ("failed", "crashed"):
        raise typer.Exit(1)
