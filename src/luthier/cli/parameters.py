"""Parameters that several commands share."""

import json
from collections.abc import Callable, Iterable
from functools import wraps
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from luthier.recipe.options import Option
from luthier.runs.events import finite

DataArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="DATA", help="Files, folders, globs or Hub data sets.", show_default=False),
]
ConfigOption = Annotated[str | None, typer.Option("--config", metavar="FILE", help="A recipe, in YAML or JSON.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any recipe field, by dotted path. Repeatable.")
]
TargetSetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A recipe field under model, data or runtime. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
DetachOption = Annotated[bool, typer.Option("--detach", help="Leave it running in the background.")]
QueueOption = Annotated[bool, typer.Option("--queue", help="Wait until the other runs in its folder have ended.")]
TargetArgument = Annotated[str, typer.Argument(metavar="TARGET", help="A run, checkpoint, adapter or model.")]
MaxNewTokensOption = Annotated[int, typer.Option(min=1, metavar="N", help="Most tokens in a reply.")]
TemperatureOption = Annotated[float, typer.Option(min=0, metavar="X", help="Sample at this temperature. 0 is greedy.")]
Command = Callable[..., None]
COLUMN_OPTIONS = ("prompt", "answer")
"""Given twice, such a flag names two columns. Keeping only the last would train on half of each row."""


def with_options(options: Iterable[Option]) -> Callable[[Command], Command]:
    """Give a command that takes `**options` one flag for each, since Typer reads flags from the signature."""

    def decorate(command: Command) -> Command:
        signature = Signature.from_callable(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        added = []
        for option in options:
            flag = typer.Option(None, option.flag, *option.aliases, metavar=option.metavar or None, help=option.help)
            kind: Any = list[str] if option.name in COLUMN_OPTIONS else option.kind
            added.append(Parameter(option.name, Parameter.KEYWORD_ONLY, default=flag, annotation=kind | None))

        @wraps(command)
        def with_columns_joined(**given: Any) -> None:
            command(**given | {name: ",".join(given[name]) for name in COLUMN_OPTIONS if given.get(name)})

        with_columns_joined.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        with_columns_joined.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return with_columns_joined

    return decorate


def print_json(value: Any) -> None:
    print(json.dumps(finite(value)))
