"""How long a run takes, and how many steps fit into `--minutes`."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean, median

from luthier.data.corpus.feeds import Cursor
from luthier.display import counted, duration
from luthier.model.building import training_skeleton
from luthier.model.memory import LIBRARY_BYTES
from luthier.model.planning import useful_flops
from luthier.model.runtime import matmul_rate
from luthier.recipe.schema import DEFAULT_MODEL
from luthier.recipe.stages import join_stages
from luthier.runs.run import Run
from luthier.sequences.packs import tree_size
from luthier.sequences.rows import examples_of
from luthier.training.augmenting import with_noise
from luthier.training.before_and_after import Overhead
from luthier.training.encoder_plan import encoder_seconds
from luthier.training.identity import identify
from luthier.training.learner import Learner, Stage
from luthier.training.loop import as_trained
from luthier.training.picture_plan import distinct_pictures, tower_seconds
from luthier.training.plan import Plan

SHARE_OF_MATMUL_RATE = 0.6


def step_flops(plan: Plan) -> float:
    """The mean FLOPs of the first steps."""
    skeleton, steps = training_skeleton(plan.recipe, plan.model_spec), list(map(examples_of, plan.sampled_steps))
    return useful_flops(skeleton, plan.model_spec, steps) + plan.objective.flops(steps)


def rough_seconds(plan: Plan) -> float:
    if plan.model_spec.is_encoder:
        return encoder_seconds(plan.recipe, plan.corpus, plan.model_spec)
    gpus = plan.hardware["ranks"] if plan.hardware["device"] == "cuda" else 1  # Ranks on a CPU share its cores.
    rate = matmul_rate(plan.runtime, plan.model_spec.width)
    pictures = distinct_pictures(plan.corpus)
    looking = tower_seconds(plan.recipe, pictures, plan.model_spec) if pictures else 0
    return looking + plan.steps * step_flops(plan) / (SHARE_OF_MATMUL_RATE * gpus * rate)


MOST_STEPS = 60


def seconds_per_step(stage: Stage, learner: Learner, enough_seconds: float) -> float:
    """The learner is left as it was found."""
    stage.run.begin_phase("Timing a few steps")
    sampled = stage.plan.sampled_steps
    sizes = [tree_size(examples_of(groups)) for groups in sampled]
    steps = as_trained(stage, ((groups, Cursor()) for groups in cycle(sampled)), 0)
    per_token: list[float] = []
    spent = 0.0
    # Sampled answers differ in length from step to step.
    fewest_steps, typical = (3, fmean) if stage.plan.objective.rollouts else (2, median)
    for size, (groups, _) in zip(cycle(sizes), steps):
        stage.check_stop()
        began = time.perf_counter()
        learner.learn(groups, 0.0, [len(per_token)])
        (seconds,) = stage.world.largest([time.perf_counter() - began])
        per_token.append(seconds / size)
        spent += seconds
        if len(per_token) >= MOST_STEPS or (len(per_token) >= fewest_steps and spent >= enough_seconds):
            break
    learner.reset_optimizer()
    return typical(per_token[1:]) * fmean(sizes)  # The first step pays for warming up.


def mean_step_share(plan: Plan, affordable_steps: float) -> float:
    """The mean step as a share of a timed one. A reference adds to the first epoch's, and noise shortens later ones."""
    steps, sampled = max(1.0, min(plan.steps, affordable_steps)), plan.sampled_steps
    if folds := plan.recipe.eval.folds:
        return folds  # Each fold's model takes that many fewer steps.
    if share := plan.objective.spec.reference_share:
        unscored = min(steps, plan.first_epoch_steps or steps) - len(sampled)
        return 1 + share * max(0, unscored) / steps
    if steps <= plan.first_epoch_steps:
        return 1.0
    thinned = with_noise(plan, ((groups, Cursor()) for groups in sampled), plan.first_epoch_steps)
    whole_size = sum(tree_size(examples_of(groups)) for groups in sampled)
    saved = 1 - sum(tree_size(examples_of(groups)) for groups, _ in thinned) / whole_size
    return 1 - saved * (1 - plan.first_epoch_steps / steps)


