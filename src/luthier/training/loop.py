"""The training loop of one stage."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from luthier.data.example import Example
from luthier.data.feed import Cursor
from luthier.errors import InputError, RunError
from luthier.model.memory import memory_in_use
from luthier.model.world import World
from luthier.results.scoring import Scores, score_examples
from luthier.runs import checkpoints
from luthier.runs.run import Run
from luthier.runs.stopping import REQUESTED, Signals, Stopped
from luthier.training.defaults import in_steps
from luthier.training.learner import Learner
from luthier.training.plan import Plan
from luthier.training.prefetch import one_ahead
from luthier.training.step import Work, prepare
from luthier.training.updates import learning_rates

MOST_SKIPPED_IN_A_ROW = 5
SECONDS_WORTH_SAVING = 60


@dataclass
class Stage:
    plan: Plan
    number: int
    steps_before: int
    world: World
    run: Run
    signals: Signals

    def emit(self, name: str, step: int, **fields: Any) -> None:
        self.run.emit(name, stage=self.number, step=step, overall_step=self.steps_before + step, **fields)

    def stop_reason(self) -> float:
        return self.signals.received or (REQUESTED if self.run.stop_requested else 0)

    def check_stop(self) -> None:
        if reason := self.world.largest([self.stop_reason()])[0]:
            raise Stopped(reason)


def evaluate(stage: Stage, learner: Learner) -> Scores:
    scores = score_examples(learner.model, learner.objective, stage.plan.corpus.held_out)
    stage.emit("eval", learner.progress.step, **scores.summary())
    return scores


def _is_new_best(stage: Stage, learner: Learner) -> bool:
    progress, scores = learner.progress, evaluate(stage, learner).summary()
    improved = scores["loss"] < (progress.best_scores or {"loss": float("inf")})["loss"]
    progress.evaluations_since_best = 0 if improved else progress.evaluations_since_best + 1
    if improved:
        progress.best_step, progress.best_scores = progress.step, scores
    return bool(improved)


def _diverged(step: int) -> RunError:
    return RunError(
        f"Training diverged: at step {step:,} the loss or its gradient is not finite, and stays so. No such step "
        "changed the weights, and the checkpoints are kept. Train again with a lower --lr, or with --precision fp32."
    )


def _save(stage: Stage, learner: Learner) -> None:
    progress, recipe = learner.progress, stage.plan.recipe
    path = checkpoints.checkpoint_path(stage.run.path, stage.number, progress.step)
    if not learner.updater.weights_are_finite():
        raise _diverged(progress.step)
    if stage.world.broadcast(path.exists()):
        return
    learner.save_checkpoint(path)
    stage.emit("checkpoint", progress.step, path=str(path.relative_to(stage.run.path)))
    if stage.world.leads:
        best = (stage.number, progress.best_step) if progress.best_step and recipe.eval.keep_best else None
        checkpoints.prune(stage.run.path, recipe.checkpoints.keep, best)


def _require_sound(stage: Stage, learner: Learner, last_learnt: Sequence[Example]) -> None:
    """After skipped steps, a batch that was once fine tells bad rows from ruined weights."""
    sound = learner.updater.weights_are_finite()
    if sound and learner.progress.skipped_in_a_row:
        sound = bool(last_learnt) and score_examples(learner.model, learner.objective, last_learnt).summary()[
            "loss"
        ] < float("inf")
    if not sound:
        raise _diverged(learner.progress.step)


def run_steps(stage: Stage, learner: Learner) -> None:
    plan, progress = stage.plan, learner.progress
    steps = plan.corpus.feed.steps(plan.recipe.training.batch_size or 1, progress.cursor)
    packed = ((prepare(learner.model, each), cursor) for each, cursor in islice(steps, plan.steps - progress.step))
    with closing(one_ahead(packed, stage.world.device)) as ahead:
        _take_steps(stage, learner, ahead)


def _take_steps(stage: Stage, learner: Learner, steps: Iterator[tuple[Work, Cursor]]) -> None:
    plan, progress, recipe = stage.plan, learner.progress, stage.plan.recipe
    rate, patience = learning_rates(recipe, plan.steps), recipe.eval.patience or float("inf")
    save_every = in_steps(recipe.checkpoints.every or plan.steps + 1, plan.steps)
    eval_every = in_steps(recipe.eval.every or plan.steps + 1, plan.steps)
    last_learnt: Sequence[Example] = ()
    last_saved = time.monotonic()
    stage.run.emit("phase", name="Training")
    while progress.step < plan.steps and progress.evaluations_since_best < patience:
        began = time.monotonic()
        try:
            work, cursor = next(steps)
        except (InputError, RunError):  # The data has failed, and the weights are as sound as they were.
            if progress.step and stage.world.size == 1:
                _save(stage, learner)
            raise
        step = progress.step + 1
        stats = learner.learn(work, rate(step), (stage.number, step))
        progress.step, progress.cursor = step, cursor
        progress.skipped_in_a_row = 0 if stats else progress.skipped_in_a_row + 1
        own_state = [stage.stop_reason(), time.monotonic() - last_saved, memory_in_use(stage.world.device)]
        stop, unsaved_seconds, memory = stage.world.largest(own_state)
        if stats:
            last_learnt = work.examples
            stage.emit(
                "step", step, steps=plan.steps, **stats, memory_bytes=int(memory), seconds=time.monotonic() - began
            )
        else:
            stage.emit("skipped", step)
            learner.notify(f"Step {step:,} is skipped: its loss or gradient is not finite.")
            if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                raise _diverged(step)
        evaluates = step % eval_every == 0 and step < plan.steps and len(plan.corpus.held_out) > 0
        is_best = evaluates and _is_new_best(stage, learner) and recipe.eval.keep_best
        is_due = step % save_every == 0 or unsaved_seconds > 60 * recipe.checkpoints.minutes
        if stop or is_best or (stats and is_due):
            _save(stage, learner)
            last_saved = time.monotonic()
        if stop:
            raise Stopped(stop)
    _require_sound(stage, learner, last_learnt)
    if progress.step < plan.steps:
        learner.notify(f"Stopped early at step {progress.step:,}: {patience} evaluations brought no new best.")
    for message in plan.corpus.feed.late_messages():
        learner.notify(message)
    if stage.world.largest([time.monotonic() - last_saved])[0] > SECONDS_WORTH_SAVING and plan.corpus.held_out:
        _save(stage, learner)  # The last evaluation must not be able to lose the run.
