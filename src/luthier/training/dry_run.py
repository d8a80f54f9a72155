"""`train --dry-run`: load the model, time a few real steps on every rank, and keep nothing."""

import time
from collections.abc import Sequence

from luthier.hardware.heap import keep_freed_memory
from luthier.hardware.memory import memory_in_use
from luthier.hardware.world import World
from luthier.runs.plans import Estimate
from luthier.runs.run import Run
from luthier.runs.stopping import Signals
from luthier.sequences.group import examples_of
from luthier.sequences.packs import tree_size
from luthier.training.learner import Learner
from luthier.training.plan import Plan
from luthier.training.session import first_start
from luthier.training.stage import Stage
from luthier.training.stages import prepare_start

MOST_STEPS, ENOUGH_SECONDS = 6, 10
FORWARD_SHARE = 0.45
"""What an evaluation costs beside a training step on the same tokens."""


def _measure(stage: Stage) -> Estimate:
    plan, world, run = stage.plan, stage.world, stage.run
    learner = Learner(stage, prepare_start(stage, first_start(plan), run.path / f"base-{stage.number}"))
    run.begin_phase("Timing a few steps")
    sizes = [tree_size(examples_of(groups)) for groups in plan.sampled_steps]
    timings: list[tuple[float, int]] = []
    while len(timings) < 2 or (len(timings) < MOST_STEPS and sum(seconds for seconds, _ in timings) < ENOUGH_SECONDS):
        index, began = len(timings) % len(sizes), time.perf_counter()
        learner.learn(learner.accumulator.lay_out(plan.sampled_steps[index]), 0.0, [len(timings)])
        timings.append((world.largest([time.perf_counter() - began])[0], sizes[index]))
    seconds, tokens = map(sum, zip(*timings[1:], strict=True))  # The first step pays for warming up.
    per_token = seconds / tokens
    per_step, eval_every = per_token * sum(sizes) / len(sizes), plan.recipe.schedule.eval_every
    evaluations, some = 2 + (plan.steps // eval_every if eval_every else 0), plan.corpus.held_out[:256]
    evaluated = evaluations * tree_size(examples_of(some)) * len(plan.corpus.held_out) / len(some) if some else 0
    return {
        **plan.describe(),
        "seconds_per_step": per_step,
        "seconds": per_step * plan.steps + FORWARD_SHARE * per_token * evaluated,
        "memory_measured_bytes": int(world.largest([memory_in_use(world.device)])[0]),
    }


def time_steps(plans: Sequence[Plan], run: Run, world: World) -> Estimate:
    """Measure each stage. `run` is a folder that will be thrown away."""
    keep_freed_memory()
    stages = []
    for number, plan in enumerate(plans, 1):
        stage = Stage(plan, number, 0, world, run, Signals(), is_dry_run=True)
        stage.announce(len(plans))
        stages.append(_measure(stage))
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
