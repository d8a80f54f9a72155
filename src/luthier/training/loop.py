"""The training loop of one stage."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import torch

from luthier.data.corpus.feeds import Cursor, Steps, StreamFeed
from luthier.data.corpus.split import Split, keys_of
from luthier.errors import InputError, RunError
from luthier.evaluation.eval_set import AnswerBudget, build_eval_set
from luthier.evaluation.records import keep_split
from luthier.generation.user_code import UserCodeFailed
from luthier.hardware.devices import memory_taken
from luthier.model.packed_step import PackedStep
from luthier.model.scoring import Scores
from luthier.runs import checkpoints
from luthier.runs.processes import Stopped
from luthier.runs.samples import forget_after, log_samples
from luthier.sequences.rows import Group
from luthier.training.augmenting import with_noise, with_replay
from luthier.training.learner import Learner, Stage
from luthier.training.optimizers import learning_rates

MOST_SKIPPED_IN_A_ROW = 5
SECONDS_WORTH_SAVING = 60


class NextStep(NamedTuple):
    groups: list[Group]
    cursor: Cursor
    packed: PackedStep | None


class OneAhead:
    """Steps, of which the next can be read and packed while an accelerator works. No thread races with a checkpoint."""

    def __init__(self, steps: Iterator[NextStep]) -> None:
        self._steps = steps
        self._next: NextStep | Exception | None = None

    def prepare(self) -> None:
        if self._next is None:
            try:
                self._next = next(self._steps)
            except Exception as error:  # It is raised when its step is due.
                self._next = error

    def take(self) -> NextStep:
        self.prepare()
        step, self._next = self._next, None
        if isinstance(step, Exception):
            raise step
        assert step is not None
        return step


@contextmanager
def _saving_if_user_code_fails(stage: Stage, learner: Learner) -> Iterator[None]:
    try:
        yield
    except UserCodeFailed as error:
        if learner.state.step:
            _save(stage, learner)
        raise RunError(f"{error} Fix that, and go on with: {stage.run.resume_command}") from None


@contextmanager
def saving_if_it_fails(stage: Stage, learner: Learner) -> Iterator[None]:
    """Around what follows the last step, so that a stop, a full disk or a lack of memory there costs no training."""
    try:
        yield
    except Stopped:
        _save(stage, learner)
        raise
    except (OSError, MemoryError, torch.OutOfMemoryError):
        if stage.world.size == 1:  # The other ranks would not join in.
            with suppress(OSError):
                _save(stage, learner)
        raise


def _validation_scores(learner: Learner) -> dict[str, float]:
    plan, groups = learner.plan, learner.plan.corpus.validation
    task, answerer = plan.corpus.task, learner.answerer(plan.prompting, plan.objective.reward_function)
    scores = answerer.score(groups)
    found = {"validation_loss": scores.summary()["loss"]}
    if task.loss_counts != "always":
        budget = AnswerBudget(rows=0 if task.form == "feedback" else math.inf, limit=answerer.most_tokens)
        eval_set = build_eval_set(task, groups, plan.decoder, keys_of(), budget)
        by_row = task.scores(eval_set, answerer.outputs(eval_set, scores), task.metric)
        found["validation_score"] = by_row.score if len(by_row) else 0.0
    return found


def evaluate(stage: Stage, learner: Learner, scores: Scores | None = None) -> tuple[Scores, dict[str, Any]]:
    """The scores on the held-out rows, and the figures of the event, which has those on any validation rows too."""
    with _saving_if_user_code_fails(stage, learner):
        scores = scores or learner.evaluate(stage.plan.corpus.held_out)
        figures = {**scores.summary(), **(_validation_scores(learner) if stage.plan.corpus.validation else {})}
    stage.run.emit("eval", **stage.position(learner.state.step), **figures)
    return scores, figures


def merit(figures: Mapping[str, Any]) -> tuple[float, float]:
    """What picks the best step: the task's score, and among equals the loss."""
    loss = figures.get("validation_loss", figures["loss"])
    return (figures.get("validation_score", 0.0), -loss) if math.isfinite(loss) else (-math.inf, -math.inf)


def _is_new_best(stage: Stage, learner: Learner) -> bool:
    state, (_, figures) = learner.state, evaluate(stage, learner)
    improved = merit(figures) > merit(state.best_scores or {"loss": math.inf})
    state.evaluations_since_best = 0 if improved else state.evaluations_since_best + 1
    if improved:
        state.best_step, state.best_scores = state.step, figures
    return improved


def _diverged(step: int) -> RunError:
    return RunError(
        f"Training diverged: at step {step:,} the loss or its gradient is not finite, and stays so. No such step "
        "changed the weights, and the checkpoints are kept. Train again with a lower --lr, or with --precision fp32."
    )


def keep_streamed_keys(stage: Stage) -> None:
    """Which rows a stream has given is known only as it is read."""
    if isinstance(stage.plan.corpus.feed, StreamFeed):
        keep_split(stage.run, Split(stage.plan.corpus.feed.trained_keys()))


def _save(stage: Stage, learner: Learner) -> None:
    state, recipe = learner.state, stage.plan.recipe
    path = checkpoints.checkpoint_path(stage.run.path, stage.number, state.step)
    if not learner.updater.weights_are_finite():
        raise _diverged(state.step)
    if stage.world.broadcast(path.exists()):
        return
    keep_streamed_keys(stage)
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


def _next_step(stage: Stage, learner: Learner, steps: OneAhead) -> NextStep:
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


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _take_steps(stage: Stage, learner: Learner, steps: OneAhead) -> None:
    plan, state, recipe = stage.plan, learner.state, stage.plan.recipe
    rate, patience = learning_rates(recipe), recipe.eval.patience or math.inf
    last_learnt: Sequence[Group] = ()
    last_saved = time.monotonic()
    warned: set[str] = set()
    forget_after(stage.run, stage.position(state.step))
    stage.run.begin_phase("Training")
    while state.step < plan.steps and state.evaluations_since_best < patience:
        began, step = time.monotonic(), state.step + 1
        groups, cursor, packed = _next_step(stage, learner, steps)
        with _saving_if_user_code_fails(stage, learner):
            trained, stats = learner.learn(groups, rate(step), (stage.number, step), packed)
        log_samples(stage.run, stage.position(step), trained.records)
        for warning in set(trained.warnings) - warned:
            stage.run.notify(warning)
            warned.add(warning)
        state.step, state.cursor = step, cursor
        state.skipped_in_a_row = 0 if stats else state.skipped_in_a_row + 1
        signal, is_asked_to_stop, unsaved_seconds, memory = stage.world.largest(
            [*stage.stop_signs(), time.monotonic() - last_saved, memory_taken(stage.world.device)]
        )
        if stats:
            last_learnt = groups
            figures = {**stats, "memory_bytes": int(memory), "seconds": time.monotonic() - began}
            stage.run.emit("step", **stage.position(step), steps=plan.steps, **figures)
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
    if isinstance(plan.corpus.feed, StreamFeed) and plan.corpus.per_epoch is None:
        for message in plan.corpus.feed.first_epoch.messages():  # Of the rows that were first read during training.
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
    ahead = OneAhead(
        NextStep(groups, cursor, learner.lay_out(groups)) for groups, cursor in as_trained(stage, steps, state.step)
    )
    learner.while_waiting(ahead.prepare)
    _take_steps(stage, learner, ahead)
