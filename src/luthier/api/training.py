"""The verbs that plan and train, and those that check and tidy the machine for it."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from luthier.api.common import (
    PathLike,
    build_recipe,
    libraries,
    progress_of,
    require_inputs,
    require_model,
    runtime_to_try,
    taking_turns,
)
from luthier.errors import InputError, explaining_os_errors, require_at_least
from luthier.recipe.foreign.recognition import original_of
from luthier.recipe.loading import Config, Overrides, load_recipe
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import digest_of, require_searchable, with_search
from luthier.runs import notebook
from luthier.runs.events import drop_unfinished_line, finite
from luthier.runs.lock import locked
from luthier.runs.moves import with_moved_inputs
from luthier.runs.processes import wait_for_turn
from luthier.runs.report import restore_result
from luthier.runs.run import Listener, Run, is_run, require_unused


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
    with taking_turns(on_event), libraries():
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
    with taking_turns(on_event, needed=not detach), libraries():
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
    with taking_turns(on_event, needed=not detach), ExitStack() as stack:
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


MOST_QUESTIONS = 20


def _require_own_file(out: Path) -> None:
    if out.suffix.lower() != ".jsonl" or out.is_dir():
        raise InputError(f"--out {out}", "should be a file whose name ends in .jsonl.")
    if out.exists():
        with out.open("rb") as file:
            if b'"origin": "model-written"' not in file.readline(100_000):
                raise InputError(f"--out {out}", "exists already, and is never overwritten.", "Pick a new name.")


@explaining_os_errors()
def synthesize(
    documents: PathLike | Sequence[PathLike],
    teacher: PathLike,
    out: PathLike,
    *,
    questions: int = 3,
    about: str | None = None,
    limit: int | None = None,
    precision: str | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
) -> dict[str, Any]:
    """Write questions and answers about documents to `out`, ready for `train`. Called again, it goes on."""
    from luthier.data.passages import find_documents, read_passages
    from luthier.data.rows import Tally

    require_at_least(1, questions=questions, limit=1 if limit is None else limit)
    if questions > MOST_QUESTIONS:
        raise InputError(f"--questions {questions}", f"is over the limit of {MOST_QUESTIONS} for a passage.")
    recipe = load_recipe(None, {"teacher": os.fspath(teacher), "precision": precision}, set)
    assert recipe.teacher is not None
    usable = {"teacher": {"name", "revision", "quantization", "trust_remote_code"}, "data": {"encoding"}}
    usable["sampling"] = {"max_new_tokens"}
    usable["runtime"] = {"device", "precision", "fast_path"}
    if recipe.model_dump(exclude_unset=True) != recipe.model_dump(exclude_unset=True, include=usable):
        names = ", ".join(f"{section}.{key}" for section, keys in usable.items() for key in sorted(keys))
        raise InputError("--set", f"synthesize takes only {names}.", "Leave the others out.")
    if not recipe.teacher.is_remote:
        require_model(recipe.teacher.name, "--teacher")
    _require_own_file(path := Path(out).expanduser())
    names_given = [os.fspath(x) for x in ([documents] if isinstance(documents, str | os.PathLike) else documents)]
    tally, progress = Tally(), progress_of(on_event)
    passages = read_passages(find_documents(names_given, tally), recipe.data.encoding, tally, progress)
    if not passages:
        raise InputError(", ".join(names_given), " ".join(["there is no passage to ask about.", *tally.messages()]))
    if limit and limit < len(passages):
        tally.warn(f"--limit takes the first {limit:,} of {len(passages):,} passages.")
    with libraries():
        from luthier.generation import synthesis
        from luthier.generation.completer import CachedTeacher

        most_tokens = recipe.sampling.max_new_tokens if recipe.sampling.model_fields_set else None
        teacher_model, wanted = (
            CachedTeacher(recipe.teacher, recipe.runtime),
            synthesis.SynthesisOptions(questions, about, most_tokens),
        )
        return dict(synthesis.synthesize(passages[:limit], teacher_model, wanted, path, tally, progress))


@explaining_os_errors()
def doctor(*, precision: str | None = None, set: Overrides = (), on_event: Listener | None = None) -> dict[str, Any]:
    """Try each fast path on this machine against the plain model, as `luthier doctor --json` prints it."""
    runtime = runtime_to_try(load_recipe(None, {"precision": precision}, set))
    with taking_turns(on_event), libraries():
        from luthier.training.doctor import diagnose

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
