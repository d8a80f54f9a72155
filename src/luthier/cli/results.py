"""The commands about a trained model: `eval`, `compare`, `generate` and `export`."""

from typing import Annotated, Any, cast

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
from luthier.display import counted, program, quoted_path, short_path
from luthier.recipe.options import DATA_OPTIONS, METRIC, PRECISION, REWARD
from luthier.runs.results import Comparison, EvaluationReport, ExportReport

PROMPT_OPTIONS = [
    option for option in DATA_OPTIONS if option.name in ("prompt", "system", "subset", "split", "limit", "bad_rows")
]


@with_options([*DATA_OPTIONS, METRIC, REWARD, PRECISION])
def evaluate(
    target: TargetArgument,
    data: DataArgument = None,
    generate: Annotated[bool, typer.Option("--generate", help="Also generate answers and score them.")] = False,
    extract: Annotated[str | None, typer.Option(metavar="REGEX", help="Score only this part of an answer.")] = None,
    save: Annotated[str | None, typer.Option(metavar="FILE", help="Write the answers as JSON Lines.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="Most tokens in an answer.")] = None,
    base: Annotated[bool, typer.Option(help="Score the base model too.")] = True,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Score a run, checkpoint, adapter, model or GGUF file. Without DATA, on the run's held-out rows."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_evaluation

    options |= {"generate": generate, "extract": extract, "save": save, "max_new_tokens": max_new_tokens, "base": base}
    with Monitor(open_console(stderr=True)) as monitor:
        report = luthier.evaluate(target, data or None, set=overrides or (), on_event=monitor, **options)
    if as_json:
        print_json(report)
    else:
        print_evaluation(open_console(), cast(EvaluationReport, report))


@with_options([*DATA_OPTIONS, METRIC, PRECISION])
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Runs, checkpoints, adapters or models.")],
    data: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Rows that none was trained on.")] = None,
    overrides: TargetSetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Score runs on the same rows, and list the settings that differ. Without --data, on their held-out rows."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_comparison

    with Monitor(open_console(stderr=True)) as monitor:
        report = luthier.compare(runs, data=data or None, set=overrides or (), on_event=monitor, **options)
    if as_json:
        print_json(report)
    else:
        print_comparison(open_console(), cast(Comparison, report))


@with_options([*PROMPT_OPTIONS, PRECISION])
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
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_labelled, print_notes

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
    to: Annotated[str, typer.Option(metavar="FORM", help="merged, gguf, hub, adapter, tokenizer or recipe.")],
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
    """Take the result elsewhere."""
    from luthier.cli.monitor import Monitor
    from luthier.cli.printing import open_console, print_export

    console = open_console(stderr=as_json)
    with Monitor(console) as monitor:
        monitor({"event": "phase", "name": "Exporting"})
        report = luthier.export(run, to, out, set=overrides or (), dtype=dtype, quant=quant, merge=merge, public=public)
    print_export(console, cast(ExportReport, report))
    if as_json:
        print_json(report)
