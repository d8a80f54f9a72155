"""Beginning or resuming a run: here, detached, on several local ranks, or as one rank under torchrun."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from luthier.data.corpus.split import Split
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.evaluation.records import keep_held_out, keep_split
from luthier.exports.exporting import check_planned_exports
from luthier.hardware.devices import find_device
from luthier.hardware.world import World, joined_world
from luthier.recipe.consent import remember_consent
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import digest_of, join_stages
from luthier.runs import processes
from luthier.runs.cleaning import register
from luthier.runs.plans import Estimate
from luthier.runs.processes import join_queue, wait_for_turn
from luthier.runs.results import Record
from luthier.runs.run import Listener, Run
from luthier.storage import write_atomically
from luthier.training.dry_run import time_steps
from luthier.training.identity import fit_plans_to_run, identify, provenance
from luthier.training.plan import Plan, plan_training
from luthier.training.stages import carry_out


def _plan_together(
    recipe: Recipe, world: World, progress: Progress, *, is_dry: bool = False
) -> tuple[list[Plan], Recipe]:
    """Each stage's plan, and the recipe to store. The first rank makes the choices, and fills the caches, for all."""
    if world.size > 1 and recipe.runtime.devices > 1:
        cause = "torchrun has started the processes already."
        raise InputError(cause=cause, fix="Leave out --devices, or resume with --devices 1.", key="runtime.devices")
    plans = plan_training(recipe, progress, asks_teacher=not is_dry) if world.leads else []
    resolved = world.broadcast(plans and join_stages(recipe, [plan.recipe for plan in plans]))
    return plans or plan_training(resolved, progress), resolved


class Launch(NamedTuple):
    progress: Progress
    detach: bool
    queue: bool
    began: float


def _proceed(plans: Sequence[Plan], run: Run, lock: int | None, world: World, how: Launch) -> None:
    if world.leads:
        if not run.held_out_path.exists():
            keep_held_out(run, plans[-1].corpus.held_out, plans[-1].model_spec.vocabulary)
        keep_split(run, reduce(Split.then, (plan.split for plan in plans)))
        remember_consent(run.recipe, run.record["id"])
        register(run)
        (run.path / "report.html").unlink(missing_ok=True)  # That of an earlier ending is no longer true.
    if lock is not None and how.detach:
        if how.queue:
            join_queue(run)
        processes.detach(run, lock, queue=how.queue)
        return
    if how.queue and world.size == 1 and not wait_for_turn(run):
        return
    run.log({"event": "start", "pid": os.getpid(), "began": time.time() if how.queue else how.began})
    if lock is not None and (devices := plans[0].recipe.runtime.devices) > 1:
        processes.supervise(run, lock, devices)
    else:
        carry_out(plans, run, world)


def begin(recipe: Recipe, listener: Listener | None, how: Launch, original: tuple[str, str] | None = None) -> Run:
    """`original` is the name and text of another tool's config, for the run to keep."""
    with joined_world(find_device(recipe.runtime.device)) as world, ExitStack() as stack:
        if how.detach and world.size > 1:
            cause = "--detach does not work under torchrun, which has to see its processes end."
            raise InputError(cause=cause, fix="Leave it out.")
        plans, resolved = _plan_together(recipe, world, how.progress)
        resolved = resolved.replace(export=check_planned_exports(resolved, plans[-1].model_spec))
        existed, lock = recipe.out is not None and Path(recipe.out).exists(), None
        if world.leads:
            record: Record = {"identity": list(map(identify, plans)), "provenance": provenance(plans)}
            if recipe.search:
                record["asked"] = digest_of(recipe)
            run, lock = stack.enter_context(Run.create(resolved, record, listener))
            if original:
                write_atomically(run.path / original[0], original[1])
        path = world.broadcast(world.leads and run.path)
        run = run if world.leads else Run(path, writes=False)
        if how.detach and listener:
            listener({"event": "plan", "stage": 1, "stages": len(plans), **plans[0].describe()})
        try:
            _proceed(plans, run, lock, world, how)
        except (InputError, OSError):
            if world.leads and not run.events("step"):
                run.discard(keep_folder=existed)
            raise
    return run


def _dry_run_on_ranks(recipe: Recipe, listener: Listener | None) -> Estimate:
    with Run.create(recipe, {"dry": True}, listener) as (run, lock):
        try:
            processes.supervise(run, lock, recipe.runtime.devices)
        except RunError:  # Its advice is about a run, and this one is about to be removed.
            printed = (run.path / "ranks.log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"The dry run failed. {printed or 'A rank was killed, perhaps for its memory.'}") from None
        return run.events("done")[0]["estimate"]


def dry_run(recipe: Recipe, listener: Listener | None, progress: Progress) -> Estimate:
    with joined_world(find_device(recipe.runtime.device)) as world:
        plans, resolved = _plan_together(recipe, world, progress, is_dry=True)
        # Under torchrun, the working directory is what the machines are likeliest to share.
        with tempfile.TemporaryDirectory(dir=Path.cwd() if world.size > 1 else None) as folder:
            if resolved.runtime.devices > 1:
                return _dry_run_on_ranks(resolved.replace(out=folder), listener)
            estimate = time_steps(plans, Run(world.broadcast(folder), listener, writes=world.leads), world)
            world.wait()
            return estimate


def resume(run: Run, lock: int | None, recipe: Recipe, how: Launch) -> None:
    with joined_world(find_device(recipe.runtime.device)) as world:
        plans, resolved = _plan_together(recipe, world, how.progress)
        if fit_plans_to_run(run, plans):
            run.notify(
                "This Luthier reads its data otherwise than the one that began the run, and goes on with those rows."
            )
        if world.leads and resolved != run.recipe:
            run.save_recipe(resolved)
        _proceed(plans, run, lock, world, how)
