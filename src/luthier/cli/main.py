"""The `luthier` command: its verbs and its exit statuses."""

import io
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import luthier
from luthier.cli import chat, machine, results, training
from luthier.display import program, quoted_path, visible
from luthier.errors import InputError, Interrupted, RunError, explaining_os_errors


def _exiting_on_signal(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command exit with its signal's own status. Typer would give that of Ctrl-C for all."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Interrupted as stop:
            with suppress(OSError):  # After SIGHUP there is no terminal to print to.
                resume = f"{program()} resume {quoted_path(stop.run)}"
                print(visible(f"Stopped and saved. Go on with: {resume}"), file=sys.stderr)
            raise typer.Exit(128 + stop.signal_number) from None

    return run


BY_PURPOSE: dict[str, dict[str, Callable[..., None]]] = {
    "Get started": {"train": training.train, "ui": machine.ui},
    "Prepare data and settings": {
        "inspect": training.inspect,
        "synthesize": training.synthesize,
        "generate": results.generate,
        "convert": training.convert,
        "tune": training.tune,
    },
    "Follow runs": {"runs": training.runs, "watch": training.watch, "stop": training.stop, "resume": training.resume},
    "Judge a model": {"eval": results.evaluate, "compare": results.compare, "chat": chat.chat},
    "Put it to work": {"predict": results.predict, "serve": results.serve, "export": results.export},
    "Look after the machine": {"doctor": machine.doctor, "clean": machine.clean},
}


class _ByPurpose(TyperGroup):
    """Typer groups commands only in its Rich help, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for purpose, names in BY_PURPOSE.items():
            with formatter.section(purpose):
                formatter.write_dl([(name.ljust(10), self.commands[name].get_short_help_str(100)) for name in names])


GROUPS = {
    "model": "Model and run",
    "prompt": "Data",
    "eval_data": "Evaluation",
    "replay": "Training",
    "objective": "Preferences, rewards and episodes",
    "method": "Method",
    "teacher": "Distillation",
    "save_every": "Checkpoints and devices",
}
"""The headings of training's flags, each by its first flag."""


class _InGroups(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters, heading, sections = self.get_params(ctx), "Options", defaultdict(list)
        is_long = any(each.name == "objective" for each in parameters)
        for each in parameters:
            heading = GROUPS.get(str(each.name), heading) if is_long else heading
            if record := each.get_help_record(ctx):
                own = "Arguments" if each.param_type_name == "argument" else "Options" if each.name == "help" else ""
                sections[own or heading].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


app = typer.Typer(
    cls=_ByPurpose,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for commands in BY_PURPOSE.values():
    for name, command in commands.items():
        app.command(name, cls=_InGroups)(_exiting_on_signal(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"luthier {luthier.__version__}")
        raise typer.Exit


@app.callback()
def _luthier(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fine-tune and distil language models on the data you already have.

    Start with: luthier train data.csv
    """


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that lacks a character must not end a run.
    try:
        with explaining_os_errors():
            app(arguments, prog_name="luthier")
    except (InputError, RunError) as error:
        print(visible(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
