"""The `luthier` command: its verbs and its exit statuses."""

import io
import sys
from typing import Annotated

import typer

import luthier
from luthier.cli import training
from luthier.display import visible
from luthier.errors import InputError, RunError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (training.train, training.inspect):
    app.command()(command)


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
        app(arguments, prog_name="luthier")
    except (InputError, RunError) as error:
        print(visible(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
