"""What programs can see of Luthier, as JSON: verbs, flags, recipe keys, `--json` output, events and routes.

`freeze.py` stores this for a release, and `test_surface.py` requires that all of it is still there.
"""

import inspect
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import httpx
import typer
from helpers import free_port, served

import luthier
from luthier.cli.main import app, main
from luthier.recipe import keys
from luthier.recipe.loading import load_recipe
from luthier.recipe.options import TRAIN_OPTIONS

FLAG_VALUES = {
    "tool": ["mine.py:add"],
    "environment": "mine.py:Game",
    "format": "chat",
    "train_on": "last",
    "overlong": "drop",
    "bad_rows": "skip",
    "order": "file",
    "method": "full",
    "precision": "fp16",
    "alpha": 0.25,
    "metric": "chrf",
    "replay": 0.25,
    "objective": "dpo",
}
RUN_MEMBERS = ("events", "follow", "open", "output", "recipe", "result", "status", "stop", "wait")
"""Those that the manual documents."""
KIND_VALUES = {str: "word", int: 3, float: 3.0, bool: True, list[str]: ["exact"]}


def _parameters(function):
    return {
        name: {
            "kind": parameter.kind.name,
            "position": position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else None,
            "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
        }
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
    }


def python_names():
    names = {}
    for name in luthier.__all__:
        value = getattr(luthier, name)
        if inspect.isfunction(value):
            names[name] = _parameters(value)
        else:
            bases = [base for base in value.__mro__[1:] if base.__module__ == "builtins"]
            names[name] = {"bases": {base.__name__: True for base in bases}}
    for name in ("__fspath__", "open", "stop", "wait", "follow", "events"):
        names[f"Run.{name}"] = _parameters(getattr(luthier.Run, name))
    names["Run attributes"] = {name: True for name in RUN_MEMBERS if name in dir(luthier.Run)}
    return names


