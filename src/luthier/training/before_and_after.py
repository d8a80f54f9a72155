"""What the model is asked before and after training. The verdict is made from the answers that are kept here."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from luthier.data.corpus.preparing import Corpus
from luthier.data.corpus.split import Keys, keys_of
from luthier.data.corpus.store import answer_key
from luthier.errors import InputError
from luthier.evaluation import records
from luthier.evaluation.answering import AnyAnswerer
from luthier.evaluation.embeddings import with_embeddings_baseline, with_tower_baseline
from luthier.evaluation.eval_set import AnswerBudget, build_eval_set, sample_answers, task_of, worst_examples
from luthier.model.encoder import HeadScores
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.objectives.base.rewards import RewardFunction
from luthier.recipe.schema import reaches_out
from luthier.runs.results import StageOutcome
from luthier.runs.verdict_wording import BASELINES, score_text
from luthier.sequences.rows import Group
from luthier.tasks.confidence import Calibration, calibrate
from luthier.tasks.scores import FEWEST_ROWS
from luthier.tasks.task import EvalSet
from luthier.training.encoder_learner import EncoderLearner
from luthier.training.encoder_plan import folds_of
from luthier.training.learner import Learner, Stage
from luthier.training.loop import evaluate
from luthier.training.parent import Parent
from luthier.training.picture_plan import distinct_pictures, has_time_for_tower
from luthier.training.plan import VERDICT_SHARE, Plan

MOST_TRAINING_ROWS, MOST_SHORT_TRAINING_ROWS = 2000, 20_000
MOST_QUESTIONS, MOST_PARENT_ROWS = 1000, 200
TIMED_ROWS, FEWEST_ROWS_IN_TIME = 16, 20
PASSES_PER_ROW = {"answers": 9, "plain text": 2, "feedback": 3, "prompts": 2}
"""What the verdict takes for a row, as a multiple of scoring it once."""
BASELINE_CHARACTERS_PER_MINUTE = 250_000
ENCODERS_ARE_QUICKER = "An encoder mostly learns such a task in less time. A table gets one when no model is named."
BASELINE_SECONDS, BASELINE_SECONDS_PER_ROW = 2.0, 0.001


class Overhead(NamedTuple):
    """In seconds, from how long the same work took before training."""

    evaluation: float = 0.0
    """One pass over the held-out rows."""
    verdict: float = 0.0
    """All else that follows the last step."""


def _answerer(learner: Learner, plan: Plan) -> AnyAnswerer:
    return learner.answerer(plan.prompting, plan.objective.reward_function)


def rows_within_minutes(stage: Stage, learner: Learner, last: Plan) -> float:
    """How many rows the verdict has time for. If Luthier chose the held-out rows, the others are not scored."""
    corpus, minutes = last.corpus, stage.plan.recipe.minutes
    if not minutes or len(corpus.held_out) <= FEWEST_ROWS_IN_TIME or last.recipe.eval.folds:
        return math.inf
    if corpus.tally.pictures:  # The tower sees each picture once, and not in every pass.
        _answerer(learner, last).score(corpus.held_out[:TIMED_ROWS])
    began = time.perf_counter()
    _answerer(learner, last).score(corpus.held_out[:TIMED_ROWS])
    (seconds,) = stage.world.largest([(time.perf_counter() - began) / TIMED_ROWS])
    passes = 2 if last.model_spec.is_encoder else PASSES_PER_ROW[corpus.task.form]
    rows = max(FEWEST_ROWS_IN_TIME, int(VERDICT_SHARE * 60 * minutes / (seconds * passes)))
    if last.chooses_scored_rows and rows < len(corpus.held_out):
        planned, corpus.held_out = len(corpus.held_out), corpus.scorable.first(rows)
        stage.run.notify(
            f"--minutes {minutes:g} leaves the verdict time for {rows:,} of the {planned:,} rows, so it will be less "
            f"sure than planned. To score them all: --eval-rows {planned}"
        )
        if stage.world.leads:
            records.keep_held_out(stage.run, corpus.held_out, last.model_spec.vocabulary)
    return rows


def _calibration_to_keep(plan: Plan) -> Calibration | None:
    return plan.parent.decoder.prompting.calibration if plan.parent and plan.parent.had(plan.corpus.task) else None


def _without_corrected(groups: Sequence[Group], parent: Parent, corpus: Corpus) -> list[Group]:
    """The parent's rows, but for those that have another answer now. To learn a correction is not to forget."""
    index = np.concatenate([corpus.table.index, corpus.scorable.entries])
    index = index[np.isin(index["key"], keys_of(map(parent.decoder.key, groups)))]
    keys, now = set(index["key"].tolist()), set(index[["key", "answer"]].tolist())
    then = ((parent.decoder.key(each), answer_key(parent.decoder.texts(each).answer)) for each in groups)
    return [group for group, row in zip(groups, then, strict=True) if row in now or row[0] not in keys]


