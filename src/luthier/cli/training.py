"""The commands that start from data: `train` and `inspect`."""

from typing import Annotated, Any

import typer

import luthier
from luthier.cli.parameters import ConfigOption, DataArgument, JsonOption, SetOption, print_json, with_options
from luthier.recipe.options import TRAIN_OPTIONS


@with_options(TRAIN_OPTIONS)
def train(
    data: DataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Train a model on your data."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_result

    console = open_console(stderr=as_json)
    with Monitor(console) as monitor:
        run = luthier.train(data or None, config=config, set=overrides or (), on_event=monitor, **options)
    print_result(console, run)
    if as_json:
        print_json({"run": str(run.path), **run.result})


@with_options(TRAIN_OPTIONS)
def inspect(
    data: DataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="Examples to show.")] = 3,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Show what would be trained, without loading weights."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_plan

    with Monitor(open_console(stderr=True)) as monitor:
        plan = luthier.inspect(data or None, config=config, set=overrides or (), rows=rows, on_event=monitor, **options)
    if as_json:
        print_json(plan)
    else:
        print_plan(open_console(), plan, limit=2000)