def commands():
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        described[name] = {}
        for each in command.params:
            spellings = [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts
            facts = {"many": each.multiple or each.nargs == -1, "required": each.required}
            facts["switch"] = getattr(each, "is_flag", False)
            described[name] |= dict.fromkeys(spellings, facts | {"default": repr(each.default)})
    return described


def _leaves(settings, prefix=""):
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def option_meanings():
    """The recipe keys that each option of `train` changes."""

    def settings(**options):
        dumped = load_recipe({"teacher": "other"}, options).model_dump_json()
        return dict(_leaves(json.loads(dumped.replace(f"{Path.cwd()}/", ""))))

    plain, meanings = settings(), {}
    for option in TRAIN_OPTIONS:
        changed = settings(**{option.name: FLAG_VALUES.get(option.name, KIND_VALUES[option.kind])})
        meanings[option.name] = {key: value for key, value in changed.items() if value != plain[key]}
    return meanings


def recipe_keys():
    return dict.fromkeys(keys.fields(), True)


def recipe_defaults(**edition):
    """What a recipe of format 1 means by the settings that it leaves out."""
    return load_recipe({"version": 1, **edition, "teacher": "name", "trackers": {"wandb": {}}}).model_dump(mode="json")


def outline(value):
    """The keys and types in a JSON value. A list is described by its first item."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list):
        return [outline(item) for item in value[:1]]
    if isinstance(value, bool):
        return "boolean"
    return {str: "text", int: "number", float: "number", type(None): None}[type(value)]


def _run(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as ended:
            return ended.code or 0, out.getvalue()


def _picked(document, names):
    return {name: document[name] for name in names.split()}


def behaviour(inputs):
    """Run each command in the working directory, on the model and data in `inputs`."""
    data, base = inputs / "rows.csv", inputs / "base"
    training = [data, "--model", base, "--steps", 4, "--batch-size", 4, "--lr", 0.01, "--eval-rows", 8]
    training += ["--config", "first.yaml"]
    Path("first.yaml").write_text("version: 1\n")
    Path("axolotl.yaml").write_text("base_model: owner/name\ndatasets: [{path: owner/rows}]\nadapter: lora\n")
    calls = {
        "inspect": ["inspect", *training],
        "dry run": ["train", *training, "--dry-run"],
        "train": ["train", *training, "--out", "run", "--save-every", 2, "--eval-every", 2],
        "resume": ["resume", "run"],
        "watch": ["watch", "run"],
        "stop": ["stop", "run"],
        "runs": ["runs"],
        "eval": ["eval", "run", data, "--generate", "--max-new-tokens", 3],
        "generate": ["generate", "run", data, "--out", "answers.jsonl", "--limit", 2, "--max-new-tokens", 3],
        "export merged": ["export", "run", "--to", "merged", "--out", "merged"],
        "export gguf": ["export", "run", "--to", "gguf", "--out", "model.gguf"],
        "convert": ["convert", "axolotl.yaml"],
    }
    printed = {name: json.loads(_run(*arguments, "--json")[1]) for name, arguments in calls.items()}
    statuses = {
        "done": _run("watch", "run")[0],
        "bad input": _run("train", "missing.csv")[0],
        "diverged": _run("train", data, "--model", base, "--lr", 1e30, "--steps", 12, "--out", "diverged")[0],
    }
    runs = [luthier.Run("run"), luthier.Run("diverged"), _stopped_and_resumed(inputs)]
    events = {event["event"]: outline(event) for run in reversed(runs) for event in run.events()}
    counts = "format rows examples held_out tokens trained_tokens truncated duplicates steps batch_size lr preview"
    figures = "step stage steps overall_step loss lr grad_norm examples tokens trained_tokens"
    scores = "examples loss perplexity token_accuracy exact_match"
    return {
        "json": {name: outline(document) for name, document in printed.items()},
        "generated row": outline(json.loads(Path("answers.jsonl").read_text().splitlines()[0])),
        "exit statuses": statuses,
        "events": events,
        "files of a run": {path.name: True for path in sorted(Path("run").iterdir())},
        # Equal figures show that a key still means what it did.
        "figures": {
            "inspect": _picked(printed["inspect"], counts),
            "steps": [_picked(event, figures) for event in runs[0].events("step")],
            "before": _picked(printed["train"]["before"], scores),
            "after": _picked(printed["train"]["after"], scores),
            "eval": _picked(printed["eval"], scores),
            "eval of the base": _picked(printed["eval"]["base"], scores),
        },
    }


def later_behaviour(inputs):
    """The same for the commands and objectives that release 0.2 added."""
    rows, brief = inputs / "rows.csv", ["--model", inputs / "base", "--steps", 2, "--eval-rows", 12]
    rewarded = ["--objective", "grpo", "--reward", "length", "--samples", 2, "--max-new-tokens", 3]
    calls = {
        "train": ["train", rows, *brief, "--lr", 0.01, "--out", "first"],
        "train again": ["train", rows, *brief, "--lr", 0.02, "--out", "second"],
        "dpo": ["train", inputs / "pairs.jsonl", *brief, "--objective", "dpo", "--out", "dpo"],
        "grpo": ["train", rows, *brief, *rewarded, "--out", "grpo"],
        "eval": ["eval", "first"],
        "compare": ["compare", "first", "second"],
        "predict": ["predict", "first", rows, "--out", "predicted.jsonl"],
        "export merged": ["export", "first", "--to", "merged", "--out", "merged"],
        "clean": ["clean"],
    }
    printed = {name: json.loads(_run(*arguments, "--json")[1]) for name, arguments in calls.items()}
    return {
        "json": {name: outline(document) for name, document in printed.items()},
        "predicted row": outline(json.loads(Path("predicted.jsonl").read_text().splitlines()[0])),
        "steps": {name: outline(luthier.Run(name).events("step")[0]) for name in ("dpo", "grpo")},
    }


def _stopped_and_resumed(inputs):
    def stop(event):
        if event["event"] == "step":
            luthier.Run("stopped").stop(wait=False)

    settings = {"teacher.cache_top_k": 4, "export": {"to": "adapter", "out": "{run}/adapter"}}
    options = {"model": inputs / "base", "teacher": inputs / "teacher", "steps": 2, "eval_rows": 0, "set": settings}
    luthier.train(inputs / "rows.csv", out="stopped", on_event=stop, queue=True, **options)
    return luthier.resume("stopped")


def routes(workspace):
    """The status that the web page gives at each address. The workspace holds the run `run`."""
    Path(workspace, "exports").mkdir()
    Path(workspace, "exports/model.txt").write_text("exported")
    paths = ["/", "/?run=run", "/gradio_api/file=exports/model.txt", "/gradio_api/file=run/recipe.yaml"]
    port = free_port()
    with served(workspace, port), httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        return {path: client.get(path).status_code for path in paths}


def declarations():
    return {
        "python": python_names(),
        "commands": commands(),
        "options": option_meanings(),
        "recipe keys": recipe_keys(),
        "recipe defaults": recipe_defaults(),
        "recipe defaults of edition 2": recipe_defaults(defaults=2),
    }