AIMED_SHARE, TOLERANCE = 0.98, 0.1
TIMING_SHARE, MOST_TIMING_SECONDS = 0.03, 45
SAVING_SECONDS = 1.0
EVALUATING_SHARE, MOST_WARM_UP_SHARE = 1 / 3, 1 / 4
LARGER_MODELS = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": 13.0, "HuggingFaceTB/SmolLM2-360M-Instruct": 2.7}
"""Their parameters as multiples of the default model's, which bounds both time and memory."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    began: float
    overhead: Overhead
    loading_seconds: float

    def spent(self, stage: Stage) -> float:
        """By the first rank's clock, on every rank."""
        return float(stage.world.broadcast(time.time() - self.began))

    def left_for_steps(self, stage: Stage, stages: int = 1) -> float:
        later_stages = (stages - 1) * (self.loading_seconds + 2 * self.overhead.evaluation + SAVING_SECONDS)
        closing = self.overhead.evaluation + self.overhead.verdict + SAVING_SECONDS
        return AIMED_SHARE * self.seconds - self.spent(stage) - later_stages - closing

    @property
    def timing_seconds(self) -> float:
        return min(MOST_TIMING_SECONDS, TIMING_SHARE * self.seconds)

    def time_steps(self, stage: Stage, learner: Learner) -> float:
        return seconds_per_step(stage, learner, self.timing_seconds)


def budget_of(stage: Stage, overhead: Overhead, loading_seconds: float) -> Budget:
    """The clock runs from the command's start; for a queued run, from its turn."""
    assert stage.plan.recipe.minutes is not None
    began = stage.world.broadcast(stage.world.leads and stage.run.events("start")[-1]["began"])
    return Budget(60 * stage.plan.recipe.minutes, began, overhead, stage.world.largest([loading_seconds])[0])


def _evaluations(plan: Plan, steps: int) -> int:
    """Those between the first step and the last."""
    every = plan.recipe.eval.every
    return 0 if not every else min(steps, math.ceil(1 / every if every < 1 else steps / every)) - 1


def thin_evaluations(plans: Sequence[Plan], evaluation_seconds: float, seconds: float) -> list[str]:
    """Evaluations at fractions of a run do not get fewer as it is shortened, and could leave no time to train."""
    notices = []
    for plan in plans if evaluation_seconds else ():
        affordable = max(1, int(EVALUATING_SHARE * seconds / len(plans) / evaluation_seconds))
        if (plan.recipe.eval.every or 1) < 1 and _evaluations(plan, plan.steps) > affordable:
            plan.adopt({"eval.every": (every := math.ceil(1000 / (affordable + 1)) / 1000)})
            notices.append(f"eval.every is raised to {every:g}, so that the evaluations leave time to train.")
    return notices


def fitted_steps(plans: Sequence[Plan], paces: Sequence[float], evaluation_seconds: float, seconds: float) -> list[int]:
    """Each stage's steps, cut by the same share until they fit. `paces` are their seconds a step."""
    wanted = 0.0
    for plan, pace in zip(plans, paces, strict=True):
        every = plan.recipe.eval.every or math.inf
        if every < 1:  # A fraction of the run: as many evaluations, however short it gets.
            seconds -= _evaluations(plan, plan.steps) * evaluation_seconds
        wanted += plan.steps * (pace + (evaluation_seconds / every if every >= 1 else 0))
    return [max(1, int(plan.steps * min(1.0, seconds / wanted))) for plan in plans]


def larger_model_notice(plan: Plan, needed_seconds: float) -> str | None:
    """`needed_seconds` is what this model takes for half of its most steps, and the verdict."""
    recipe, hardware = plan.recipe, plan.hardware
    if recipe.model.name != DEFAULT_MODEL or recipe.model.start_from or recipe.objective_name != "sft":
        return None
    assert recipe.minutes is not None
    libraries = LIBRARY_BYTES[hardware["device"]]
    for name, factor in LARGER_MODELS.items():
        memory = libraries + factor * (hardware["memory_estimate_bytes"] - libraries)
        if factor * needed_seconds <= 60 * recipe.minutes and memory <= hardware["memory_limit_bytes"]:
            return f"A larger model would fit this time and memory too, and may score higher: --model {name}"
    return None