def _parent_s_rows(learner: Learner, plan: Plan) -> tuple[Sequence[Group], AnyAnswerer]:
    """The held-out rows of the run that this one started from, if they can be scored without running its code."""
    groups: Sequence[Group] = ()
    if plan.parent is None:
        return groups, _answerer(learner, plan)
    stage, reward = plan.parent.run.last_stage, None
    if plan.model_spec.is_encoder and not plan.parent.had(plan.corpus.task):
        return groups, _answerer(learner, plan)  # Its head has been replaced.
    if stage.rewards.use:
        reward = RewardFunction(stage.rewards, stage.sampling.max_new_tokens)
    has_episodes = stage.objective == "grpo" and stage.episodes.are_on
    if not (has_episodes or any(name.startswith("judge:") or reaches_out(name) for name in stage.rewards.use)):
        with suppress(InputError):
            groups = records.held_out_of(plan.parent.run, plan.model_spec, lambda _: None)
    if stage.eval.folds and (answered := records.kept_answers(plan.parent.run)):
        # It has trained on all of these rows. To lose one that it only knew by heart is no loss.
        eval_set, _, outputs = answered
        rows = zip(eval_set.questions, outputs.answers, strict=True)
        known = {each.key for each, answer in rows if eval_set.task.is_right(answer, each.expected)}
        groups = [group for group in groups if group.key in known]
    if plan.corpus.task.has_short_answers and plan.parent.had(plan.corpus.task):
        groups = _without_corrected(groups, plan.parent, plan.corpus)
    own_rows = math.inf if plan.model_spec.is_encoder else max(FEWEST_ROWS_IN_TIME, len(plan.corpus.held_out))
    most = int(min(MOST_PARENT_ROWS, own_rows))
    return groups[:most], learner.answerer(plan.parent.decoder.prompting, reward)


def _answer_parent_s_task(stage: Stage, learner: Learner, plans: Sequence[Plan], name: str) -> None:
    last, (groups, answerer) = plans[-1], _parent_s_rows(learner, plans[-1])
    if not (last.parent and groups):
        return
    task = last.parent.decoder.prompting.task or task_of(groups, last.parent.decoder)
    budget = AnswerBudget(limit=answerer.most_tokens)
    eval_set = records.kept_eval_set(stage.run, records.PARENT) if name == "end" else None
    was_cross_validated = bool(last.parent.run.last_stage.eval.folds)
    trained = last.corpus.split.trained if was_cross_validated else _trained_keys(plans)
    eval_set = eval_set or build_eval_set(task, groups, last.parent.decoder, trained, budget)
    if not eval_set.is_all_trained:
        records.keep(stage.run, f"{records.PARENT}exam", replace(eval_set, were_known=was_cross_validated))
        records.keep(stage.run, records.PARENT + name, answerer.outputs(eval_set, answerer.score(groups)))


def _trained_keys(plans: Sequence[Plan]) -> Keys:
    return keys_of(*(plan.split.trained for plan in plans))


def _eval_set(plans: Sequence[Plan], rows: float) -> EvalSet:
    last, task, reward = plans[-1], plans[-1].corpus.task, plans[-1].objective.reward_function
    rows = math.inf if last.model_spec.is_encoder else min(rows, MOST_QUESTIONS)  # Scoring a row answers it.
    budget = AnswerBudget(rows=rows, limit=reward.most_tokens if reward else None)
    if last.chooses_scored_rows:
        budget = budget._replace(tokens=math.inf)  # Their number has been fitted to the run already.
    if last.recipe.eval.folds:
        groups = list(last.corpus.held_out)
        eval_set = build_eval_set(task, groups, last.decoder, keys_of(), budget)
        folds = folds_of(last.recipe, task, groups)
        return replace(eval_set, training_rows=last.decoder.training_rows(groups), folds=folds)
    eval_set = build_eval_set(task, last.corpus.held_out, last.decoder, _trained_keys(plans), budget)
    most = MOST_SHORT_TRAINING_ROWS if task.has_short_answers else MOST_TRAINING_ROWS
    eval_set.training_rows = last.decoder.training_rows(last.corpus.training_groups(most))
    return eval_set


def _with_baseline_to_beat(stage: Stage, learner: Learner, eval_set: EvalSet) -> EvalSet:
    """It is told before training, so that nobody waits an hour to lose to it."""
    if eval_set.has_pictures and stage.world.leads and isinstance(learner.model, Model):
        if has_time_for_tower(stage.plan.recipe, distinct_pictures(stage.plan.corpus), stage.plan.model_spec):
            eval_set = with_tower_baseline(eval_set, learner.model.tower)
    elif eval_set.task.suits_an_encoder and stage.world.leads:
        stage.run.begin_phase("Fitting a baseline on sentence embeddings")
        characters = (stage.plan.recipe.minutes or math.inf) * BASELINE_CHARACTERS_PER_MINUTE
        eval_set = with_embeddings_baseline(eval_set, learner.prompting.columns, stage.world.device, characters)
    if eval_set.by_embeddings:
        metric = eval_set.task.metric
        score = score_text({"metric": metric.name}, metric(eval_set.questions, eval_set.by_embeddings).score)
        said = f"The baseline to beat, {BASELINES['embeddings']}, scores {score} ({metric.title})."
        has_no_quicker_way = stage.plan.model_spec.is_encoder or eval_set.has_pictures
        text = said if has_no_quicker_way else f"{said} {ENCODERS_ARE_QUICKER}"
        stage.run.log({"event": "notice", "text": text, "until_verdict": True})
    stage.world.wait()
    return eval_set


