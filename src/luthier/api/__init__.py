"""Luthier's verbs, for Python. Heavy libraries are imported after the cheap checks, so bad input fails at once."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from luthier.api.checks import require_inputs, require_model, require_new_table, require_sources, runtime_to_try
from luthier.errors import InputError, did_you_mean, explaining_os_errors, require_at_least
from luthier.recipe import keys
from luthier.recipe.foreign.original import original_of
from luthier.recipe.loading import Config, Overrides, load_recipe
from luthier.recipe.options import DATA_OPTIONS, PRECISION
from luthier.recipe.schema import Export, Recipe, Source
from luthier.recipe.searching import digest_of, require_searchable, with_search
from luthier.runs import notebook
from luthier.runs.ending import restore_result
from luthier.runs.event_log import drop_unfinished_line, finite
from luthier.runs.lock import locked
from luthier.runs.moves import with_moved_inputs, with_moved_model
from luthier.runs.queue import wait_for_turn
from luthier.runs.run import Listener, Run, is_run, require_unused
from luthier.storage import cache_lock

if TYPE_CHECKING:
    from luthier.generation.responder import Responder
    from luthier.prediction.loaded import LoadedModel

PathLike = str | os.PathLike[str]
TARGET_OPTIONS = [option.name for option in (*DATA_OPTIONS, PRECISION)]
_RANDOM_STATE = threading.RLock()


def _as_sources(data: Any) -> Any:
    """The `data` argument as a recipe's sources. Rows in memory are stored as a file first."""
    if data is None or isinstance(data, str):
        return data
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike | Source) for item in items):
        return [item.model_dump() if isinstance(item, Source) else os.fspath(item) for item in items]
    from luthier.data.sources.in_memory import store_rows

    return str(store_rows(data))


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
    if isinstance(config, str | os.PathLike) and is_run(folder := Path(config).parent) and Run(folder).record:
        start = Path(recipe.model.start_from or recipe.model.name)
        if start.is_absolute() and not start.exists():
            return with_moved_model(Run(folder), recipe)
    return recipe


@contextmanager
def libraries() -> Iterator[None]:
    """Read `.env`, which the libraries look at when they are imported, and keep them quiet."""
    from dotenv import load_dotenv

    from luthier.quiet import quiet_libraries

    load_dotenv(Path.cwd() / ".env")
    with quiet_libraries(), cache_lock():
        yield


@contextmanager
def _taking_turns(listener: Listener | None, *, needed: bool = True) -> Iterator[None]:
    """Make threads that seed torch go one after another, since a process has one random state."""
    if not needed:
        yield
        return
    if not _RANDOM_STATE.acquire(blocking=False):
        progress_of(listener)("Waiting for the run in another thread")
        _RANDOM_STATE.acquire()
    try:
        yield
    finally:
        _RANDOM_STATE.release()


def progress_of(listener: Listener | None) -> Callable[[str], None]:
    return lambda text: listener({"event": "phase", "name": text}) if listener else None


@explaining_os_errors()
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
    require_at_least(0, rows=rows)
    recipe = build_recipe(data, config, set, options)
    require_inputs(recipe)
    with libraries():
        from luthier.training.plan import plan_data

        stages = [plan.describe(rows) for plan in plan_data(recipe, progress_of(on_event))]
    return notebook.Preview({**stages[0], "stages": stages} if len(stages) > 1 else stages[0])


@explaining_os_errors()
def dry_run(
    data: Any = None, *, config: Config = None, set: Overrides = (), on_event: Listener | None = None, **options: Any
) -> dict[str, Any]:
    """The plan, with the memory and time measured on a few real steps. Nothing is kept."""
    recipe = build_recipe(data, config, set, options, runs=True)
    require_inputs(recipe)
    with _taking_turns(on_event), libraries():
        from luthier.training import launch

        return notebook.Preview(finite(launch.dry_run(recipe, on_event, progress_of(on_event))))


@explaining_os_errors()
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
    began = time.time()
    return _begin(build_recipe(data, config, set, options, runs=True), config, _Start(began, detach, queue), on_event)


