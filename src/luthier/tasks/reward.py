"""Prompts that a reward function judges. The score is the mean reward of the model's greedy answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from luthier.tasks.preference import answer_characters
from luthier.tasks.scores import Metric, RowScores
from luthier.tasks.task import Answers, EvalSet, Outputs, Reason, Task


@dataclass(frozen=True)
class Reward(Task):
    kind = "reward"
    title = "rewards"
    rank = 100
    metrics = (Metric("reward", "Reward", is_share=False),)
    form = "prompts"
    has_long_rows = True
    loss_counts = "never"

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        return not answers.are_episodes

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        return None if cls.fits(answers) else "episodes are those with --tool or --environment, and no others."

    def scores(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> RowScores:
        return metric.of((each.key for each in eval_set.questions), outputs.rewards)

    def baselines(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> dict[str, RowScores]:
        if not any(each is not None for each in outputs.constant_rewards):
            return {}
        return {"majority": self.scores(eval_set, replace(outputs, rewards=outputs.constant_rewards), metric)}

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        return {"unrewarded": after.rewards.count(None), **(answer_characters(before, after) if before else {})}

    def findings(self, eval_set: EvalSet, details: dict[str, Any]) -> Iterator[Reason]:
        if count := details["unrewarded"]:
            yield Reason("unrewarded", f"{count:,} of {len(eval_set.questions):,} rows got no reward, and are left out")


TASK = Reward
