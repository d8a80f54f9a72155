"""`luthier eval`."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from luthier.data.corpus.preparing import read_held_out, with_sources
from luthier.data.rows import Tally
from luthier.data.shapes.shape import UnknownColumns
from luthier.display import Progress, counting, short_path
from luthier.errors import InputError, explain_os_error
from luthier.evaluation import mistakes
from luthier.evaluation.assessing import Assessor
from luthier.evaluation.exam import Exam, Extent, set_exam
from luthier.evaluation.held_out import held_out_of
from luthier.evaluation.metrics import Metric, metric_named
from luthier.evaluation.preference_eval import evaluate_feedback
from luthier.evaluation.reward_eval import evaluate_rewards, marker_for
from luthier.evaluation.run_answers import caveats_of, precedents_for
from luthier.evaluation.samples import last_message, split_at_answer
from luthier.evaluation.sitting import Examiner, Sitting
from luthier.evaluation.verdict import Reason
from luthier.generation.target import Target
from luthier.model.lengths import with_lengths
from luthier.model.root import Model
from luthier.model.work import packer_for
from luthier.objectives.grpo import Grpo
from luthier.objectives.objective import Objective, objective_of
from luthier.objectives.scoring import Scores, score_tokens, wilson_interval
from luthier.recipe.resolved import Feedback
from luthier.recipe.schema import METRIC_NAMES, Data
from luthier.recipe.stages import split_stages
from luthier.runs.event_log import finite
from luthier.runs.report import write_report
from luthier.runs.results import EvaluationReport, ScoreSummary
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of, singly
from luthier.storage import cache_folder, digest, write_atomically, write_json

FROM_THE_RUN = ("system", "max_length", "text_length", "separators", "detection")
COLUMNS = ("prompt", "answer", "format")
START_SAMPLE = 200


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int | None = None
    pattern: re.Pattern[str] | None = None
    save: Path | None = None


class Wishes(NamedTuple):
    generation: Generation | None = None
    metric: str | None = None
    with_base: bool = True
    rewards: Sequence[str] = ()

    def chosen_metric(self) -> Metric | None:
        return metric_named(self.metric) if self.metric else None

    @property
    def extent(self) -> Extent:
        """Labels are always answered in full, and other rows if that is asked for."""
        if self.generation is None:
            return Extent(label_rows=math.inf)
        return Extent(math.inf, math.inf, self.generation.max_new_tokens)


def _as_in_training(target: Target, given: Data) -> list[Data]:
    """The settings to try: with the run's column names, then without. What the user gave wins."""
    trained = split_stages(target.run.recipe)[-1].data if target.run else Data(system=target.prompting.system)
    inherited = {key: getattr(trained, key) for key in FROM_THE_RUN if key not in given.model_fields_set}
    if "system" in inherited and target.prompting.system is not None:  # It may have come from the trained rows.
        inherited["system"] = target.prompting.system
    if "max_length" in given.model_fields_set:
        inherited.pop("text_length", None)
    if target.prompting.template and not given.template:
        content = target.prompting.template.as_json()
        inherited["template"] = str(cache_folder("templates") / f"{digest(content)}.json")
        write_json(Path(inherited["template"]), content)
    columns = {} if set(COLUMNS) & given.model_fields_set else {key: getattr(trained, key) for key in COLUMNS}
    return [given.replace(**inherited, **columns), given.replace(**inherited)]


def objective_of_target(target: Target) -> type[Objective]:
    return objective_of(split_stages(target.run.recipe)[-1]) if target.run else Objective


def groups_for(
    target: Target, given: Data, progress: Progress, *, wants_feedback: bool = False, is_asked: bool = False
) -> tuple[Sequence[Group], list[str]]:
    """A run that learnt from feedback is scored on feedback, if the data has any."""
    if not given.sources:
        held_out = held_out_of(target.run, target.blueprint, progress) if target.run else ()
        if not held_out:
            raise InputError(short_path(target.name), "has no held-out rows of its own.", "Name a data file after it.")
        idle = sorted(given.model_fields_set - {"sources"})
        return held_out, [
            f"data.{key} has no effect on the run's held-out rows, which are kept as tokens." for key in idle
        ]

    def read(settings: Data, feedback: Feedback | None = None) -> tuple[list[Group], Tally]:
        resolved = with_sources(with_lengths(settings, target.blueprint, notices), settings.sources, settings.split)
        groups = read_held_out(
            resolved.replace(feedback=feedback, is_asked=is_asked), target.blueprint.vocabulary, progress
        )
        return list(groups), groups.stores.tally

    notices: list[str] = []
    with_columns, without = _as_in_training(target, given)
    if not is_asked and (wants_feedback or objective_of_target(target).feedback):
        for settings in (with_columns, without):
            with suppress(UnknownColumns):
                groups, tally = read(settings, "thumbs")
                return groups, list(dict.fromkeys(notices + tally.messages()))
    try:
        groups, tally = read(with_columns)
    except InputError:
        if with_columns == without:
            raise
        groups, tally = read(without)
        columns = " | ".join(description for _, description in tally.shapes)
        notices.insert(0, f"The data does not fit the run's columns, so it is read as: {columns}.")
    return groups, list(dict.fromkeys(notices + tally.messages()))


