"""Luthier's verbs, for Python. Heavy libraries are imported after the cheap checks, so bad input fails at once."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from luthier.checks import require_inputs, require_model, require_sources
from luthier.errors import InputError, did_you_mean
from luthier.recipe import keys
from luthier.recipe.loading import Config, Overrides, load_recipe
from luthier.recipe.options import DATA_OPTIONS, PRECISION
from luthier.recipe.schema import Export, Recipe, Source
from luthier.runs.events import drop_unfinished_line
from luthier.runs.lock import locked
from luthier.runs.queue import wait_for_turn
from luthier.runs.run import Listener, Run, require_unused

PathLike = str | os.PathLike[str]
TARGET_OPTIONS = [option.name for option in (*DATA_OPTIONS, PRECISION)]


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


@contextmanager
def libraries() -> Iterator[None]:
    """Read `.env`, which the libraries look at when they are imported, and keep them quiet."""
    from dotenv import load_dotenv

    from luthier.model.quiet import quiet_libraries

    load_dotenv(Path.cwd() / ".env")
    with quiet_libraries():
        yield


def _progress(listener: Listener | None) -> Callable[[str], None]:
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
    with libraries():
        from luthier.training.plan import plan_data

        stages = [plan.describe(rows) for plan in plan_data(recipe, _progress(on_event))]
    return stages[0] | ({"stages": stages} if len(stages) > 1 else {})


def dry_run(
    data: Any = None, *, config: Config = None, set: Overrides = (), on_event: Listener | None = None, **options: Any
) -> dict[str, Any]:
    """The plan, with the memory and time measured on a few real steps. Nothing is kept."""
    recipe = build_recipe(data, config, set, options)
    require_inputs(recipe)
    with libraries():
        from luthier.training.launch import rehearse

        return rehearse(recipe, on_event, _progress(on_event))


def train(
    data: Any = None,
    *,
    config: Config = None,
    set: Overrides = (),
    detach: bool = False,
    queue: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Run:
    """Train, and return the run: finished, or with `detach` still running.

    `data` is a path, a list of paths, a list of dicts, a `datasets.Dataset` or a `Recipe`. `options` are the command's
    flags, with underscores. `set` maps dotted recipe keys to values. `on_event` is called with each event.
    With `queue`, the run waits until the other runs in its folder have ended.
    """
    recipe = build_recipe(data, config, set, options)
    require_inputs(recipe)
    if os.environ.get("RANK", "0") == "0":
        require_unused(recipe.out)
    with libraries():
        from luthier.training.launch import begin

        return begin(recipe, on_event, _progress(on_event), detach=detach, queue=queue)


def resume(
    run: PathLike,
    *,
    devices: int | None = None,
    set: Overrides = (),
    detach: bool = False,
    queue: bool = False,
    on_event: Listener | None = None,
) -> Run:
    """Go on with a stopped, failed or crashed run. Only settings that leave the result alone may change."""
    opened = Run.open(run, on_event)
    opened.writes = os.environ.get("RANK", "0") == "0"
    if opened.status == "done":
        return opened
    with ExitStack() as stack:
        lock = None
        if opened.writes:
            lock = stack.enter_context(locked(opened.path))
            drop_unfinished_line(opened.events_path)
        recipe = load_recipe(opened.path / "recipe.yaml", {"devices": devices}, set)
        require_inputs(recipe)
        if queue and not detach and not wait_for_turn(opened):
            return opened
        with libraries():
            from luthier.training.launch import go_on

            go_on(opened, lock, recipe, _progress(on_event), detach=detach, queue=queue)
    return opened


def target_recipe(target: PathLike, data: Any, overrides: Overrides, options: Mapping[str, Any]) -> Recipe:
    for name in options:
        if name not in TARGET_OPTIONS:
            raise InputError(f"{name}: no such option.{did_you_mean(name, TARGET_OPTIONS)}")
    require_model(os.fspath(target), "")
    recipe = build_recipe(data, None, overrides, {**options, "model": os.fspath(target)})
    if idle := recipe.model_fields_set - {"model", "data", "runtime"}:
        raise InputError(f"--set {min(idle)}: applies only to training. Here, only model, data and runtime can be set.")
    require_sources(recipe)
    return recipe


def _pattern(extract: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(extract) if extract else None
    except re.error as error:
        raise InputError(f"--extract {extract}: is not a regular expression ({error}). Try '#### (.+)'") from None


def evaluate(
    target: PathLike,
    data: Any = None,
    *,
    generate: bool = False,
    extract: str | None = None,
    save: PathLike | None = None,
    max_new_tokens: int | None = None,
    base: bool = True,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a run, checkpoint, adapter or model, as `luthier eval --json` prints it."""
    recipe, pattern = target_recipe(target, data, set, options), _pattern(extract)
    if save is not None and (Path(save).exists() or not Path(save).parent.is_dir()):
        raise InputError(f"--save {save}: exists already, or its folder does not. Name a new file.")
    with libraries():
        from luthier.results.evaluation import Generation, evaluate_target
        from luthier.results.target import Target

        wanted = generate or pattern or save or max_new_tokens
        generation = Generation(max_new_tokens, pattern, Path(save) if save else None) if wanted else None
        return evaluate_target(Target(recipe.model, recipe.runtime), recipe.data, generation, base, _progress(on_event))


def generate(
    model: PathLike,
    prompts: Any,
    out: PathLike,
    *,
    batch_size: int = 16,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int = 0,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a model's answers to `out` as training data. Called again, it goes on where it stopped."""
    recipe = target_recipe(model, prompts, set, options)
    if Path(out).suffix != ".jsonl" or Path(out).is_dir():
        raise InputError(f"--out {out}: should be a file whose name ends in .jsonl.")
    with libraries():
        from luthier.results.answer_file import write_answers
        from luthier.results.target import Target

        target = Target(recipe.model, recipe.runtime)
        return write_answers(
            target,
            recipe.data,
            Path(out),
            _progress(on_event),
            batch_size=batch_size,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
        )


def chat(
    target: PathLike,
    message: str,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    set: Overrides = (),
) -> str:
    """One reply, prompted and stopped as in training."""
    recipe = target_recipe(target, None, set, {})
    with libraries():
        from luthier.data.samples import Turn
        from luthier.results.conversation import reply
        from luthier.results.target import Target

        opened, turns = Target(recipe.model, recipe.runtime), [Turn("user", message)]
        return reply(opened, turns, system=system, max_new_tokens=max_new_tokens, temperature=temperature).text


def export(run: PathLike, to: str, out: PathLike, *, set: Overrides = (), **options: Any) -> dict[str, Any]:
    """`options` are the keys of a recipe's `export`: dtype, quant, merge and public."""
    given = {"to": to, "out": os.fspath(out)} | {name: value for name, value in options.items() if value is not None}
    try:
        settings = Export.model_validate(given)
    except ValidationError as error:
        raise InputError(keys.explain(error, {name: f"--{name}" for name in given}, "export")) from None
    recipe = target_recipe(run, None, set, {})
    with libraries():
        from luthier.results.export import export_target
        from luthier.results.target import Target

        return export_target(Target(recipe.model), settings)
