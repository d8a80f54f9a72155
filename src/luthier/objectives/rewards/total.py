"""All of a run's rewards, weighted and summed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, Self, cast

from luthier.errors import InputError, RunError
from luthier.generation.jobs import Sampling
from luthier.generation.prompting import Prompting
from luthier.generation.rollouts import Answer, TrainerState, draw
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.objectives.rewards.built_in import Grader, check_named
from luthier.objectives.rewards.functions import Function, FunctionFailed, RewardValues
from luthier.recipe.schema import REWARD_NAMES, Rewards
from luthier.runs.results import ScoreSummary
from luthier.sequences.rows import Asked, Prompt
from luthier.tasks import choose_task
from luthier.tasks.task import MOSTLY, Answers

OneReward = Callable[[Asked, Sequence[Answer], Mapping[str, Any]], RewardValues]
CHOICES = "exact, number, json, regex:PATTERN, length, judge:MODEL or FILE.py:FUNCTION"


class RewardFailed(RunError):
    """The weights are as sound as they were, so the run saves them and can be resumed."""


class RewardedAnswer(NamedTuple):
    answer: Answer
    reward: float | None
    """`None` if no reward counts for it."""
    parts: dict[str, float | None]
    logged: dict[str, Any]


def short_name(given: str) -> str:
    name = given.partition(":")[0]
    return name if name in (*REWARD_NAMES, "judge") else given.rpartition(":")[2]


def describe(settings: Rewards) -> str:
    names = [given if given.startswith(short_name(given)) else short_name(given) for given in settings.use]
    weighted = [f"{weight:g} x {name}" for weight, name in zip(settings.weights, names, strict=False)]
    return " + ".join(weighted or names)


def with_fitting_reward(settings: Rewards, prompts: Sequence[Prompt]) -> Rewards:
    """The settings, with a reward for the rows' answers if none is named. One that could score no row is refused."""
    expected = [prompt.asked.expected for prompt in prompts]
    if not settings.use:
        answers = Answers(Counter(each.strip() for each in expected if each))
        name = choose_task(answers).reward if answers.counts.total() >= MOSTLY * len(expected) else None
        if name is None:
            cause = "The rows have no short answers to check against, so a reward has to be named."
            raise InputError(cause=cause, fix=f"Add --reward with {CHOICES}.", key="rewards.use")
        return settings.replace(use=(name,))
    for name in settings.use:
        if name in ("exact", "number") and all(check_named(name, 0)(Answer("", [], True), x) is None for x in expected):
            cause = f"no row has an expected {'number' if name == 'number' else 'answer'} to check against."
            raise InputError(f"--reward {name}", cause, "Name its column with --answer.", key="rewards.use")
    return settings


def reward_figures(rewarded: Sequence[RewardedAnswer]) -> dict[str, float]:
    """The mean reward and length, and each reward's own mean if there are several."""
    rewards = [each.reward for each in rewarded if each.reward is not None]
    figures = {"reward": fmean(rewards or [0]), "answer_tokens": fmean(len(each.answer.tokens) for each in rewarded)}
    for name in rewarded[0].parts if len(rewarded[0].parts) > 1 else ():
        if parts := [part for each in rewarded if (part := each.parts[name]) is not None]:
            figures[f"reward_of_{name}"] = fmean(parts)
    return figures


@dataclass
class RewardScores(Scores):
    prompts: Sequence[Prompt] = ()
    answers: Sequence[RewardedAnswer] = ()

    def summary(self) -> ScoreSummary:
        """Its loss is minus the reward."""
        figures = reward_figures(self.answers)
        return cast(ScoreSummary, {"examples": len(self.answers), "loss": 0 - figures["reward"], **figures})


class RewardFunction:
    """Nothing is loaded or run until the first answer is scored, or `load` is called."""

    def __init__(self, settings: Rewards, most_tokens: int) -> None:
        self.settings, self.most_tokens = settings, most_tokens
        self.state = TrainerState(1, 1, 1)
        names = list(map(short_name, settings.use))
        self.names = [name + (f"_{at + 1}" if names.count(name) > 1 else "") for at, name in enumerate(names)]
        self.graders = {
            given: Grader(given.removeprefix("judge:"), settings.criteria)
            for given in settings.use
            if given.startswith("judge:")
        }

    def _reward(self, given: str) -> OneReward:
        if grader := self.graders.get(given):
            return lambda row, answers, _: RewardValues(grader(row, answers))
        if given.partition(":")[0] not in REWARD_NAMES:
            return Function(given, self.settings.seconds)
        check = check_named(given, self.most_tokens)
        return lambda row, answers, _: RewardValues([check(answer, row.expected) for answer in answers])

    @cached_property
    def _rewards(self) -> list[OneReward]:
        return list(map(self._reward, self.settings.use))

    def load(self) -> Self:
        _ = self._rewards
        return self

    def score(self, row: Asked, answers: Sequence[Answer]) -> list[RewardedAnswer]:
        found = {}
        for name, reward in zip(self.names, self._rewards, strict=True):
            try:
                found[name] = reward(row, answers, self.state._asdict())
            except (FunctionFailed, InputError) as error:
                raise RewardFailed(f"{row.place}: the reward {name} failed ({str(error).rstrip('.')}).") from None
        weights, rewarded = self.settings.weights or (1.0,) * len(found), []
        for at, answer in enumerate(answers):
            parts = {name: each.rewards[at] for name, each in found.items()}
            terms = [weight * part for weight, part in zip(weights, parts.values(), strict=True) if part is not None]
            logged = {
                key: value[at] if isinstance(value, list) and len(value) == len(answers) else value
                for each in found.values()
                for key, value in each.logged.items()
            }
            rewarded.append(RewardedAnswer(answer, sum(terms) if terms else None, parts, logged))
        return rewarded

    def of_constant(self, prompts: Sequence[Prompt], text: str, tokens: list[int]) -> list[float | None]:
        """What one answer earns on every prompt. Nothing, unless the rewards go by the expected answers."""
        if {"exact", "number", "json"}.isdisjoint(self.settings.use):
            return []
        return [self.score(each.asked, [Answer(text, tokens, ended=True)])[0].reward for each in prompts]

    def score_greedy_answers(self, model: Model, prompting: Prompting, prompts: Sequence[Prompt]) -> RewardScores:
        def score(at: int, answers: list[Answer]) -> RewardedAnswer:
            return self.score(prompts[at].asked, answers)[0]

        found = draw(model, prompting, [each.prompt for each in prompts], Sampling(self.most_tokens), 1, score)
        if all(each.reward is None for each in found):
            raise RewardFailed(f"{prompts[0].asked.place}: the rewards are None for this and every other held-out row.")
        return RewardScores({}, prompts=prompts, answers=found)
