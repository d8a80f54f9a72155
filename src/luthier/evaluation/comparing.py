"""`luthier compare`: several runs on the same rows."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from luthier.display import Progress, counted, short_path
from luthier.errors import InputError
from luthier.evaluation.eval_set import AnswerBudget
from luthier.evaluation.evaluating import answerer_of, eval_set_for, last_stage, rows_for
from luthier.evaluation.metrics import metric_named, require_something_to_score
from luthier.evaluation.records import caveats_of, kept_answers, kept_eval_set, kept_split
from luthier.evaluation.verdict import BeforeAndAfter
from luthier.generation.target import Target
from luthier.objectives.base.objective import objective_of
from luthier.recipe import keys
from luthier.recipe.resolved import RowType
from luthier.recipe.schema import Data, Recipe, Source
from luthier.recipe.stages import split_stages
from luthier.runs.results import ComparedRun, Comparison, TaskScore
from luthier.runs.run import Run
from luthier.runs.verdict_wording import score_text
from luthier.tasks.scores import FEWEST_ROWS, Difference, RowScores

UNTELLING = ("out", "notes", "trackers", "markers", "checkpoints", "export")


def _answers_of(
    target: Target, data: Data, row_type: RowType, progress: Progress, warnings: list[str]
) -> BeforeAndAfter:
    """A finished run has answered its held-out rows already."""
    if not data.sources and (run := target.output_of) and (kept := kept_answers(run)):
        warnings += [f"{short_path(run.path)}: {each.finding}." for each in caveats_of(run)]
        return kept
    if not (data.sources or target.run):
        raise InputError(short_path(target.name), "has no held-out rows of its own.", "Name rows with --data FILE.")
    rows = rows_for(target, data, row_type, progress)
    if rows.task.form == "prompts":
        raise InputError(short_path(target.name), "has not answered its held-out prompts.", "Name rows with --data.")
    eval_set = eval_set_for(target, rows, AnswerBudget() if rows.task.form == "answers" else AnswerBudget(rows=0))
    answerer, notices = answerer_of(target, rows, progress)
    warnings += rows.warnings + notices
    return BeforeAndAfter(eval_set, None, answerer.outputs(eval_set, answerer.score(rows.groups)))


def differing_settings(recipes: Sequence[Recipe | None]) -> dict[str, list[Any]]:
    def setting(recipe: Recipe | None, key: str) -> Any:
        found = keys.values(recipe, key) if recipe else []
        return found[0] if len(found) == 1 else found or None

    leaves = (key for key in keys.leaves() if key.split(".")[0] not in UNTELLING)
    settings = {key: [setting(each, key) for each in recipes] for key in leaves}
    known = [at for at, recipe in enumerate(recipes) if recipe]
    return {key: values for key, values in settings.items() if any(values[at] != values[known[0]] for at in known)}


def _conclusion(names: tuple[str, str], margin: Difference, task: TaskScore) -> str:
    size = f"{score_text(task, margin.mean)} ({score_text(task, margin.low)} to {score_text(task, margin.high)})"
    if margin.is_gain:
        return f"{names[0]} beats {names[1]} by {size}."
    more = f" About {margin.rows_missing:,} more rows would settle it." if margin.rows_missing else ""
    return f"These rows do not tell {names[0]} from {names[1]}: the difference is {size}.{more}"


def _on_common_rows(
    answered_by_all: Sequence[BeforeAndAfter], scores: Sequence[RowScores], data: Data, warnings: list[str]
) -> list[RowScores]:
    """Those that all were asked, with the same expected answer. Free text may be cut at other places."""
    common = reduce(np.intersect1d, (each.keys for each in scores))
    if answered_by_all[0].eval_set.task.form == "answers":
        expected = [{x.key: x.expected[:60] for x in answered.eval_set.questions} for answered in answered_by_all]
        are_alike = np.array([len({each[key] for each in expected}) == 1 for key in common.tolist()], bool)
        common = common[are_alike]
        if answered_by_all[0].eval_set.task.has_short_answers and (changed := int((~are_alike).sum())):
            warnings.append(f"The runs' data give different answers for {counted(changed, 'row')}, which do not count.")
    if len(common) < min(FEWEST_ROWS, *map(len, scores)):
        if data.sources:
            cause = "These runs were trained on these rows, or read them in different ways, so too few count for all."
            raise InputError(cause=cause, fix="Give new rows, and name their columns with --prompt and --answer.")
        cause = "These runs cannot be compared on their held-out rows, since too few are known to be the same."
        raise InputError(cause=cause, fix="Name rows that none was trained on, with --data FILE.")
    if len(common) < max(map(len, scores)):
        warnings.append(f"The runs were asked different rows, so only the {len(common):,} that they share count.")
    return [each.only(common) for each in scores]


def _require_one_kind(answered_by_all: Sequence[BeforeAndAfter], recipes: Sequence[Recipe | None]) -> None:
    forms = {answered.eval_set.task.form for answered in answered_by_all}
    rewards = {(last.rewards, last.episodes) if each and (last := split_stages(each)[-1]) else None for each in recipes}
    if "prompts" in forms and (len(forms) > 1 or len(rewards) > 1):
        cause = "These runs are not scored by the same rewards and tools."
        raise InputError(cause=cause, fix="Name rows with answers, with --data FILE, or use luthier eval --reward.")
    if len(forms) > 1:
        cause = f"Some of these runs are scored on {', and others on '.join(sorted(forms, reverse=True))}."
        raise InputError(cause=cause, fix="Name the rows for all of them, with --data FILE.")


def _is_an_update_of(run: Run, earlier: Run) -> bool:
    """Whether it went on with the earlier run's task and rows, and is scored on some that the earlier one was not."""
    own, theirs = kept_eval_set(run), kept_eval_set(earlier)
    if not (own and theirs and earlier.split_path.exists() and (run.path / "held_out.jsonl").exists()):
        return False
    has_task = own.task.form == "answers" and own.task.goes_on_with(theirs.task)
    asked, asked_earlier = ({(x.key, x.expected) for x in each.questions} for each in (own, theirs))
    has_rows = np.isin(kept_split(earlier).trained, kept_split(run).trained).all()
    return has_task and bool(has_rows) and not asked <= asked_earlier


