"""`luthier compare`: several runs on the same rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from luthier.display import Progress, short_path
from luthier.errors import InputError
from luthier.evaluation.assessing import Assessor
from luthier.evaluation.evaluating import Wishes, groups_for, objective_of_target
from luthier.evaluation.exam import Exam, Extent, set_exam
from luthier.evaluation.preference import likelier_wins, set_preference_exam
from luthier.evaluation.preference_eval import sit_preference
from luthier.evaluation.reward import rewards_of
from luthier.evaluation.run_answers import kept_exam, kept_sitting, precedents_for
from luthier.evaluation.sitting import Examiner, Sitting
from luthier.evaluation.statistics import FEWEST_ROWS, Difference, RowScores, interval, paired
from luthier.generation.target import Target
from luthier.model.work import packer_for
from luthier.objectives.scoring import score_tokens
from luthier.recipe import keys
from luthier.recipe.schema import Data, Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.results import ComparedRun, Comparison, TaskScore
from luthier.runs.verdict_wording import score_text
from luthier.sequences.group import examples_of, singly

UNTELLING = ("out", "notes", "trackers", "markers", "checkpoints", "export")
RowKey = tuple[str, str, int]


def _sat(
    target: Target, data: Data, wishes: Wishes, progress: Progress, *, wants_feedback: bool
) -> tuple[Exam, Sitting, list[str]]:
    """A finished run has answered its held-out rows already."""
    run = target.run
    if not data.sources and run and target.folder == run.output:
        exam, sitting = kept_exam(run), kept_sitting(run, "end")
        if exam and sitting:
            return exam, sitting, []
    groups, warnings = groups_for(target, data, progress, wants_feedback=wants_feedback)
    if groups[0].asked:
        raise InputError(short_path(target.name), "has not answered its held-out prompts.", "Name rows with --data.")
    examples, precedents = examples_of(groups), precedents_for(run)
    if groups[0].are_good:
        warnings += target.speed_up(max(map(len, examples)), with_base=False)
        exam = set_preference_exam(
            groups, precedents, target.prompting, target.blueprint.vocabulary, Extent(rows=0), by_shift=False
        )
        return exam, sit_preference(target.model, target, groups, exam, progress)[1], warnings
    exam = set_exam(examples, precedents, target.prompting, target.blueprint.vocabulary, wishes.extent)
    warnings += target.speed_up(max(map(len, examples)), with_base=False)
    model = target.model
    if exam.questions:
        return exam, Examiner(model, target.prompting, progress).answer(exam.questions), warnings
    return exam, Sitting([], []).scored(score_tokens(model, packer_for(model), singly(examples))), warnings


def _rows(exam: Exam, sitting: Sitting) -> dict[RowKey, int]:
    """Each row's place, by its text, which is the same under every tokenizer. Free text may be cut at other places."""
    places: dict[RowKey, int] = {}
    seen = Counter[tuple[str, str]]()
    if exam.kind == "preference":
        return {(name, "", exam.names[:place].count(name)): place for place, name in enumerate(exam.names)}
    for place, question in enumerate(exam.questions):
        seen[text := (question.message, question.expected[:60])] += 1
        places[*text, seen[text]] = place
    return places or {("", "", place): place for place in range(len(sitting.losses))}


def differing_settings(recipes: Sequence[Recipe | None]) -> dict[str, list[Any]]:
    def setting(recipe: Recipe | None, key: str) -> Any:
        found = keys.values(recipe, key) if recipe else []
        return found[0] if len(found) == 1 else found or None

    leaves = (key for key, field in keys.fields().items() if not keys.section_of(field.annotation))
    settings = {key: [setting(each, key) for each in recipes] for key in leaves if key.split(".")[0] not in UNTELLING}
    known = [at for at, recipe in enumerate(recipes) if recipe]
    return {key: values for key, values in settings.items() if any(values[at] != values[known[0]] for at in known)}


def _conclusion(names: tuple[str, str], lead: Difference, task: TaskScore) -> str:
    size = f"{score_text(task, lead.mean)} ({score_text(task, lead.low)} to {score_text(task, lead.high)})"
    if lead.is_gain:
        return f"{names[0]} beats {names[1]} by {size}."
    more = f" About {lead.rows_missing:,} more rows would settle it." if lead.rows_missing else ""
    return f"These rows do not tell {names[0]} from {names[1]}: the difference is {size}.{more}"