@explaining_os_errors()
def tune(
    data: Any = None,
    *,
    config: Config = None,
    set: Overrides = (),
    detach: bool = False,
    queue: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Run:
    """Search the settings that are left open for `minutes`, and train with the best. Otherwise it is like `train`.

    The trials are in `run.result["tuning"]`. The same call with the same `out` goes on with an unfinished search.
    """
    began = time.time()
    recipe = with_search(build_recipe(data, config, set, options, runs=True))
    require_searchable(recipe)
    out = Path(recipe.out).expanduser() if recipe.out else None
    if out and is_run(out) and Run(out).status != "done" and Run(out).record.get("asked") == digest_of(recipe):
        return resume(out, detach=detach, queue=queue, on_event=on_event)
    return _begin(recipe, config, _Start(began, detach, queue), on_event)


class _Start(NamedTuple):
    began: float
    detach: bool
    queue: bool


def _begin(recipe: Recipe, config: Config, start: _Start, on_event: Listener | None) -> Run:
    began, detach, queue = start
    on_event = on_event or (None if detach else notebook.live_progress())
    original = original_of(Path(config)) if isinstance(config, str | os.PathLike) else None
    require_inputs(recipe)
    if os.environ.get("RANK", "0") == "0":
        require_unused(recipe.out)
    with _taking_turns(on_event, needed=not detach), libraries():
        from luthier.training import launch

        return launch.begin(recipe, on_event, launch.Launch(progress_of(on_event), detach, queue, began), original)


@explaining_os_errors()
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
        opened.require_output()
        restore_result(opened)
        return opened
    on_event = opened.listener = on_event or (None if detach else notebook.live_progress())
    with _taking_turns(on_event, needed=not detach), ExitStack() as stack:
        lock, has_log = None, opened.events_path.exists()
        if opened.writes:
            lock = stack.enter_context(locked(opened.path))
            drop_unfinished_line(opened.events_path)
        stored = load_recipe(opened.path / "recipe.yaml", {"devices": devices}, set, "train", opened.record.get("id"))
        recipe = with_moved_inputs(opened, stored)
        if not has_log:
            opened.notify("events.jsonl was missing, so the run's curves begin where it goes on.")
        require_inputs(recipe)
        if queue and not detach and not wait_for_turn(opened):
            return opened
        began = time.time()
        with libraries():
            from luthier.training import launch

            launch.resume(opened, lock, recipe, launch.Launch(progress_of(on_event), detach, queue and detach, began))
    return opened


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


def responder_for(recipe: Recipe, *, constrain: bool) -> "Responder":
    from luthier.generation.responder import Responder
    from luthier.generation.target import Target

    return Responder(Target(recipe.model, recipe.runtime, recipe.data.chat_template), constrain=constrain)


def _pattern(extract: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(extract) if extract else None
    except re.error as error:
        raise InputError(f"--extract {extract}", f"is not a regular expression ({error}).", "Try '#### (.+)'") from None


@explaining_os_errors()
def evaluate(
    target: PathLike,
    data: Any = None,
    *,
    generate: bool = False,
    extract: str | None = None,
    save: PathLike | None = None,
    max_new_tokens: int | None = None,
    base: bool = True,
    metric: str | None = None,
    reward: str | Sequence[str] | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a run, checkpoint, adapter, model or GGUF file, as `luthier eval --json` prints it."""
    require_at_least(1, max_new_tokens=1 if max_new_tokens is None else max_new_tokens)
    is_gguf = Path(target).suffix.lower() == ".gguf" and Path(target).is_file()
    recipe = target_recipe(Path(target).absolute().parent if is_gguf else target, data, set, options)
    pattern, scoring = _pattern(extract), load_recipe(None, {"metric": metric, "reward": reward})
    if is_gguf and reward:
        raise InputError("--reward", "does not work on a GGUF file.", "Score the run that it was made from.")
    if save is not None and (Path(save).exists() or not Path(save).parent.is_dir()):
        raise InputError(f"--save {save}", "exists already, or its folder does not.", "Name a new file.")
    with libraries():
        from luthier.evaluation.evaluating import Generation, Wishes, evaluate_target
        from luthier.evaluation.gguf_file import evaluate_gguf
        from luthier.generation.target import Target

        wanted = generate or pattern or save or max_new_tokens
        generation = Generation(max_new_tokens, pattern, Path(save) if save else None) if wanted else None
        wishes = Wishes(generation, scoring.eval.metric, base, scoring.rewards.use)
        if is_gguf:
            return notebook.Evaluation(evaluate_gguf(Path(target), recipe.data, wishes, progress_of(on_event)))
        opened = Target(recipe.model, recipe.runtime, recipe.data.chat_template)
        return notebook.Evaluation(evaluate_target(opened, recipe.data, wishes, progress_of(on_event)))


@explaining_os_errors()
def compare(
    *runs: PathLike | Sequence[PathLike],
    data: Any = None,
    metric: str | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score runs on the same rows, say whether they differ, and list the settings that do."""
    targets = [run for each in runs for run in ([each] if isinstance(each, str | os.PathLike) else each)]
    if len(targets) < 2:
        raise InputError(cause="There is nothing to compare.", fix="Name at least two runs.")
    recipes = [target_recipe(target, data, set, options) for target in targets]
    metric = load_recipe(None, {"metric": metric}).eval.metric
    with libraries():
        from luthier.evaluation.comparing import compare_targets
        from luthier.evaluation.evaluating import Wishes
        from luthier.generation.target import Target

        opening = [partial(Target, each.model, each.runtime, each.data.chat_template) for each in recipes]
        return notebook.Compared(
            compare_targets(opening, recipes[0].data, Wishes(metric=metric), progress_of(on_event))
        )


@explaining_os_errors()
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
    require_at_least(1, batch_size=batch_size, max_new_tokens=max_new_tokens)
    require_at_least(0, seed=seed)
    require_at_least(0.0, temperature=temperature)
    recipe = target_recipe(model, prompts, set, options)
    if Path(out).suffix != ".jsonl" or Path(out).is_dir():
        raise InputError(f"--out {out}", "should be a file whose name ends in .jsonl.")
    with libraries():
        from luthier.generation.answer_file import write_answers
        from luthier.generation.jobs import Sampling

        responder, sampling = responder_for(recipe, constrain=False), Sampling(max_new_tokens, temperature, seed=seed)
        return dict(write_answers(responder, recipe.data, Path(out), sampling, batch_size, progress_of(on_event)))


@explaining_os_errors()
def predict(
    target: PathLike,
    data: Any,
    out: PathLike | None = None,
    *,
    max_new_tokens: int = 512,
    constrain: bool = True,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> Any:
    """Write every row to `out` with its prediction, confidence and problem. A second call goes on after a stop.

    Without `out`, `data` is a pandas DataFrame, and a new one is returned.
    """
    require_at_least(1, max_new_tokens=max_new_tokens)
    if out is None:
        if not hasattr(data, "itertuples"):
            raise InputError("out", "is missing.", "Name a file to write, or give a pandas DataFrame to get one back.")
        return load(target, constrain=constrain, set=set, **options).predict_frame(data, max_new_tokens=max_new_tokens)
    recipe, path = target_recipe(target, data, set, options), Path(out).expanduser()
    require_new_table(path, has_data=bool(recipe.data.sources))
    with libraries():
        from luthier.prediction.predicting import predict_file

        responder = responder_for(recipe, constrain=constrain)
        return dict(predict_file(responder, recipe.data, path, max_new_tokens, progress_of(on_event)))


@explaining_os_errors()
def load(target: PathLike, *, constrain: bool = True, set: Overrides = (), **options: Any) -> "LoadedModel":
    """Load a run, checkpoint, adapter or model once, for many calls of `predict(rows)` and `chat(messages)`."""
    recipe = target_recipe(target, None, set, options)
    with libraries():
        from luthier.prediction.loaded import LoadedModel

        return LoadedModel(responder_for(recipe, constrain=constrain), recipe.data)


@explaining_os_errors()
def chat(
    target: PathLike,
    message: str | Sequence[Mapping[str, Any]],
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    set: Overrides = (),
) -> str:
    """One reply, prompted and stopped as in training. `message` is a text, or a conversation's turns so far."""
    require_at_least(1, max_new_tokens=max_new_tokens)
    require_at_least(0.0, temperature=temperature)
    recipe = target_recipe(target, None, set, {})
    with libraries():
        from luthier.generation.conversation import ChatSettings, reply, turns_of
        from luthier.generation.target import Target

        turns, opened = turns_of(message), Target(recipe.model, recipe.runtime, recipe.data.chat_template)
        return reply(opened, turns, ChatSettings(system, max_new_tokens, temperature)).text


@explaining_os_errors()
def export(run: PathLike, to: str, out: PathLike, *, set: Overrides = (), **options: Any) -> dict[str, Any]:
    """Write or upload a model in another form. `options` are dtype, quant, merge and public."""
    given = {"to": to, "out": os.fspath(out)} | {name: value for name, value in options.items() if value is not None}
    try:
        settings = Export.model_validate(given)
    except ValidationError as error:
        raise keys.explain(error, {name: f"--{name}" for name in given}, "export") from None
    recipe = target_recipe(run, None, set, {})
    with libraries():
        from luthier.exports.exporting import export_target
        from luthier.generation.target import Target

        return dict(export_target(Target(recipe.model), settings))


@explaining_os_errors()
def doctor(*, precision: str | None = None, set: Overrides = (), on_event: Listener | None = None) -> dict[str, Any]:
    """Try each fast path on this machine against the plain model, as `luthier doctor --json` prints it."""
    runtime = runtime_to_try(load_recipe(None, {"precision": precision}, set))
    with _taking_turns(on_event), libraries():
        from luthier.diagnosis.report import diagnose

        return dict(diagnose(runtime, progress_of(on_event)))


@explaining_os_errors()
def clean(folder: PathLike = ".", *, remove: bool = False) -> dict[str, Any]:
    """What the caches and the checkpoints of the runs in `folder` take. With `remove`, what nothing needs goes."""
    from dotenv import load_dotenv

    from luthier.runs import cleaning

    if not Path(folder).is_dir():
        raise InputError(folder, "no such folder.", "Name the one that holds the runs.")
    load_dotenv(Path.cwd() / ".env")  # It may say where the cache is.
    return dict(cleaning.clean(Path(folder), remove=remove))