def _update_among(runs: Sequence[Run | None]) -> Run | None:
    for at, run in enumerate(runs):
        has_parent = run and run.record.get("provenance", {}).get("parent_run")
        if run and has_parent and all(x and _is_an_update_of(run, x) for x in (*runs[:at], *runs[at + 1 :])):
            return run
    return None


def compare_targets(
    targets: Sequence[Callable[[], Target]], data: Data, named_metric: str | None, progress: Progress
) -> Comparison:
    """The targets are opened one at a time, so that one model is in memory."""
    names, recipes, answered_by_all, warnings = [], [], [], list[str]()
    metric = metric_named(named_metric)
    if not data.sources and (update := _update_among([opened().output_of for opened in targets])):
        data = data.replace(sources=(Source(path=str(update.path / "held_out.jsonl")),))
        warnings.append(f"All are scored on the held-out rows of {short_path(update.path)}, which none was trained on.")
    row_types = {objective_of(last_stage(opened())).spec.row_type for opened in targets} if data.sources else set()
    row_type: RowType = "thumbs" if row_types & {"pairs", "thumbs"} else "demonstrations"
    for opened in targets:
        target = opened()
        names.append(short_path(target.name))
        recipes.append(target.run.recipe if target.run else None)
        answered_by_all.append(_answers_of(target, data, row_type, progress, warnings))
        eval_set = answered_by_all[-1].eval_set
        if eval_set.is_all_trained:
            warnings.append(f"{names[-1]} was trained on all of these rows, so its score is too high for new ones.")
        elif eval_set.trained_rows:
            warnings.append(f"{names[-1]} was trained on {eval_set.trained_rows:,} of the rows, which are left out.")
    _require_one_kind(answered_by_all, recipes)
    first = answered_by_all[0].eval_set
    if metric and first.task.form != "answers":
        warnings.append("--metric has no effect, since it needs rows with one answer each.")
        metric = None
    require_something_to_score(metric := metric or first.task.metric, first.expected)
    scores = [first.task.scores(eval_set, outputs, metric) for eval_set, _, outputs in answered_by_all]
    for name, own in zip(names, scores, strict=True):
        if not len(own):
            cause = "cannot be compared, since the answers that it is scored on are all good or all bad."
            raise InputError(name, cause, "Name rows with both kinds, with --data FILE.")
    scores = _on_common_rows(answered_by_all, scores, data, warnings)
    task: TaskScore = {"kind": first.task.kind, "metric": metric.name, "rows": len(scores[0])}
    best, runs, conclusions = int(np.argmax([each.score for each in scores])), list[ComparedRun](), []
    for at, (name, own) in enumerate(zip(names, scores, strict=True)):
        margin = scores[best].minus(own)
        runs.append({"run": name, "score": own.score, "interval": own.interval(), "is_behind": margin.is_gain})
        conclusions += [_conclusion((names[best], name), margin, task)] if at != best else []
    return {
        "task": task,
        "runs": runs,
        "best": names[best],
        "conclusions": conclusions,
        "settings": differing_settings(recipes),
        "warnings": list(dict.fromkeys(warnings)),
    }
