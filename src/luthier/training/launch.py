"""Beginning, resuming or trying out a run: here, detached, on several local ranks, or as one rank under torchrun."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from luthier.data.corpus.split import Split
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.evaluation.records import keep_held_out, keep_pictures, keep_split
from luthier.exports.exporting import check_planned_exports
from luthier.hardware.devices import find_device, memory_taken
from luthier.hardware.heap import keep_freed_memory
from luthier.hardware.world import World, joined_world
from luthier.recipe.consent import remember_consent
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import command_digest, digest_of, join_stages
from luthier.runs import processes
from luthier.runs.cleaning import register
from luthier.runs.plans import Estimate
from luthier.runs.processes import Signals, join_queue, wait_for_turn
from luthier.runs.results import Record
from luthier.runs.run import Listener, Run
from luthier.sequences.packs import tree_size
from luthier.sequences.rows import examples_of
from luthier.storage import write_atomically
from luthier.training.augmenting import prepare_replay
from luthier.training.before_and_after import Overhead
from luthier.training.identity import fit_plans_to_run, identify, provenance
from luthier.training.learner import Stage
from luthier.training.plan import FORWARD_SHARE, VERDICT_SHARE, Plan, plan_training
from luthier.training.stages import carry_out, first_start, load_learner, prepare_start
from luthier.training.timing import Budget, fit_steps, seconds_per_step

ENOUGH_SECONDS = 5
VERDICT_EVALUATIONS, START_SECONDS = 10, 15
"""Roughly what a real run spends outside its steps: this many passes over the held-out rows, and loading."""


class Measured(NamedTuple):
    step_seconds: float
    evaluation_seconds: float
    memory_bytes: int


def _measure(stage: Stage) -> Measured:
    plan, world, run = stage.plan, stage.world, stage.run
    learner = load_learner(stage, prepare_start(stage, first_start(plan), run.path / f"base-{stage.number}"))
    learner.precompute_for_timing()
    prepare_replay(stage, learner)
    per_step, some = seconds_per_step(stage, learner, ENOUGH_SECONDS), plan.corpus.held_out[:256]
    per_token = per_step / fmean(tree_size(examples_of(groups)) for groups in plan.sampled_steps)
    held_out_tokens = tree_size(examples_of(some)) * len(plan.corpus.held_out) / len(some) if some else 0
    memory = int(world.largest([memory_taken(world.device)])[0])
    return Measured(per_step, FORWARD_SHARE * per_token * held_out_tokens, memory)


def _estimate(plan: Plan, pace: Measured) -> Estimate:
    eval_every = plan.recipe.schedule.eval_every
    evaluations = 2 + (plan.steps // eval_every if eval_every else 0)
    return {
        **plan.describe(),
        "seconds_per_step": pace.step_seconds,
        "seconds": pace.step_seconds * plan.steps * (plan.recipe.eval.folds or 1)
        + pace.evaluation_seconds * evaluations,
        "memory_measured_bytes": pace.memory_bytes,
    }


def time_steps(plans: Sequence[Plan], run: Run, world: World) -> Estimate:
    """Measure each stage. `run` is a folder that will be thrown away."""
    keep_freed_memory()
    paces = []
    for number, plan in enumerate(plans, 1):
        stage = Stage(plan, number, 0, world, run, Signals(), is_dry_run=True)
        stage.announce(len(plans))
        paces.append(_measure(stage))
    if minutes := plans[0].recipe.minutes:
        evaluation = paces[-1].evaluation_seconds
        overhead = Overhead(evaluation, min(VERDICT_EVALUATIONS * evaluation, VERDICT_SHARE * 60 * minutes))
        left = 60 * minutes - START_SECONDS * len(plans) - overhead.verdict
        for notice in fit_steps(plans, [x.step_seconds for x in paces], Budget(60 * minutes, 0, overhead, 0), left):
            run.notify(notice)
    stages = list(map(_estimate, plans, paces))
    if len(stages) == 1:
        return stages[0]
    return {
        **stages[0],
        "seconds": sum(each["seconds"] for each in stages),
        "steps": sum(each["steps"] for each in stages),
        "memory_measured_bytes": max(each["memory_measured_bytes"] for each in stages),
        "memory_estimate_bytes": max(each["memory_estimate_bytes"] for each in stages),
        "stages": stages,
    }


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
            keep_pictures(run, plans[-1].corpus)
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
            record["command"] = command_digest(recipe)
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
            run.notify("This Luthier reads the data differently from the one that began the run, and uses those rows.")
        if world.leads and resolved != run.recipe:
            run.save_recipe(resolved)
        _proceed(plans, run, lock, world, how)
