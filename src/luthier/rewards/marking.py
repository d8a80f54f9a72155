"""All of a run's rewards, weighted and summed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from luthier.errors import InputError, RunError
from luthier.recipe.schema import REWARD_NAMES, Rewards
from luthier.rewards.checks import Answer, can_check, check_named, fitting_check
from luthier.rewards.functions import Function, FunctionFailed, Marks
from luthier.rewards.grader import Grader
from luthier.sequences.group import Asked

Reward = Callable[[Asked, Sequence[Answer], Mapping[str, Any]], Marks]
CHOICES = "exact, number, json, regex:PATTERN, length, judge:MODEL or FILE.py:FUNCTION"


class RewardFailed(RunError):
    """The weights are as sound as they were, so the run saves them and can be resumed."""


class Marked(NamedTuple):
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


def with_fitting_reward(settings: Rewards, rows: Sequence[Asked]) -> Rewards:
    """The settings, with a reward for the rows' answers if none is named. One that could score no row is refused."""
    expected = [row.expected for row in rows]
    if not settings.use:
        if (name := fitting_check(expected)) is None:
            cause = "The rows have no short answers to check against, so a reward has to be named."
            raise InputError(cause=cause, fix=f"Add --reward with {CHOICES}.", key="rewards.use")
        return settings.replace(use=(name,))
    for name in settings.use:
        if not can_check(name, expected):
            cause = f"no row has an expected {'number' if name == 'number' else 'answer'} to check against."
            raise InputError(f"--reward {name}", cause, "Name its column with --answer.", key="rewards.use")
    return settings


class Marker:
    """Nothing is loaded or run until the first answer is marked, or `load` is called."""

    def __init__(self, settings: Rewards, most_tokens: int) -> None:
        self.settings, self.most_tokens = settings, most_tokens
        names = list(map(short_name, settings.use))
        self.names = [name + (f"_{at + 1}" if names.count(name) > 1 else "") for at, name in enumerate(names)]
        self.graders = {
            given: Grader(given.removeprefix("judge:"), settings.criteria)
            for given in settings.use
            if given.startswith("judge:")
        }

    def _reward(self, given: str) -> Reward:
        if grader := self.graders.get(given):
            return lambda row, answers, _: Marks(grader(row, answers))
        if given.partition(":")[0] not in REWARD_NAMES:
            return Function(given, self.settings.seconds)
        check = check_named(given, self.most_tokens)
        return lambda row, answers, _: Marks([check(answer, row.expected) for answer in answers])

    @cached_property
    def _rewards(self) -> list[Reward]:
        return list(map(self._reward, self.settings.use))

    def load(self) -> None:
        _ = self._rewards

    def mark(self, row: Asked, answers: Sequence[Answer], state: Mapping[str, Any]) -> list[Marked]:
        """`state` is what a function sees as `trainer_state`."""
        marks = {}
        for name, reward in zip(self.names, self._rewards, strict=True):
            try:
                marks[name] = reward(row, answers, state)
            except (FunctionFailed, InputError) as error:
                raise RewardFailed(f"{row.place}: the reward {name} failed ({str(error).rstrip('.')}).") from None
        weights, marked = self.settings.weights or (1.0,) * len(marks), []
        for at, answer in enumerate(answers):
            parts = {name: each.rewards[at] for name, each in marks.items()}
            terms = [weight * part for weight, part in zip(weights, parts.values(), strict=True) if part is not None]
            logged = {
                key: value[at] if isinstance(value, list) and len(value) == len(answers) else value
                for each in marks.values()
                for key, value in each.logged.items()
            }
            marked.append(Marked(answer, sum(terms) if terms else None, parts, logged))
        return marked
