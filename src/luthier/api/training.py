"""The verbs that plan and train, and those that check and tidy the machine for it."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dotenv import load_dotenv

from luthier.api.common import PathLike, build_recipe, libraries, progress_of, require_inputs
from luthier.display import program, quoted_path
from luthier.errors import InputError, explaining_os_errors, require_at_least
from luthier.recipe.foreign.recognition import original_of
from luthier.recipe.loading import Config, Overrides, load_recipe
from luthier.recipe.schema import Recipe, Runtime
from luthier.recipe.stages import command_digest, digest_of, require_searchable, with_search
from luthier.runs import cleaning, notebook
from luthier.runs.events import drop_unfinished_line, finite
from luthier.runs.moves import with_moved_inputs
from luthier.runs.processes import wait_for_turn
from luthier.runs.report import restore_result
from luthier.runs.run import Listener, Run, is_run, locked, require_unused

_RANDOM_STATE = threading.RLock()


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
    return notebook.ShownPlan({**stages[0], "stages": stages} if len(stages) > 1 else stages[0])


@explaining_os_errors()
def dry_run(
    data: Any = None, *, config: Config = None, set: Overrides = (), on_event: Listener | None = None, **options: Any
) -> dict[str, Any]:
    """The plan, with the memory and time measured on a few real steps. Nothing is kept."""
    recipe = build_recipe(data, config, set, options, runs=True)
    require_inputs(recipe)
    with _taking_turns(on_event), libraries():
        from luthier.training import launch

        return notebook.ShownPlan(finite(launch.dry_run(recipe, on_event, progress_of(on_event))))


@explaining_os_errors()
def train(
    data: Any = None,
    *,
    config: Config = None,
    set: Overrides = (),
    detach: bool = False,
    queue: bool = False,
    resume: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Run:
    """Train, and return the run: finished, or with `detach` still running.

    `data` is a path, a list of paths, a list of dicts, a `datasets.Dataset` or a `Recipe`. `options` are the command's
    flags, with underscores. `set` maps dotted recipe keys to values. `on_event` is called with each event.
    With `queue`, the run waits until the other runs in its folder have ended. With `resume`, a run that the same
    call began in `out` goes on, or is returned if it is done.
    """
    began = time.time()
    recipe = build_recipe(data, config, set, options, runs=True)
    if resume and (run := _begun_earlier(recipe, on_event, detach, queue)):
        return run
    return _begin(recipe, config, on_event, began, detach=detach, queue=queue)


def _begun_earlier(recipe: Recipe, on_event: Listener | None, detach: bool, queue: bool) -> Run | None:
    if recipe.out is None:
        raise InputError("--resume", "needs to know where the run is.", "Name its directory with --out.")
    if not is_run(out := Path(recipe.out).expanduser()):
        return None
    if Run(out).record.get("command") != command_digest(recipe):
        fix = f"Pick a new directory, or go on with that run as it is: {program()} resume {quoted_path(out)}"
        raise InputError(f"--out {recipe.out}", "holds a run that another command began.", fix, key="out")
    return resume(out, devices=recipe.runtime.devices, detach=detach, queue=queue, on_event=on_event)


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
    return _begin(recipe, config, on_event, began, detach=detach, queue=queue)


def _begin(recipe: Recipe, config: Config, on_event: Listener | None, began: float, detach: bool, queue: bool) -> Run:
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


@explaining_os_errors()
def doctor(*, precision: str | None = None, set: Overrides = (), on_event: Listener | None = None) -> dict[str, Any]:
    """Try each fast path on this machine against the plain model, as `luthier doctor --json` prints it."""
    recipe = load_recipe(None, {"precision": precision}, set)
    # It has a model of its own and one process.
    usable = ("device", "precision", "matmul", "compile", "activation_checkpointing")
    runtime = Runtime(**{name: getattr(recipe.runtime, name) for name in usable})
    if recipe != Recipe(runtime=runtime):
        names = ", ".join(f"runtime.{name}" for name in usable)
        raise InputError("--set", f"doctor takes only {names}.", "Leave the others out.")
    with _taking_turns(on_event), libraries():
        from luthier.training.doctor import diagnose

        return dict(diagnose(runtime, progress_of(on_event)))


@explaining_os_errors()
def clean(folder: PathLike = ".", *, remove: bool = False) -> dict[str, Any]:
    """What the caches and the checkpoints of the runs in `folder` take. With `remove`, what nothing needs goes."""
    if not Path(folder).is_dir():
        raise InputError(folder, "no such folder.", "Name the one that holds the runs.")
    load_dotenv(Path.cwd() / ".env")  # It may say where the cache is.
    return dict(cleaning.clean(Path(folder), remove=remove))
