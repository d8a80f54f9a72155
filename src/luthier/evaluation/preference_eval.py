"""`luthier eval` on feedback."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from luthier.display import Progress, counting
from luthier.evaluation.exam import Exam, Extent
from luthier.evaluation.preference import NOTHING_TO_COMPARE, assess_preference, set_preference_exam
from luthier.evaluation.run_answers import precedents_for
from luthier.evaluation.sitting import Examiner, Sitting
from luthier.evaluation.verdict import Reason
from luthier.generation.target import Target
from luthier.model.root import Model
from luthier.model.work import packer_for
from luthier.objectives.scoring import score_tokens
from luthier.recipe.schema import BaseModelSpec
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.results import EvaluationReport, ScoreSummary
from luthier.sequences.group import Group, examples_of, verdicts_of


def _stage_of(target: Target) -> int:
    """The one that its weights come from, counted from 1."""
    if target.run is None:
        return 1
    last, folder = max(1, len(target.run.recipe.stages)), target.folder.resolve()
    places = {target.run.path / "stages" / str(number): number for number in range(1, last)}
    places |= {each.path: each.stage for each in list_checkpoints(target.run.path)}
    return next((number for place, number in places.items() if folder.is_relative_to(place.resolve())), last)


def reference_of(target: Target, longest: int) -> AbstractContextManager[Model]:
    """The weights that the target's stage began with. Unlike its base, they include an earlier adapter."""
    run, stage = target.run, _stage_of(target)
    if run is None or not (stage > 1 or run.recipe.model.start_from):
        target.speed_up(longest, with_base=True)
        return target.base()
    spec = target.first_model
    if stage > 1:
        earlier = run.path / "stages" / str(stage - 1)
        spec = BaseModelSpec(name=str(earlier), trust_remote_code=spec.trust_remote_code)
    reference = Target(spec, target.runtime)
    reference.speed_up(longest, with_base=False)
    return nullcontext(reference.model)


def sit_preference(
    model: Model, target: Target, groups: Sequence[Group], exam: Exam, progress: Progress
) -> tuple[ScoreSummary, Sitting]:
    count_up = counting(progress, "Scoring", len(groups))
    scores = replace(score_tokens(model, packer_for(model), groups, progress=count_up), are_wanted=verdicts_of(groups))
    return scores.summary(), Examiner(model, target.prompting, progress).sit(exam, scores, is_start=False)


def evaluate_feedback(
    target: Target,
    groups: Sequence[Group],
    caveats: list[Reason],
    progress: Progress,
    *,
    with_base: bool,
    by_shift: bool,
) -> EvaluationReport:
    longest, vocabulary = max(map(len, examples_of(groups))), target.blueprint.vocabulary
    exam = set_preference_exam(
        groups, precedents_for(target.run), target.prompting, vocabulary, Extent(), by_shift=by_shift
    )
    progress("Loading the model")
    warnings = target.speed_up(longest, with_base=False) + [NOTHING_TO_COMPARE] * (not exam.comparisons)
    (summary, tuned), start = sit_preference(target.model, target, groups, exam, progress), None
    report: EvaluationReport = {**summary, "data": "", "warnings": warnings}
    if with_base:
        with reference_of(target, longest) as model:
            report["base"], start = sit_preference(model, target, groups, exam, progress)
    return {**report, **assess_preference(exam, start, tuned, caveats)}