def compare_targets(
    targets: Sequence[Callable[[], Target]], data: Data, wishes: Wishes, progress: Progress
) -> Comparison:
    """The targets are opened one at a time, so that one model is in memory."""
    names, recipes, sat, warnings, metric = [], [], [], list[str](), wishes.chosen_metric()
    wants_feedback = bool(data.sources) and any(objective_of_target(opened()).feedback for opened in targets)
    for opened in targets:
        target = opened()
        exam, sitting, said = _sat(target, data, wishes, progress, wants_feedback=wants_feedback)
        if exam.kind == "preference" and not exam.comparisons:
            cause = "cannot be compared, since the answers that it is scored on are all good or all bad."
            raise InputError(short_path(target.name), cause, "Name rows with both kinds, with --data FILE.")
        names.append(short_path(target.name))
        recipes.append(target.run.recipe if target.run else None)
        sat.append((exam, sitting))
        warnings += said
        if trained := sum(exam.were_trained()):
            rows_seen = f"{trained:,} of the {len(exam.were_trained()):,} rows"
            warnings.append(f"{names[-1]} was trained on {rows_seen}, so its score is too high for new ones.")
    rows, first = [_rows(*each) for each in sat], sat[0][0]
    if len({exam.kind == "preference" for exam, _ in sat}) > 1:
        cause = "Some of these runs are scored on feedback, and others on single answers."
        raise InputError(cause=cause, fix="Name the rows for all of them, with --data FILE.")
    if any(exam.kind == "reward" for exam, _ in sat):
        by_rewards = [split_stages(each)[-1].rewards if each else None for each in recipes]
        if len({(exam.kind, rewards) for (exam, _), rewards in zip(sat, by_rewards, strict=True)}) > 1:
            cause = "These runs are not scored by the same rewards."
            raise InputError(cause=cause, fix="Name rows with answers, with --data FILE, or use luthier eval --reward.")
        rows = [
            {key: at for key, at in own.items() if each[1].rewards[at] is not None}
            for own, each in zip(rows, sat, strict=True)
        ]
    common = [key for key in rows[0] if all(key in others for others in rows)]
    if len(common) < min(FEWEST_ROWS, *map(len, rows)) or (first.kind == "tokens" and not data.sources):
        if data.sources:
            cause = "These runs read the data in different ways, so that they were not asked the same."
            raise InputError(cause=cause, fix="Name its columns, with --prompt and --answer.")
        cause = "These runs cannot be compared on their held-out rows, since too few are known to be the same."
        raise InputError(cause=cause, fix="Name rows that none was trained on, with --data FILE.")
    if len(common) < max(map(len, rows)):
        warnings.append(f"The runs were asked different rows, so only the {len(common):,} that they share count.")
    if first.kind == "preference":
        warnings.append("Each run is scored by which answer it finds likelier, which is the same rule for all.")
        first = replace(first, questions=[])
    if metric:
        metric.require_something_to_score(first.questions)
    if metric and not first.questions:
        warnings.append("--metric has no effect, since no answers are generated for these rows.")
    if first.kind != "reward":
        metric = (metric or Assessor(first).metric) if first.questions else None
    scores: list[RowScores] = []
    for (exam, sitting), places in zip(sat, rows, strict=True):
        own = [places[key] for key in common]
        if exam.kind == "preference":
            scores.append(likelier_wins(exam, sitting)[own])
        elif metric and exam.questions:
            scores.append(metric([exam.questions[at] for at in own], [sitting.answers[at] for at in own]))
        elif exam.kind == "reward":
            scores.append(rewards_of(sitting)[own])
        else:
            scores.append(np.array(sitting.token_accuracies)[own])
    usual = {"preference": "preference_accuracy", "reward": "reward"}.get(first.kind, "token_accuracy")
    task: TaskScore = {"kind": first.kind, "metric": metric.name if metric else usual, "rows": len(common)}
    best, runs, conclusions = int(np.argmax([each.mean() for each in scores])), list[ComparedRun](), []
    for at, (name, own_scores) in enumerate(zip(names, scores, strict=True)):
        lead = paired(scores[best], own_scores)
        runs.append(
            {
                "run": name,
                "score": float(own_scores.mean()),
                "interval": interval(own_scores),
                "is_behind": lead.is_gain,
            }
        )
        conclusions += [_conclusion((names[best], name), lead, task)] if at != best else []
    return {
        "task": task,
        "runs": runs,
        "best": names[best],
        "conclusions": conclusions,
        "settings": differing_settings(recipes),
        "warnings": list(dict.fromkeys(warnings)),
    }