def record_beginning(stage: Stage, learner: Learner, plans: Sequence[Plan], rows: float) -> Overhead:
    """Record the run's "before": the first model on the last stage's held-out rows, so that "after" is comparable.

    Feedback and rewards are judged against the model that their own stage began with, which they move away from.
    """
    last, run, scores = plans[-1], stage.run, None
    if stage.number == 1 and last.corpus.held_out:
        _answer_parent_s_task(stage, learner, plans, "start")
    began = time.perf_counter()
    if stage.plan.corpus.held_out:
        run.begin_phase("Evaluating before training")
        scores, _ = evaluate(stage, learner)
    starting_stage = 1 if last.recipe.data.row_type == "demonstrations" else len(plans)
    if stage.number != starting_stage:
        return Overhead(stage.world.largest([time.perf_counter() - began])[0])
    if not last.corpus.held_out:
        run.update_record(before=None, answers_before=[])
        return Overhead()
    answerer = _answerer(learner, last)
    if scores is None or last is not stage.plan:
        began, scores = time.perf_counter(), answerer.score(last.corpus.held_out)
    (evaluation_seconds,) = stage.world.largest([time.perf_counter() - began])
    records.keep(run, "exam", eval_set := _with_baseline_to_beat(stage, learner, _eval_set(plans, rows)))
    records.note_rows_known_to_teacher(run, eval_set)
    run.begin_phase("Answering before training")
    began = time.perf_counter()
    outputs = answerer.prompted(eval_set, answerer.outputs(eval_set, scores))
    if last.parent is None:
        outputs = answerer.with_general_answers(outputs)
    elif original := records.kept_outputs(last.parent.run, "start"):
        outputs.general = original.general  # Forgetting is measured from the model that the first run began with.
    records.keep(run, "start", outputs)
    samples = [each["answer"] for each in sample_answers(eval_set, outputs, last.recipe.eval.samples)]
    run.update_record(before=scores.summary(), answers_before=samples, validation_rows=len(last.corpus.validation))
    (answering_seconds,) = stage.world.largest([time.perf_counter() - began])
    # The tuned model is not prompted again, and its right answers need not be written.
    answering_seconds *= 0.5 if eval_set.task.has_long_rows else 0.25
    fitted_rows = len(eval_set.training_rows) * eval_set.task.has_short_answers
    return Overhead(evaluation_seconds, answering_seconds + BASELINE_SECONDS + BASELINE_SECONDS_PER_ROW * fitted_rows)


def record_end(stage: Stage, learner: Learner, plans: Sequence[Plan], scores: Scores, outcome: StageOutcome) -> None:
    plan, answers = stage.plan, dict[int, str]()
    stage.world.wait()
    if eval_set := records.kept_eval_set(stage.run):
        stage.run.begin_phase("Answering after training")
        # After an update, the only rows that no run has trained on may be those of its new labels.
        is_fair = not _calibration_to_keep(plan) or eval_set.task.is_represented_by(eval_set.expected)
        is_telling = is_fair and len(eval_set.items) >= FEWEST_ROWS and not eval_set.is_all_trained
        if isinstance(learner, EncoderLearner) and is_telling:
            assert isinstance(scores, HeadScores)
            scores = learner.calibrate_head(scores, [item.example for item in eval_set.items])
            outcome["after"] = scores.summary()
        answerer = _answerer(learner, plan)
        outputs = answerer.with_general_answers(answerer.outputs(eval_set, scores))
        earlier = plan.parent.decoder.prompting.calibration if plan.parent else None
        calibration = calibrate(eval_set, outputs, earlier) if is_fair else None
        learner.prompting = replace(learner.prompting, calibration=calibration)
        records.keep(stage.run, "end", outputs)
        _answer_parent_s_task(stage, learner, plans, "end")
        outcome["samples"] = sample_answers(eval_set, outputs, plan.recipe.eval.samples)
        answers = eval_set.answers_by_example(outputs)
    if plan.recipe.data.row_type == "demonstrations":
        outcome["worst"] = worst_examples(plan.corpus.held_out, scores, plan.decoder, answers)


def keep_parent_s_calibration(stage: Stage, learner: Learner) -> None:
    """If this run could fit none. Thresholds that were chosen for the earlier model then still mean much the same."""
    plan = stage.plan
    if not learner.prompting.calibration and (earlier := _calibration_to_keep(plan)):
        rows = plan.decoder.training_rows(plan.corpus.training_groups(MOST_SHORT_TRAINING_ROWS))
        learner.prompting = replace(learner.prompting, calibration=earlier.also_knowing(row.message for row in rows))
        stage.run.notify(
            "The held-out rows are too few or too alike to calibrate on, so the earlier confidence is kept."
        )
