"""`luthier eval` by rewards."""

import shlex
from collections.abc import Sequence

from luthier.display import Progress
from luthier.errors import InputError
from luthier.evaluation.preference_eval import reference_of
from luthier.evaluation.reward import assess_reward, set_reward_exam, sit_rewarded
from luthier.evaluation.run_answers import precedents_for
from luthier.evaluation.sitting import Examiner, Sitting
from luthier.evaluation.verdict import Reason
from luthier.generation.target import Target
from luthier.model.root import Model
from luthier.objectives.grpo.held_out import answer_and_mark, row_of
from luthier.recipe.schema import Recipe, Rewards, reaches_out
from luthier.recipe.stages import split_stages
from luthier.rewards.marking import Marker, with_fitting_reward
from luthier.runs.results import EvaluationReport, ScoreSummary
from luthier.sequences.group import Group


def marker_for(target: Target, named: Sequence[str], groups: Sequence[Group], most_tokens: int | None) -> Marker:
    """The run's own rewards are used again only if that runs no code and calls no server."""
    stage = split_stages(target.run.recipe)[-1] if target.run else Recipe()
    own = stage.rewards
    if not named and any(map(reaches_out, own.use)):
        flags = " ".join(f"--reward {shlex.quote(name)}" for name in own.use)
        raise InputError(cause="The run's own rewards are not run unasked.", fix=f"To use them, add: {flags}")
    settings = own if tuple(named) in ((), own.use) else Rewards(use=tuple(named), criteria=own.criteria)
    settings = with_fitting_reward(settings, list(map(row_of, groups)))
    (marker := Marker(settings, most_tokens or stage.sampling.max_new_tokens)).load()
    return marker


def evaluate_rewards(
    target: Target,
    groups: Sequence[Group],
    marker: Marker,
    caveats: list[Reason],
    progress: Progress,
    *,
    with_base: bool,
) -> EvaluationReport:
    def sit(model: Model, name: str) -> tuple[ScoreSummary, Sitting]:
        progress(f"Answering with the {name}")
        scores = answer_and_mark(
            model, target.prompting, groups, marker, {"global_step": 1, "max_steps": 1, "epoch": 1}
        )
        return scores.summary(), sit_rewarded(Examiner(model, target.prompting), scores)

    longest = max(len(group.prompt) for group in groups) + marker.most_tokens
    exam = set_reward_exam(groups, precedents_for(target.run), target.prompting, target.blueprint.vocabulary, marker)
    progress("Loading the model")
    warnings = target.speed_up(longest, with_base=False)
    (summary, tuned), start = sit(target.model, "model"), None
    report: EvaluationReport = {**summary, "data": "", "warnings": warnings}
    if with_base and target.has_base:
        with reference_of(target, longest) as model:
            report["base"], start = sit(model, "starting model")
    return {**report, **assess_reward(exam, start, tuned, caveats)}
