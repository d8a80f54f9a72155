"""The commands about a trained model: `eval`, `compare`, `generate`, `export`, `predict` and `serve`."""

import json
import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import luthier
from luthier.cli.parameters import (
    DataArgument,
    JsonOption,
    MaxNewTokensOption,
    TargetArgument,
    TargetSetOption,
    TemperatureOption,
    print_json,
    with_options,
)
from luthier.display import counted, duration, program, quoted_path, short_path
from luthier.errors import InputError
from luthier.network import is_loopback, listen
from luthier.recipe.options import DATA_OPTIONS, EPISODE_OPTIONS, METRIC, PRECISION, REWARD, TASK
from luthier.runs.results import Comparison, EvaluationReport, ExportReport

if TYPE_CHECKING:
    from luthier.generation.target import Responder

API_KEY = "LUTHIER_API_KEY"
PROMPT_FLAGS = ("prompt", "system", "subset", "split", "limit", "bad_rows")
ConstrainOption = Annotated[bool, typer.Option(help="Hold answers to the labels or the JSON that was trained.")]


@with_options([*DATA_OPTIONS, TASK, METRIC, REWARD, *EPISODE_OPTIONS, PRECISION])
def evaluate(
    target: TargetArgument,
    data: DataArgument = None,
    generate: Annotated[bool, typer.Option("--generate", help="Also generate answers and score them.")] = False,
    extract: Annotated[str | None, typer.Option(metavar="REGEX", help="Score only this part of an answer.")] = None,
    save: Annotated[str | None, typer.Option(metavar="FILE", help="Write the answers as JSON Lines.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="Most tokens in an answer.")] = None,
    base: Annotated[bool, typer.Option(help="Score the base model too.")] = True,
    fail_under: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 3 if the score is below X, or the model is broken.")
    ] = None,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Score a run, checkpoint, adapter, model or GGUF file. Without DATA, on the run's held-out rows."""
    from luthier.cli.printing import Monitor, open_console, print_evaluation

    options |= {"generate": generate, "extract": extract, "save": save, "max_new_tokens": max_new_tokens, "base": base}
    options["fail_under"] = fail_under
    with Monitor(open_console(stderr=True)) as monitor:
        report = luthier.evaluate(target, data or None, set=overrides or (), on_event=monitor, **options)
    if as_json:
        print_json(report)
    else:
        print_evaluation(open_console(), cast(EvaluationReport, report))
    if report.get("passed") is False:
        print(f"--fail-under {fail_under:g}: failed, since {report['failed_since']}.", file=sys.stderr)
        raise typer.Exit(3)


@with_options([*DATA_OPTIONS, METRIC, PRECISION])
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Runs, checkpoints, adapters or models.")],
    data: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Rows that none was trained on.")] = None,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Score runs on the same rows, and list the settings that differ. Without --data, on their held-out rows."""
    from luthier.cli.printing import Monitor, open_console, print_comparison

    with Monitor(open_console(stderr=True)) as monitor:
        report = luthier.compare(runs, data=data or None, set=overrides or (), on_event=monitor, **options)
    if as_json:
        print_json(report)
    else:
        print_comparison(open_console(), cast(Comparison, report))


@with_options([*(option for option in DATA_OPTIONS if option.name in PROMPT_FLAGS), PRECISION])
def generate(
    model: TargetArgument,
    prompts: Annotated[
        str, typer.Argument(metavar="PROMPTS", help="Rows with prompts, or a text file with one a line.")
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The JSON Lines file to write, or to go on with.")],
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Most prompts answered at once.")] = 16,
    max_new_tokens: MaxNewTokensOption = 512,
    temperature: TemperatureOption = 0.0,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The random seed.")] = 0,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Write a model's answers as training data for any other."""
    from luthier.cli.printing import Monitor, open_console, print_labelled, print_notes

    options |= {"batch_size": batch_size, "max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    console = open_console(stderr=as_json)
    with Monitor(console) as monitor:
        report = luthier.generate(model, prompts, out, set=overrides or (), on_event=monitor, **options)
    print_notes(console, report["warnings"])
    earlier = f", of which {report['resumed_at']:,} were there already" if report["resumed_at"] else ""
    written = f"{short_path(out)}: {counted(report['rows'], 'answer')}{earlier}"
    # Without --model, the default one would be trained, which may be the very model that gave these answers.
    print_labelled(console, [("Output", written), ("Next", f"{program()} train {quoted_path(out)} --model STUDENT")])
    if as_json:
        print_json(report)


def export(
    run: TargetArgument,
    to: Annotated[str, typer.Option(metavar="FORM", help="merged, gguf, onnx, hub, adapter, tokenizer or recipe.")],
    out: Annotated[str, typer.Option(metavar="WHERE", help="A new folder or file, or owner/name on the Hub.")],
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="For merged: bf16, fp16 or fp32.")] = None,
    quant: Annotated[
        str | None, typer.Option(metavar="TYPE", help="For gguf: F16, Q8_0 (default), Q4_0, Q4_K_M, ...")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="For hub: the merged model, not the adapter.")] = False,
    public: Annotated[bool, typer.Option("--public", help="For hub: make the repository public.")] = False,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run as a merged model, GGUF, ONNX or adapter, or upload it."""
    from luthier.cli.printing import Monitor, open_console, print_export

    console = open_console(stderr=as_json)
    with Monitor(console) as monitor:
        monitor({"event": "phase", "name": "Exporting"})
        report = luthier.export(run, to, out, set=overrides or (), dtype=dtype, quant=quant, merge=merge, public=public)
    print_export(console, cast(ExportReport, report))
    if as_json:
        print_json(report)


@with_options([*DATA_OPTIONS, PRECISION])
def predict(
    target: TargetArgument,
    data: Annotated[list[str], typer.Argument(metavar="DATA", help="Files, folders, globs or Hub data sets.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="A new .csv, .tsv, .jsonl, .xlsx or .parquet file.")],
    max_new_tokens: MaxNewTokensOption = 512,
    constrain: ConstrainOption = True,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column for each label or tag.")] = False,
    least_sure_first: Annotated[bool, typer.Option("--least-sure-first", help="Sort the rows by confidence.")] = False,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Answer every row of a file. Repeat the command to go on after an interruption."""
    from luthier.cli.printing import open_console, print_labelled, print_notes, resumable

    options |= {"max_new_tokens": max_new_tokens, "constrain": constrain, "probabilities": probabilities}
    options["least_sure_first"] = least_sure_first
    console = open_console(stderr=as_json)
    with resumable(console) as monitor:
        report = luthier.predict(target, data, out, set=overrides or (), on_event=monitor, **options)
    if os.environ.get("RANK", "0") != "0":
        return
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
    for name, each in responders.items():
        print_notes(console, [f"{name}: {text}" for text in (*each.engine.notices, *each.prompting.layout_notes)])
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

    from luthier.api.common import libraries, responder_for, target_recipe
    from luthier.cli.printing import Monitor, open_console

    load_dotenv(Path.cwd() / ".env")
    key = os.environ.get(API_KEY, "").strip() or None
    if key is None and not is_loopback(host):
        cause = "other machines could reach the server, so it needs an API key."
        raise InputError(f"--host {host}", cause, f"Set {API_KEY} in the environment or in .env.")
    named = _by_model_name(targets)
    recipes = {name: target_recipe(each, None, overrides or (), options) for name, each in named.items()}
    with listen(host, port) as listener, libraries():
        with Monitor(open_console(stderr=True)) as monitor:
            monitor({"event": "phase", "name": "Loading"})
            from luthier.server.app import answering_requests, load_models

            responders = {name: responder_for(recipe, constrain=constrain) for name, recipe in recipes.items()}
            worker = load_models(responders)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), answering_requests(responders, worker, listener, key):
            _print_directions(responders, f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", key is not None)
            worker.run()
