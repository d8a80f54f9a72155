"""How long a step takes on this machine, from real steps that change no weight."""

import time
from itertools import cycle
from statistics import fmean, median

from luthier.data.corpus.feed import Cursor
from luthier.sequences.group import examples_of
from luthier.sequences.packs import tree_size
from luthier.training.learner import Learner
from luthier.training.loop import as_trained
from luthier.training.noise import with_noise
from luthier.training.plan import Plan
from luthier.training.stage import Stage

FEWEST_STEPS, MOST_STEPS = 3, 60


def seconds_per_step(stage: Stage, learner: Learner, enough_seconds: float) -> float:
    """The learner is left as it was found."""
    stage.run.begin_phase("Timing a few steps")
    sampled = stage.plan.sampled_steps
    sizes = [tree_size(examples_of(groups)) for groups in sampled]
    steps = as_trained(stage, ((groups, Cursor()) for groups in cycle(sampled)), 0)
    per_token: list[float] = []
    spent = 0.0
    for size, (groups, _) in zip(cycle(sizes), steps):
        stage.check_stop()
        began = time.perf_counter()
        learner.learn(learner.accumulator.lay_out(groups), 0.0, [len(per_token)])
        (seconds,) = stage.world.largest([time.perf_counter() - began])
        per_token.append(seconds / size)
        spent += seconds
        if len(per_token) >= MOST_STEPS or (len(per_token) >= FEWEST_STEPS and spent >= enough_seconds):
            break
    learner.reset_optimizer()
    typical = fmean if stage.plan.objective.answers else median  # Drawn answers differ in length from step to step.
    return typical(per_token[1:]) * fmean(sizes)  # The first step pays for warming up.


def mean_step_share(plan: Plan, affordable_steps: float) -> float:
    """The mean step as a share of a timed one. The first epoch's are also studied, and later ones are thinned."""
    steps, sampled = max(1.0, min(plan.steps, affordable_steps)), plan.sampled_steps
    if share := plan.objective.study_share:
        unstudied = min(steps, plan.first_epoch_steps or steps) - len(sampled)
        return 1 + share * max(0, unstudied) / steps
    if steps <= plan.first_epoch_steps:
        return 1.0
    thinned = with_noise(plan, ((groups, Cursor()) for groups in sampled), plan.first_epoch_steps)
    whole_size = sum(tree_size(examples_of(groups)) for groups in sampled)
    saved = 1 - sum(tree_size(examples_of(groups)) for groups, _ in thinned) / whole_size
    return 1 - saved * (1 - plan.first_epoch_steps / steps)
