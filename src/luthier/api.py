"""Luthier's verbs, for Python. Heavy libraries are imported after the cheap checks, so bad input fails at once."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from luthier.errors import InputError, did_you_mean
from luthier.recipe.loading import Config, Overrides, load_recipe
from luthier.recipe.schema import Recipe, Source
from luthier.runs.run import Listener, Run, require_unused


def _as_sources(data: Any) -> Any:
    """Paths stay paths, and rows become a file."""
    if data is None or isinstance(data, str):
        return data
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike | Source) for item in items):
        return [item.model_dump() if isinstance(item, Source) else os.fspath(item) for item in items]
    from luthier.data.in_memory import store_rows

    return str(store_rows(data))


def build_recipe(data: Any, config: Config, overrides: Overrides, options: Mapping[str, Any]) -> Recipe:
    if isinstance(data, Recipe):
        data, config = None, data
    sources = {"data": _as_sources(data), "eval_data": _as_sources(options.get("eval_data"))}
    return load_recipe(config, {**options, **sources}, overrides)


def require_model(name: str, flag: str = "--model") -> None:
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"{flag} {name}: is a file. Name the folder that holds config.json and the weights.")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        hint = did_you_mean(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""  # noqa: PTH208
        raise InputError(
            f"{flag} {name}: no such folder.{hint or ' Check the path, or give a Hub name as owner/name.'}"
        )


def require_inputs(recipe: Recipe) -> None:
    if not recipe.data.sources:
        raise InputError("No data to train on. Name a file, for example: luthier train data.jsonl")
    from luthier.data.prompt_template import load_template
    from luthier.data.sources import require_present

    for source in (*recipe.data.sources, *recipe.eval.data):
        require_present(source)
    if recipe.data.template:
        load_template(recipe.data.template)
    require_model(recipe.model.name)


def _progress(listener: Listener | None) -> Any:
    return lambda text: listener({"event": "phase", "name": text}) if listener else None


def inspect(
    data: Any = None,
    *,
    config: Config = None,
    set: Overrides = (),
    rows: int = 3,
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `train` would learn from, as `luthier inspect --json` prints it. No weights are loaded."""
    recipe = build_recipe(data, config, set, options)
    require_inputs(recipe)
    from luthier.model.quiet import quiet_libraries

    with quiet_libraries():
        from luthier.training.plan import plan_data

        return plan_data(recipe, _progress(on_event)).describe(rows)


def train(
    data: Any = None, *, config: Config = None, set: Overrides = (), on_event: Listener | None = None, **options: Any
) -> Run:
    """Train, and return the finished run.

    `data` is a path, a list of paths, a list of dicts, a `datasets.Dataset` or a `Recipe`. `options` are the command's
    flags, with underscores. `set` maps dotted recipe keys to values. `on_event` is called with each event.
    """
    recipe = build_recipe(data, config, set, options)
    require_inputs(recipe)
    require_unused(recipe.out)
    from luthier.model.quiet import quiet_libraries

    with quiet_libraries():
        from luthier.training.loop import carry_out
        from luthier.training.plan import plan_training

        plan = plan_training(recipe, _progress(on_event))
        run = Run.create(plan.recipe, on_event)
        carry_out(plan, run)
    return run
