"""The commands that put a model to work: `predict` and `serve`."""

import json
import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import luthier
from luthier.cli.parameters import (
    JsonOption,
    MaxNewTokensOption,
    TargetArgument,
    TargetSetOption,
    print_json,
    with_options,
)
from luthier.display import counted, duration, short_path
from luthier.errors import InputError
from luthier.network import is_loopback, listen
from luthier.recipe.options import DATA_OPTIONS, PRECISION

if TYPE_CHECKING:
    from luthier.generation.responder import Responder

API_KEY = "LUTHIER_API_KEY"
ConstrainOption = Annotated[bool, typer.Option(help="Hold answers to the labels or the JSON that was trained.")]


@with_options([*DATA_OPTIONS, PRECISION])
def predict(
    target: TargetArgument,
    data: Annotated[list[str], typer.Argument(metavar="DATA", help="Files, folders, globs or Hub data sets.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="A new .csv, .tsv, .jsonl, .xlsx or .parquet file.")],
    max_new_tokens: MaxNewTokensOption = 512,
    constrain: ConstrainOption = True,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Answer every row of a file. Repeat the command to go on after an interruption."""
    from luthier.cli.monitor import resumable
    from luthier.cli.printing import open_console, print_labelled, print_notes

    options |= {"max_new_tokens": max_new_tokens, "constrain": constrain}
    console = open_console(stderr=as_json)
    with resumable(console) as monitor:
        report = luthier.predict(target, data, out, set=overrides or (), on_event=monitor, **options)
    print_notes(console, report["warnings"])
    earlier = f", of which {report['resumed_at']:,} were answered earlier" if report["resumed_at"] else ""
    written = f"{short_path(out)}: {counted(report['rows'], 'row')}{earlier}, in {duration(report['seconds'])}"
    asked = " + ".join(report["prompt_columns"])
    print_labelled(console, [("Prompt", asked), ("Answers", report["answers"]), ("Output", written)])
    if as_json:
        print_json(report)


def _by_model_name(targets: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for target in targets:
        name = Path(os.path.normpath(Path(target).absolute())).name
        if name in named:
            cause = f"would have the model name {name}, as {named[name]} has."
            raise InputError(target, cause, "Name the runs' own folders, or rename one.")
        named[name] = target
    return named


def _print_directions(responders: "dict[str, Responder]", address: str, has_key: bool) -> None:
    from luthier.cli.printing import open_console, print_labelled, print_notes

    console = open_console()
    print_notes(console, [f"{name}: {text}" for name, each in responders.items() for text in each.engine.notices])
    body = json.dumps({"model": next(iter(responders)), "messages": [{"role": "user", "content": "Hello"}]})
    key = f' -H "Authorization: Bearer ${API_KEY}"' if has_key else ""
    models = [("Model", f"{name}, answering with {each.description}") for name, each in responders.items()]
    example = f"curl {shlex.quote(f'{address}/chat/completions')}{key} -d {shlex.quote(body)}"
    print_labelled(console, [*models, ("Address", f"{address} (Ctrl-C stops the server)"), ("Try", example)])


@with_options([PRECISION])
def serve(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="Runs, checkpoints, adapters or models.")],
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port to listen on.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help=f"Any address but loopback needs a key in {API_KEY}.")
    ] = "127.0.0.1",
    constrain: ConstrainOption = True,
    overrides: TargetSetOption = None,
    **options: Any,
) -> None:
    """Answer over OpenAI's API. A model is named after its folder."""
    from dotenv import load_dotenv

    from luthier.api import libraries, responder_for, target_recipe
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console

    load_dotenv(Path.cwd() / ".env")
    key = os.environ.get(API_KEY, "").strip() or None
    if key is None and not is_loopback(host):
        cause = "other machines could reach the server, so it needs an API key."
        raise InputError(f"--host {host}", cause, f"Set {API_KEY} in the environment or in .env.")
    recipes = {
        name: target_recipe(each, None, overrides or (), options) for name, each in _by_model_name(targets).items()
    }
    with listen(host, port) as listener, libraries():
        with Monitor(open_console(stderr=True)) as monitor:
            monitor({"event": "phase", "name": "Loading"})
            from luthier.server.serving import answering_requests, load_models

            responders = {name: responder_for(recipe, constrain=constrain) for name, recipe in recipes.items()}
            worker = load_models(responders)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), answering_requests(responders, worker, listener, key):
            _print_directions(responders, f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", key is not None)
            worker.run()
