"""`train --dry-run`: load the model, time a few real steps on every rank, and keep nothing."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from luthier.hardware.devices import memory_in_use
from luthier.hardware.heap import keep_freed_memory
from luthier.hardware.world import World
from luthier.runs.plans import Estimate
from luthier.runs.processes import Signals
from luthier.runs.run import Run
from luthier.sequences.packs import tree_size
from luthier.sequences.rows import examples_of
from luthier.training.augmenting import prepare_replay
from luthier.training.before_and_after import Overhead
from luthier.training.learner import Learner, Stage
from luthier.training.plan import FORWARD_SHARE, VERDICT_SHARE, Plan
from luthier.training.stages import first_start, prepare_start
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
    learner = Learner(stage, prepare_start(stage, first_start(plan), run.path / f"base-{stage.number}"))
    learner.precompute_for_timing()
    prepare_replay(stage, learner)
    per_step, some = seconds_per_step(stage, learner, ENOUGH_SECONDS), plan.corpus.held_out[:256]
    per_token = per_step / fmean(tree_size(examples_of(groups)) for groups in plan.sampled_steps)
    held_out_tokens = tree_size(examples_of(some)) * len(plan.corpus.held_out) / len(some) if some else 0
    memory = int(world.largest([memory_in_use(world.device)])[0])
    return Measured(per_step, FORWARD_SHARE * per_token * held_out_tokens, memory)


def _estimate(plan: Plan, pace: Measured) -> Estimate:
    eval_every = plan.recipe.schedule.eval_every
    evaluations = 2 + (plan.steps // eval_every if eval_every else 0)
    return {
        **plan.describe(),
        "seconds_per_step": pace.step_seconds,
        "seconds": pace.step_seconds * plan.steps + pace.evaluation_seconds * evaluations,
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