class Judged(NamedTuple):
    summary: ScoreSummary
    scores: Scores
    sitting: Sitting
    answers: list[str] | None = None
    right: Sequence[bool] = ()


@dataclass
class Examination:
    """The examples that a target and its base are scored on."""

    target: Target
    examples: Sequence[Example]
    exam: Exam
    generation: Generation | None
    progress: Progress
    may_sample: bool
    """Whether a base that is far behind need not answer every row, which would take most of the time."""

    def expected(self, example: Example) -> str:
        return mistakes.expected_answer(example, self.target.prompting, self.target.blueprint.vocabulary)

    def _whole_answers(self, model: Model, sitting: Sitting, name: str) -> list[str]:
        """An answer to each example's last prompt. Those that the exam has seen end are not written again."""
        examples, most = self.examples, self.generation and self.generation.max_new_tokens
        length = most or min(1024, max(len(split_at_answer(each)[1]) for each in examples) * 3 // 2 + 8)
        answers = {
            question.number: answer
            for question, answer, ended in zip(self.exam.questions, sitting.answers, sitting.ended, strict=True)
            if (ended or most) and question.prompt == split_at_answer(examples[question.number])[0]
        }
        left = [at for at in range(len(examples)) if at not in answers]
        count_up = counting(self.progress, f"Answering with the {name}", len(left))
        more = mistakes.answer_examples(model, self.target.prompting, [examples[at] for at in left], length, count_up)
        return [answer for _, answer in sorted((answers | dict(zip(left, more, strict=True))).items())]

    def _sitting(self, model: Model, scores: Scores, tuned: Sitting | None) -> Sitting:
        examiner = Examiner(model, self.target.prompting, self.progress)
        if tuned and self.may_sample and len(self.exam.questions) > 2 * START_SAMPLE:
            some = examiner.sit_some(self.exam, scores, START_SAMPLE)
            if Assessor(self.exam).is_far_behind(some, tuned):
                return some
        return examiner.sit(self.exam, scores, is_start=tuned is not None)

    def judge(self, model: Model, tuned: Sitting | None = None) -> Judged:
        """The target's model; or, given that one's sitting, its base."""
        examples, generation, name = self.examples, self.generation, "base model" if tuned else "model"
        count_up = counting(self.progress, f"Scoring the {name}", len(examples))
        scores = score_tokens(model, packer_for(model), singly(examples), progress=count_up)
        summary = scores.summary()
        sitting = self._sitting(model, scores, tuned)
        if generation is None:
            return Judged(summary, scores, sitting)
        answers = self._whole_answers(model, sitting, name)
        pairs = zip(answers, map(self.expected, examples), strict=True)
        right = [mistakes.is_right(answer, expected, generation.pattern) for answer, expected in pairs]
        summary["answer_match"] = sum(right) / len(right)
        summary["answer_match_interval"] = wilson_interval(sum(right), len(right))
        return Judged(summary, scores, sitting, answers, right)

    def labels(self) -> list[str]:
        """Those of the examples, with those that the run was trained on if they are of the same set."""
        target = self.target
        stages = target.run.record.get("stages") if target.run else None
        known = stages[-1].get("known_labels", []) if stages else []
        labels = mistakes.label_set(self.examples, target.prompting, target.blueprint.vocabulary)
        return sorted({*labels, *known}) if set(map(self.expected, self.examples[:50])) & set(known) else labels

    def save_answers(self, path: Path, tuned: Judged, base: Judged | None) -> None:
        target, lines = self.target, []
        for index, answer in enumerate(tuned.answers or ()):
            example = self.examples[index]
            prompt = last_message(split_at_answer(example)[0], target.prompting, target.blueprint.vocabulary)
            record = {
                "prompt": prompt,
                "expected": self.expected(example),
                "answer": answer,
                "right": tuned.right[index],
            }
            if base and base.answers:
                record["base_answer"] = base.answers[index]
            lines.append(json.dumps(record, ensure_ascii=False) + "\n")
        write_atomically(path, "".join(lines))


def _metric_of(target: Target, wishes: Wishes, warnings: list[str]) -> Metric | None:
    """The run's own metric is used again only if that runs no code and calls no server."""
    trained = split_stages(target.run.recipe)[-1].eval.metric if target.run else None
    if wishes.metric is None and trained not in (None, *METRIC_NAMES):
        warnings.append(f"The run's own metric is not run unasked. To use it: --metric {shlex.quote(str(trained))}")
    return wishes._replace(metric=wishes.metric or (trained if trained in METRIC_NAMES else None)).chosen_metric()


def _source_and_caveats(target: Target, data: Data) -> tuple[str, list[Reason]]:
    names = ", ".join(Path(source.path).name for source in data.sources) or "the run's held-out rows"
    return names, caveats_of(split_stages(target.run.recipe)[-1].eval) if target.run and not data.sources else []


def evaluate_target(target: Target, data: Data, wishes: Wishes, progress: Progress) -> EvaluationReport:
    generation, learnt_rewards = wishes.generation, objective_of_target(target) is Grpo
    wants_answers = wishes.metric or (generation and (generation.pattern or generation.save))
    is_asked = bool(wishes.rewards) or (learnt_rewards and not wants_answers)
    groups, warnings = groups_for(target, data, progress, is_asked=is_asked)
    names, caveats = _source_and_caveats(target, data)
    if is_asked and not groups[0].asked:
        raise InputError("--reward", "needs rows, and this run keeps only its held-out tokens.", "Name a data file.")
    if groups[0].asked and wants_answers:
        cause = "Rewards are scored on prompts, and --metric, --extract and --save on rows with answers."
        raise InputError(cause=cause, fix="Use one kind, and name a data file for it.")
    if groups[0].asked:
        marker = marker_for(target, wishes.rewards, groups, generation.max_new_tokens if generation else None)
        found = evaluate_rewards(target, groups, marker, caveats, progress, with_base=wishes.with_base)
    elif groups[0].are_good:
        if wishes.generation or wishes.metric:
            cause = "Feedback is scored by preference accuracy, and not by generated answers or a --metric."
            raise InputError(cause=cause, fix="Leave those options out, or give rows with one answer each.")
        by_shift = objective_of_target(target).has_reference
        found = evaluate_feedback(target, groups, caveats, progress, with_base=wishes.with_base, by_shift=by_shift)
    else:
        found = _evaluate_answers(target, examples_of(groups), wishes, caveats, progress)
    report: EvaluationReport = finite({**found, "data": names, "warnings": warnings + found["warnings"]})
    _add_to_report(target, data, report)
    return report


def _evaluate_answers(
    target: Target, examples: Sequence[Example], wishes: Wishes, caveats: list[Reason], progress: Progress
) -> EvaluationReport:
    warnings, generation = list[str](), wishes.generation
    metric, with_base = _metric_of(target, wishes, warnings), wishes.with_base and target.has_base
    exam = set_exam(examples, precedents_for(target.run), target.prompting, target.blueprint.vocabulary, wishes.extent)
    if metric:
        metric.require_something_to_score(exam.questions)
    examination = Examination(target, examples, exam, generation, progress, may_sample=not (generation or metric))
    pattern = generation.pattern if generation else None
    if pattern and (unmatched := sum(not pattern.search(examination.expected(each)) for each in examples)):
        warnings.append(f"--extract finds nothing in {unmatched:,} expected answers, which are compared whole.")
    progress("Loading the model")
    warnings += target.speed_up(max(map(len, examples)), with_base=with_base)
    tuned, base = examination.judge(target.model), None
    progress("Looking at the mistakes")
    analysis = mistakes.Analysis(target.model, target.prompting, examples, tuned.scores, progress)
    found = analysis.mistakes(examination.labels(), tuned.answers or exam.labels_answered(tuned.sitting.answers))
    report: EvaluationReport = {**tuned.summary, **found, "data": "", "warnings": warnings}
    if with_base:
        with target.base() as model:
            base = examination.judge(model, tuned.sitting)
        report["base"] = base.summary
    if generation and generation.save:
        examination.save_answers(generation.save, tuned, base)
    progress("Comparing with baselines")
    assessment = Assessor(exam, metric).assess(base.sitting if base else None, tuned.sitting, caveats)
    return {**report, **assessment}


def _add_to_report(target: Target, data: Data, report: EvaluationReport) -> None:
    if target.run is None or target.folder != target.run.output:
        return
    try:
        (target.run.path / "evaluations").mkdir(exist_ok=True)
        write_json(target.run.path / "evaluations" / f"{digest(data.model_dump())[:12]}.json", {"version": 1, **report})
        write_report(target.run)
    except (OSError, InputError) as error:
        cause = explain_os_error(error) if isinstance(error, OSError) else error
        report["warnings"].append(f"The run's report could not be updated. {cause}")
