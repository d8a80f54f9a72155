"""`train --dry-run`: load the model, time a few real steps on every rank, and keep nothing."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from luthier.data.packs import tree_size
from luthier.heap import keep_freed_memory
from luthier.model.memory import memory_in_use
from luthier.model.world import World
from luthier.runs.run import Run
from luthier.runs.stopping import Signals
from luthier.training.defaults import in_steps
from luthier.training.learner import Learner
from luthier.training.loop import Stage
from luthier.training.plan import Plan
from luthier.training.session import first_start
from luthier.training.stages import prepare_start
from luthier.training.step import prepare

MOST_STEPS, ENOUGH_SECONDS = 6, 10
FORWARD_SHARE = 0.45
"""What an evaluation costs beside a training step on the same tokens."""


def _measure(stage: Stage) -> dict[str, Any]:
    plan, world, run, recipe = stage.plan, stage.world, stage.run, stage.plan.recipe
    if recipe.teacher and recipe.teacher.cache_top_k:
        run.emit("notice", text="The dry run times the teacher in memory. Once its cache is filled, steps are faster.")
        plan = replace(plan, recipe=recipe.replace(teacher=recipe.teacher.replace(cache_top_k=None)))
    start = prepare_start(stage, first_start(plan), run.path / f"base-{stage.number}")
    learner, steps = Learner(plan, start, world, run, lambda: None), plan.sampled_steps
    run.emit("phase", name="Timing a few steps")
    timings: list[tuple[float, int]] = []
    while len(timings) < 2 or (len(timings) < MOST_STEPS and sum(seconds for seconds, _ in timings) < ENOUGH_SECONDS):
        examples, began = steps[len(timings) % len(steps)], time.perf_counter()
        learner.learn(prepare(learner.model, examples), 0.0, [len(timings)])
        timings.append((world.largest([time.perf_counter() - began])[0], tree_size(examples)))
    seconds, tokens = map(sum, zip(*timings[1:], strict=True))  # The first step pays for warming up.
    per_token = seconds / tokens
    per_step = per_token * sum(map(tree_size, steps)) / len(steps)
    evaluations = 2 + (plan.steps // in_steps(recipe.eval.every, plan.steps) if recipe.eval.every else 0)
    held_out = plan.corpus.held_out[:256]
    evaluated = evaluations * tree_size(held_out) * len(plan.corpus.held_out) / len(held_out) if held_out else 0
    return {
        "seconds_per_step": per_step,
        "seconds": per_step * plan.steps + FORWARD_SHARE * per_token * evaluated,
        "memory_measured_bytes": int(world.largest([memory_in_use(world.device)])[0]),
    }


def time_steps(plans: Sequence[Plan], run: Run, world: World) -> dict[str, Any]:
    """`run` is a folder that will be thrown away."""
    keep_freed_memory()
    stages = []
    for number, plan in enumerate(plans, 1):
        run.emit("plan", stage=number, stages=len(plans), **plan.describe())
        stages.append(plan.describe() | _measure(Stage(plan, number, 0, world, run, Signals())))
    totals = {key: sum(stage[key] for stage in stages) for key in ("seconds", "steps")}
    peaks = {key: max(stage[key] for stage in stages) for key in ("memory_measured_bytes", "memory_estimate_bytes")}
    return stages[0] | totals | peaks | ({"stages": stages} if len(stages) > 1 else {})
