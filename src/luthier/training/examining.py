"""What the model is asked before and after training, for the verdict."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from luthier.evaluation import reward
from luthier.evaluation.exam import Exam, Extent, Precedent, precedents_of, set_exam
from luthier.evaluation.mistakes import Analysis, label_set
from luthier.evaluation.preference import set_preference_exam
from luthier.evaluation.run_answers import keep, kept_exam
from luthier.evaluation.samples import answer_samples, spread
from luthier.evaluation.sitting import Examiner, Sitting
from luthier.objectives.grpo import Grpo
from luthier.objectives.grpo.held_out import Rewarded
from luthier.objectives.scoring import Scores, score_tokens
from luthier.runs.results import SampleAnswer, StageOutcome
from luthier.sequences.group import examples_of
from luthier.training.learner import Learner
from luthier.training.loop import evaluate
from luthier.training.plan import Plan
from luthier.training.stage import Stage

LABELS_SOUGHT_IN, MOST_PRECEDENTS, MOST_LABELLED_PRECEDENTS = 10_000, 2000, 20_000
ANSWERING_SHARE, FEWEST_QUESTIONS = 0.15, 20
"""Of `--minutes`, for the starting model's answers."""
ANSWERING_COST = 6
"""What the starting model's answers to a row take, beside scoring that row."""
TUNED_ANSWERING_SHARE = {"labels": 0.2, "json": 0.3, "tool_calls": 0.3}
"""Of the starting model's time. The tuned one is not prompted again, and its right answers need not be written."""
BASELINE_SECONDS, BASELINE_SECONDS_PER_LABELLED_ROW = 2.0, 0.001


class Effort(NamedTuple):
    """In seconds, from how long the same work took before training."""

    evaluation: float = 0.0
    """One pass over the held-out rows."""
    verdict: float = 0.0
    """All else that follows the last step."""


def _sample_answers(learner: Learner, plan: Plan) -> list[SampleAnswer]:
    held_out = plan.corpus.held_out
    good = [group for group in held_out if group.are_good[0]] if plan.corpus.feedback else held_out
    return answer_samples(learner.model, plan.prompting, spread(good, plan.recipe.eval.samples))


def _precedents(plan: Plan) -> list[Precedent]:
    corpus = plan.corpus
    trained = np.flatnonzero(~corpus.held_in_file_order)
    most = MOST_LABELLED_PRECEDENTS if plan.prompting.answers and plan.prompting.answers.labels else MOST_PRECEDENTS
    chosen = np.sort(np.random.default_rng(0).permutation(trained)[:most]).tolist()
    groups = (corpus.in_file_order[at] for at in chosen)
    if plan.recipe.data.is_asked:
        return reward.precedents_among(list(groups), plan.prompting, plan.blueprint.vocabulary)
    examples = (group.examples[0] for group in groups if not corpus.feedback or group.are_good[0])
    return precedents_of(examples, plan.prompting, plan.blueprint.vocabulary)


def _exam(plans: Sequence[Plan], extent: Extent) -> Exam:
    plan = plans[-1]
    held_out, vocabulary, by_shift = plan.corpus.held_out, plan.blueprint.vocabulary, plan.objective.has_reference
    if isinstance(plan.objective, Grpo):
        return reward.set_reward_exam(held_out, _precedents(plan), plan.prompting, vocabulary, plan.objective.marker)
    if not plan.corpus.feedback:
        return set_exam(examples_of(held_out), _precedents(plan), plan.prompting, vocabulary, extent)
    precedents = [precedent for each in plans for precedent in _precedents(each)]
    return set_preference_exam(list(held_out), precedents, plan.prompting, vocabulary, extent, by_shift=by_shift)


def _extent(plan: Plan, evaluation_seconds: float) -> Extent:
    if not plan.recipe.minutes:
        return Extent()
    share = ANSWERING_SHARE * 60 * plan.recipe.minutes / (ANSWERING_COST * evaluation_seconds)
    return Extent(rows=max(FEWEST_QUESTIONS, share * len(plan.corpus.held_out)))


def _verdict_seconds(exam: Exam, answering_seconds: float) -> float:
    labelled = len(exam.precedents) if exam.kind == "labels" else 0
    baselines = BASELINE_SECONDS + BASELINE_SECONDS_PER_LABELLED_ROW * labelled
    return TUNED_ANSWERING_SHARE.get(exam.kind, 0.5) * answering_seconds + baselines


def _sit(
    learner: Learner, plan: Plan, exam: Exam, scores: Scores, *, is_start: bool
) -> tuple[Sitting, list[SampleAnswer]]:
    examiner = Examiner(learner.model, plan.prompting)
    if isinstance(scores, Rewarded):
        sitting = reward.sit_rewarded(examiner, scores)
        return sitting, reward.sample_answers(exam, sitting, plan.recipe.eval.samples)
    return examiner.sit(exam, scores, is_start=is_start), _sample_answers(learner, plan)


def record_beginning(stage: Stage, learner: Learner, plans: Sequence[Plan]) -> Effort:
    """Record the run's "before": the first model on the last stage's held-out data, so that "after" is comparable.

    Feedback and rewards are judged against the model that their own stage began with, which they move away from.
    """
    last = plans[-1]
    scores, run, held_out, began = None, stage.run, last.corpus.held_out, time.perf_counter()
    if stage.plan.corpus.held_out:
        run.begin_phase("Evaluating before training")
        scores = evaluate(stage, learner)
    if stage.plan is not last if last.recipe.objective != "sft" else stage.number > 1:
        return Effort(stage.world.largest([time.perf_counter() - began])[0])
    if last is not stage.plan:
        began = time.perf_counter()
        scores = score_tokens(learner.model, learner.accumulator.packer, held_out) if held_out else None
    if scores is None:
        run.update_record(before=None, answers_before=[])
        return Effort()
    (evaluation_seconds,) = stage.world.largest([time.perf_counter() - began])
    run.begin_phase("Answering before training")
    keep(run, "exam", exam := _exam(plans, _extent(last, evaluation_seconds)))
    began = time.perf_counter()
    sitting, samples = _sit(learner, last, exam, scores, is_start=True)
    keep(run, "start", sitting)
    run.update_record(before=scores.summary(), answers_before=[each["answer"] for each in samples])
    (answering_seconds,) = stage.world.largest([time.perf_counter() - began])
    return Effort(evaluation_seconds, _verdict_seconds(exam, answering_seconds))


def with_analysis(stage: Stage, outcome: StageOutcome, learner: Learner, scores: Scores) -> StageOutcome:
    plan, prompting, answers = learner.plan, learner.prompting, None
    stage.world.wait()
    if exam := kept_exam(stage.run):
        stage.run.begin_phase("Answering after training")
        sitting, samples = _sit(learner, plan, exam, scores, is_start=False)
        keep(stage.run, "end", sitting)
        answers = exam.labels_answered(sitting.answers)
    else:
        samples = _sample_answers(learner, plan)
    if plan.corpus.feedback or plan.recipe.data.is_asked:
        return {**outcome, "samples": samples}
    labels = label_set(spread(plan.corpus.in_file_order, LABELS_SOUGHT_IN), prompting, plan.blueprint.vocabulary)
    mistakes = Analysis(learner.model, prompting, examples_of(plan.corpus.held_out), scores).mistakes(labels, answers)
    return {**outcome, "samples": samples, "known_labels": labels, **mistakes}
