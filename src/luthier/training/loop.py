"""The training loop of one stage."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

import torch

from luthier.data.corpus.feed import Cursor
from luthier.display import program, quoted_path
from luthier.errors import InputError, RunError
from luthier.hardware.memory import memory_in_use
from luthier.model.work import Work
from luthier.objectives.scoring import Scores
from luthier.rewards.marking import RewardFailed
from luthier.runs import checkpoints
from luthier.runs.events import StepStats
from luthier.runs.samples import forget_after, log_samples
from luthier.runs.stopping import Stopped
from luthier.sequences.group import Group
from luthier.training.learner import Learner
from luthier.training.noise import with_noise
from luthier.training.prefetch import OneAhead
from luthier.training.replay import Steps, with_replay
from luthier.training.stage import Stage
from luthier.training.updates import learning_rates

MOST_SKIPPED_IN_A_ROW = 5
SECONDS_WORTH_SAVING = 60
AHEAD_ON = ("cuda", "mps")
"""Devices that work on while the host lays out the next step."""


@contextmanager
def _saving_if_a_reward_fails(stage: Stage, learner: Learner) -> Iterator[None]:
    try:
        yield
    except RewardFailed as error:
        if learner.state.step:
            _save(stage, learner)
        raise RunError(f"{error} Mend that, and go on with: {program()} resume {quoted_path(stage.run.path)}") from None


@contextmanager
def saving_if_it_fails(stage: Stage, learner: Learner) -> Iterator[None]:
    """Around what follows the last step, so that a full disk or a lack of memory there does not cost the training."""
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        if stage.world.size == 1:  # The other ranks would not join in.
            with suppress(OSError):
                _save(stage, learner)
        raise


def evaluate(stage: Stage, learner: Learner) -> Scores:
    with _saving_if_a_reward_fails(stage, learner):
        scores = learner.evaluate(stage.plan.corpus.held_out)
    stage.run.log({"event": "eval", **stage.position(learner.state.step), **scores.summary()})
    return scores


def _is_new_best(stage: Stage, learner: Learner) -> bool:
    state, scores = learner.state, evaluate(stage, learner).summary()
    improved = scores["loss"] < (state.best_scores["loss"] if state.best_scores else math.inf)
    state.evaluations_since_best = 0 if improved else state.evaluations_since_best + 1
    if improved:
        state.best_step, state.best_scores = state.step, scores
    return improved


def _diverged(step: int) -> RunError:
    return RunError(
        f"Training diverged: at step {step:,} the loss or its gradient is not finite, and stays so. No such step "
        "changed the weights, and the checkpoints are kept. Train again with a lower --lr, or with --precision fp32."
    )


def _save(stage: Stage, learner: Learner) -> None:
    state, recipe = learner.state, stage.plan.recipe
    path = checkpoints.checkpoint_path(stage.run.path, stage.number, state.step)
    if not learner.updater.weights_are_finite():
        raise _diverged(state.step)
    if stage.world.broadcast(path.exists()):
        return
    learner.save_checkpoint(path)
    stage.run.log({"event": "checkpoint", **stage.position(state.step), "path": str(path.relative_to(stage.run.path))})
    if stage.world.leads:
        best = (stage.number, state.best_step) if state.best_step and recipe.eval.keep_best else None
        checkpoints.prune(stage.run.path, recipe.checkpoints.keep, best)


def _require_sound(learner: Learner, last_learnt: Sequence[Group]) -> None:
    """Raise if the weights are ruined. After skipped steps, a batch that was once fine tells that from bad rows."""
    sound = learner.updater.weights_are_finite()
    if sound and (skipped := learner.state.skipped_in_a_row):
        # A run that was resumed just before its skipped steps has learnt only in an earlier process.
        batches = [last_learnt] if last_learnt else learner.plan.sampled_steps if learner.state.step > skipped else []
        sound = any(learner.evaluate(groups).summary()["loss"] < math.inf for groups in batches)
    if not sound:
        raise _diverged(learner.state.step)


def _next_work(stage: Stage, learner: Learner, steps: OneAhead[tuple[Work, Cursor]]) -> tuple[Work, Cursor]:
    try:
        return steps.take()
    except (InputError, RunError):  # The data has failed, and the weights are as sound as they were.
        if learner.state.step and stage.world.size == 1:
            _save(stage, learner)
        raise


def _skip(stage: Stage, learner: Learner) -> None:
    step = learner.state.step
    stage.run.log({"event": "skipped", **stage.position(step)})
    stage.run.notify(f"Step {step:,} is skipped: its loss or gradient is not finite.")
    if learner.state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
        raise _diverged(step)


def _log_step(stage: Stage, step: int, stats: StepStats, memory: int, seconds: float) -> None:
    at, steps = stage.position(step), stage.plan.steps
    stage.run.log({"event": "step", **at, "steps": steps, **stats, "memory_bytes": memory, "seconds": seconds})


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _take_steps(stage: Stage, learner: Learner, steps: OneAhead[tuple[Work, Cursor]]) -> None:
    plan, state, recipe = stage.plan, learner.state, stage.plan.recipe
    rate, patience = learning_rates(recipe), recipe.eval.patience or math.inf
    last_learnt: Sequence[Group] = ()
    last_saved, warned = time.monotonic(), set[str]()
    forget_after(stage.run, stage.position(state.step))
    stage.run.begin_phase("Training")
    while state.step < plan.steps and state.evaluations_since_best < patience:
        began, step = time.monotonic(), state.step + 1
        work, cursor = _next_work(stage, learner, steps)
        with _saving_if_a_reward_fails(stage, learner):
            stats = learner.learn(work, rate(step), (stage.number, step))
        log_samples(stage.run, stage.position(step), learner.drawn.records)
        for warning in set(learner.drawn.warnings) - warned:
            stage.run.notify(warning)
            warned.add(warning)
        state.step, state.cursor = step, cursor
        state.skipped_in_a_row = 0 if stats else state.skipped_in_a_row + 1
        own = [*stage.stop_signs(), time.monotonic() - last_saved, memory_in_use(stage.world.device)]
        signal, is_asked_to_stop, unsaved_seconds, memory = stage.world.largest(own)
        if stats:
            last_learnt, seconds = work.groups, time.monotonic() - began
            _log_step(stage, step, stats, int(memory), seconds)
        else:
            _skip(stage, learner)
        evaluates = _is_due(step, recipe.schedule.eval_every) and step < plan.steps and len(plan.corpus.held_out) > 0
        is_best = evaluates and _is_new_best(stage, learner) and recipe.eval.keep_best
        saves = _is_due(step, recipe.schedule.save_every) or unsaved_seconds > 60 * recipe.checkpoints.minutes
        if signal or is_asked_to_stop or is_best or (stats and saves):
            _save(stage, learner)
            last_saved = time.monotonic()
        if signal or is_asked_to_stop:
            raise Stopped(int(signal) or None)
    _require_sound(learner, last_learnt)
    if state.step < plan.steps:
        stage.run.notify(f"Stopped early at step {state.step:,}: {patience} evaluations brought no new best.")
    for message in plan.corpus.feed.late_messages():
        stage.run.notify(message)
    if stage.world.largest([time.monotonic() - last_saved])[0] > SECONDS_WORTH_SAVING and plan.corpus.held_out:
        _save(stage, learner)  # The last evaluation must not be able to lose the run.


def as_trained(stage: Stage, steps: Steps, first_step: int) -> Steps:
    """The feed's steps, as the optimizer sees them."""
    return with_replay(stage, with_noise(stage.plan, steps, first_step), first_step)


def run_steps(stage: Stage, learner: Learner) -> None:
    """Train from the learner's step to the stage's last."""
    plan, state = stage.plan, learner.state
    steps = islice(plan.corpus.feed.steps(plan.recipe.training.batch_size, state.cursor), plan.steps - state.step)
    laid_out = (
        (learner.accumulator.lay_out(groups), cursor) for groups, cursor in as_trained(stage, steps, state.step)
    )
    ahead = OneAhead(laid_out)
    if stage.world.device.type in AHEAD_ON:
        learner.accumulator.meanwhile = ahead.prepare
    _take_steps(stage, learner, ahead)
    learner.model.drop_graphs()
