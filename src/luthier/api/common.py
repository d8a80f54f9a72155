"""What the verbs share: building a recipe, and loading the libraries once the cheap checks have passed."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dotenv import load_dotenv

from luthier.data.chat.prompt_template import load_chat_template, load_template
from luthier.display import program
from luthier.errors import InputError, blaming, did_you_mean, nearest_neighbour
from luthier.quiet import quiet_libraries
from luthier.recipe import keys
from luthier.recipe.addresses import remote_model
from luthier.recipe.facts import Fact
from luthier.recipe.loading import Config, Overrides, load_recipe
from luthier.recipe.options import DATA_OPTIONS, FLAGS, PRECISION
from luthier.recipe.schema import Data, Recipe, Source
from luthier.recipe.stages import split_stages
from luthier.runs.moves import with_moved_model
from luthier.runs.run import Listener, Run, is_run
from luthier.storage import cache_lock
from luthier.tasks import task_named

if TYPE_CHECKING:
    from luthier.generation.target import Responder, Target

PathLike = str | os.PathLike[str]
TARGET_OPTIONS = [option.name for option in (*DATA_OPTIONS, PRECISION)]
DRAWN_PROBLEMS = 1000
"""The rows of a run without data, whose environment draws its own problems."""


def require_model(name: str, flag: str) -> None:
    path, place = Path(name), f"{flag} {name:.200}".strip()
    try:
        if path.is_file():
            raise InputError(place, "is a file.", "Name the folder that holds config.json and the weights.")
        if path.exists() or not (name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1):
            return
        hint = nearest_neighbour(path) or " Check the path, or give a Hub name as owner/name."
    except OSError as error:
        raise InputError(place, f"cannot be opened ({error.strerror}).") from None
    raise InputError(place, "no such folder.", hint)


def require_sources(recipe: Recipe) -> None:
    from luthier.data.sources.files import require_present

    for key, sources in (("data.sources", recipe.data.sources), ("eval.data", recipe.eval.data)):
        with blaming(key):
            for source in sources:
                require_present(source)
    if recipe.data.task:
        task_named(recipe.data.task)
    with blaming("data.template"):
        if recipe.data.prompt_template:
            load_template(recipe.data.prompt_template)
        if recipe.data.chat_template:
            load_chat_template(recipe.data.chat_template)


def require_inputs(recipe: Recipe) -> None:
    from luthier.data.sources.files import require_present

    for stage in split_stages(recipe):
        teacher = stage.teacher
        if teacher and teacher.unlabelled and not teacher.answers:
            with blaming("teacher.unlabelled"):
                require_present(Source(path=teacher.unlabelled))
        if not (stage.data.sources or (teacher and (teacher.unlabelled or teacher.answers))):
            fix = f"Name a file, for example: {program()} train data.jsonl"
            raise InputError(cause="No data to train on.", fix=fix, key="data.sources")
        require_sources(stage)
        for key in keys.with_fact(Fact.MODEL):
            for name in filter(None, keys.values(stage, key)):
                if not (key == "teacher.name" and remote_model(name)):
                    with blaming(key):
                        require_model(name, FLAGS[key])


def _as_sources(data: Any) -> Any:
    """The `data` argument as a recipe's sources. Rows in memory are stored as a file first."""
    if data is None or isinstance(data, str):
        return data
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike | Source) for item in items):
        return [item.model_dump() if isinstance(item, Source) else os.fspath(item) for item in items]
    from luthier.data.sources.in_memory import store_rows

    return str(store_rows(data))


def with_drawn_problems(data: Data) -> Data:
    """Rows that only number the problems, for an environment that makes up its own."""
    drawn = _as_sources([{"episode": number} for number in range(DRAWN_PROBLEMS)])
    return data.replace(sources=(Source(path=drawn),))


def build_recipe(
    data: Any, config: Config, overrides: Overrides, options: Mapping[str, Any], *, runs: bool = False
) -> Recipe:
    if isinstance(data, Recipe):
        if config is not None:
            cause = "is a whole recipe, and config is another."
            raise InputError("data", cause, "Give one, and changes to it with `set`.")
        data, config = None, data
    sources = {"data": _as_sources(data), "eval_data": _as_sources(options.get("eval_data"))}
    recipe = load_recipe(config, {**options, **sources}, overrides, "train" if runs else "plan")
    if recipe.episodes.environment and not any(stage.data.sources for stage in split_stages(recipe)):
        recipe = recipe.replace(data=with_drawn_problems(recipe.data))
    if isinstance(config, str | os.PathLike) and is_run(folder := Path(config).parent) and Run(folder).record:
        start = Path(recipe.model.start_from or recipe.model.name)
        if start.is_absolute() and not start.exists():
            return with_moved_model(Run(folder), recipe)
    return recipe


@contextmanager
def libraries() -> Iterator[None]:
    """Read `.env`, which the libraries look at when they are imported, and keep them quiet."""
    load_dotenv(Path.cwd() / ".env")
    with quiet_libraries(), cache_lock():
        yield


def progress_of(listener: Listener | None) -> Callable[[str], None]:
    return lambda text: listener({"event": "phase", "name": text}) if listener else None


def target_recipe(target: PathLike, data: Any, overrides: Overrides, options: Mapping[str, Any]) -> Recipe:
    for name in options:
        if name not in TARGET_OPTIONS:
            raise InputError(name, "no such option.", did_you_mean(name, TARGET_OPTIONS))
    require_model(os.fspath(target), "")
    recipe = build_recipe(data, None, overrides, {**options, "model": os.fspath(target)})
    if idle := recipe.model_fields_set - {"model", "data", "runtime"}:
        cause = "applies only to training."
        raise InputError(f"--set {min(idle)}", cause, "Here, only model, data and runtime can be set.")
    require_sources(recipe)
    return recipe


def target_for(recipe: Recipe) -> "Target":
    from luthier.generation.target import Target

    return Target(recipe.model, recipe.runtime, recipe.data.chat_template)


def responder_for(recipe: Recipe, *, constrain: bool) -> "Responder":
    from luthier.generation.target import responder_of

    return responder_of(target_for(recipe), constrain=constrain)
