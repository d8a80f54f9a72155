"""`train --dry-run`: load the model, time a few real steps on every rank, and keep nothing."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from luthier.hardware.heap import keep_freed_memory
from luthier.hardware.memory import memory_in_use
from luthier.hardware.world import World
from luthier.runs.plans import Estimate
from luthier.runs.run import Run
from luthier.runs.stopping import Signals
from luthier.sequences.group import examples_of
from luthier.sequences.packs import tree_size
from luthier.training.budget import fitted_steps, larger_model_notice, thin_evaluations
from luthier.training.learner import Learner
from luthier.training.pacing import mean_step_share, seconds_per_step
from luthier.training.plan import Plan
from luthier.training.replay import prepare_replay
from luthier.training.session import first_start
from luthier.training.stage import Stage
from luthier.training.stages import prepare_start

ENOUGH_SECONDS = 5
FORWARD_SHARE = 0.45
"""What an evaluation costs beside a training step on the same tokens."""
VERDICT_EVALUATIONS, START_SECONDS = 10, 15
"""Roughly what a real run spends outside its steps: this many passes over the held-out rows, and loading."""


class Pace(NamedTuple):
    step_seconds: float
    evaluation_seconds: float
    memory_bytes: int


def _measure(stage: Stage) -> Pace:
    plan, world, run = stage.plan, stage.world, stage.run
    learner = Learner(stage, prepare_start(stage, first_start(plan), run.path / f"base-{stage.number}"))
    prepare_replay(stage, learner)
    per_step, some = seconds_per_step(stage, learner, ENOUGH_SECONDS), plan.corpus.held_out[:256]
    per_token = per_step / fmean(tree_size(examples_of(groups)) for groups in plan.sampled_steps)
    held_out_tokens = tree_size(examples_of(some)) * len(plan.corpus.held_out) / len(some) if some else 0
    memory = int(world.largest([memory_in_use(world.device)])[0])
    return Pace(per_step, FORWARD_SHARE * per_token * held_out_tokens, memory)


def _fit(plans: Sequence[Plan], paces: Sequence[Pace], minutes: float, run: Run) -> None:
    evaluation, per_step = paces[-1].evaluation_seconds, [pace.step_seconds for pace in paces]
    around = START_SECONDS * len(plans) + min(VERDICT_EVALUATIONS * evaluation, 20 * minutes)
    share = (60 * minutes - around) / len(plans)
    per_step = [each * mean_step_share(plan, share / each) for plan, each in zip(plans, per_step, strict=True)]
    needed = sum(plan.steps * seconds for plan, seconds in zip(plans, per_step, strict=True)) / 2 + around
    if notice := larger_model_notice(plans[0], needed):
        run.notify(notice)
    for notice in thin_evaluations(plans, evaluation, 60 * minutes - around):
        run.notify(notice)
    for plan, steps in zip(plans, fitted_steps(plans, per_step, evaluation, 60 * minutes - around), strict=True):
        plan.adopt({"training.steps": steps, "minutes": None})


def _estimate(plan: Plan, pace: Pace) -> Estimate:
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
        _fit(plans, paces, minutes, run)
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