def store_settings(stage: Stage, plans: Sequence[Plan]) -> None:
    """The recipe goes first: a run that is killed in between has an identity that leaves these settings open."""
    if stage.world.leads:
        stored = stage.run.recipe.replace(minutes=None, search=())
        stage.run.save_recipe(join_stages(stored, [plan.recipe for plan in plans]).replace(export=stored.export))
        stage.run.update_record(identity=list(map(identify, plans)))


def _fit_notice(plan: Plan, steps: int, budget: Budget, spare_seconds: float) -> str | None:
    limit = f"--minutes {budget.seconds / 60:g}"
    if spare_seconds < -TOLERANCE * budget.seconds:
        advice = "Give it more, or fewer --eval-rows."
        return f"{limit} is too short: loading, the verdict and one step take {duration(-spare_seconds)} more. {advice}"
    if steps < plan.steps and plan.recipe.search:
        return f"There is time for {steps:,} of the {plan.steps:,} steps that the winner's settings call for."
    if steps == plan.steps and spare_seconds > TOLERANCE * budget.seconds and not plan.recipe.search:
        most = counted(plan.recipe.training.epochs, "epoch") if plan.recipe.training.epochs else counted(steps, "step")
        early = f"The run will end about {duration(spare_seconds)} early, after {most}"
        return f"{early}. Unless you set that limit, more would seldom help; --epochs raises it."
    return None


def _warm_up_notice(plan: Plan, steps: int) -> str | None:
    warmup = plan.recipe.optimizer.warmup or 0
    if steps < plan.steps and warmup >= max(1, MOST_WARM_UP_SHARE * steps):
        return f"optimizer.warmup is {warmup:g} steps, and only {steps:,} fit. A fraction, such as 0.05, fits any run."
    return None


def fit_steps(plans: Sequence[Plan], paces: Sequence[float], budget: Budget, left: float) -> list[str]:
    """Settle every stage's steps to take `left` seconds, and return notices. `paces` are seconds a step."""
    overhead = budget.overhead
    paces = [each * mean_step_share(plan, left / len(plans) / each) for plan, each in zip(plans, paces, strict=True)]
    notices: list[str | None] = [*thin_evaluations(plans, overhead.evaluation, left)]
    steps = fitted_steps(plans, paces, overhead.evaluation, left)
    spare = left - sum(count * seconds for count, seconds in zip(steps, paces, strict=True))
    spare -= overhead.evaluation * sum(map(_evaluations, plans, steps))
    needed = sum(plan.steps * seconds for plan, seconds in zip(plans, paces, strict=True)) / 2 + 4 * sum(overhead)
    notices += [_fit_notice(plans[0], steps[0], budget, spare), larger_model_notice(plans[0], needed)]
    notices += map(_warm_up_notice, plans, steps)
    for plan, count in zip(plans, steps, strict=True):
        plan.adopt({"training.steps": count, "minutes": None, "search": ()})
    return list(filter(None, notices))


def fit_to_budget(stage: Stage, learner: Learner, plans: Sequence[Plan], budget: Budget) -> None:
    """Time this stage's steps, and settle every stage's number of them. From here on the run is an ordinary one."""
    pace = budget.time_steps(stage, learner)
    paces = [pace, *(pace * step_flops(plan) / step_flops(stage.plan) for plan in plans[1:])]
    notices = fit_steps(plans, paces, budget, budget.left_for_steps(stage, len(plans)))
    store_settings(stage, plans)
    stage.announce(len(plans), is_revised=True)
    for notice in notices:
        stage.run.notify(notice)


def report_overrun(run: Run, minutes: float) -> None:
    late = time.time() - run.events("start")[-1]["began"] - 60 * minutes
    if late > TOLERANCE * 60 * minutes:
        run.notify(f"The run took {duration(late)} longer than --minutes {minutes:g}.")
