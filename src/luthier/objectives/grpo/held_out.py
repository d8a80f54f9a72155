"""The rewards of a model's greedy answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

from luthier.generation.jobs import Sampling
from luthier.generation.prompting import Prompting
from luthier.model.root import Model
from luthier.objectives.drawing import draw
from luthier.objectives.scoring import Scores
from luthier.rewards.checks import Answer
from luthier.rewards.marking import Marked, Marker, RewardFailed
from luthier.runs.results import ScoreSummary
from luthier.sequences.group import Asked, Group


def row_of(group: Group) -> Asked:
    assert group.asked is not None, "these rows were read as prompts"
    return group.asked


def reward_figures(marked: Sequence[Marked]) -> dict[str, float]:
    """The mean reward and length, and each reward's own mean if there are several."""
    rewards = [each.reward for each in marked if each.reward is not None]
    figures = {"reward": fmean(rewards or [0]), "answer_tokens": fmean(len(each.answer.tokens) for each in marked)}
    for name in marked[0].parts if len(marked[0].parts) > 1 else ():
        if parts := [part for each in marked if (part := each.parts[name]) is not None]:
            figures[f"reward_of_{name}"] = fmean(parts)
    return figures


@dataclass
class Rewarded(Scores):
    marked: Sequence[Marked] = ()

    def summary(self) -> ScoreSummary:
        """Its loss, which picks the best step, is minus the reward."""
        figures = reward_figures(self.marked)
        return cast(ScoreSummary, {"examples": len(self.marked), "loss": 0 - figures["reward"], **figures})


def answer_and_mark(
    model: Model, prompting: Prompting, groups: Sequence[Group], marker: Marker, state: Mapping[str, Any]
) -> Rewarded:
    def mark(at: int, answers: list[Answer]) -> Marked:
        return marker.mark(row_of(groups[at]), answers, state)[0]

    marked = draw(model, prompting, [group.prompt for group in groups], Sampling(marker.most_tokens), 1, mark)
    if all(each.reward is None for each in marked):
        raise RewardFailed(f"{row_of(groups[0]).place}: the rewards are None for this and every other held-out row.")
    return Rewarded({}, marked=marked)
