"""The model uses tools to get a job done. The score is the mean reward of its greedy episodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from luthier.tasks.reward import Reward
from luthier.tasks.scores import wilson_interval
from luthier.tasks.task import Answers, EvalSet, Outputs, Reason

LIMITS = {
    "out_of_turns": ("still called a tool in their last reply", "If the job takes more, raise --max-turns."),
    "out_of_room": ("grew past the length limit", "Let the tools return less, or raise --max-length."),
}


def _mean(outputs: Outputs | None, name: str) -> float | None:
    return fmean(each[name] for each in outputs.episodes) if outputs and outputs.episodes else None


@dataclass(frozen=True)
class Episodes(Reward):
    kind = "episodes"
    title = "episodes with tools"
    rank = 101
    shows_damage = False  # One call after another, and "Done." at the end, may be just what the job needs.

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        return answers.are_episodes

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        changes = {name: [_mean(before, name), _mean(after, name)] for name in ("success", "calls", "turns")}
        counts = {name: round(sum(each[name] for each in after.episodes)) for name in (*LIMITS, "failed_calls")}
        interval = wilson_interval(sum(each["success"] for each in after.episodes), len(after.episodes))
        return {"unrewarded": after.rewards.count(None), **changes, "success_interval": interval, **counts}

    def findings(self, eval_set: EvalSet, details: dict[str, Any]) -> Iterator[Reason]:
        yield from super().findings(eval_set, details)
        episodes = len(eval_set.questions)
        if not (calls := round(details["calls"][1] * episodes)):
            yield Reason("no_calls", "It never calls a tool", "Train it on demonstrations of the calls first.")
        elif 10 * details["failed_calls"] >= calls:
            yield Reason("failed_calls", f"{details['failed_calls']:,} of its {calls:,} calls raised an error")
        for name, (finding, advice) in LIMITS.items():
            if details[name]:
                yield Reason(name, f"{details[name]:,} of {episodes:,} episodes {finding}", advice)


TASK = Episodes
