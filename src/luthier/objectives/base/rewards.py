"""A run's rewards, weighted and summed: built-in checks, a judge, and functions from the user's files."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, Self, cast

from luthier.data.samples import as_messages
from luthier.errors import InputError
from luthier.generation.completer import JUDGE_KEY, open_completer
from luthier.generation.episodes import Toolbox
from luthier.generation.jobs import Sampling
from luthier.generation.prompting import Prompting
from luthier.generation.rollouts import Answer, TrainerState, draw, play
from luthier.generation.user_code import Caller, UserCode, UserCodeFailed, failure_of
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.recipe.schema import REWARD_NAMES, Rewards, Teacher
from luthier.runs.results import ScoreSummary
from luthier.sequences.rows import Asked, Prompt
from luthier.tasks import choose_task
from luthier.tasks.json_fields import Fields, f1, fields_of
from luthier.tasks.number import boxed, result_of, same_result, stated_result
from luthier.tasks.task import MOSTLY, Answers

Check = Callable[[Answer, str | None], float | None]
FOR_PARSING = 0.05
GRADES = "12345"
CRITERIA = "A good reply is correct, does what the message asks, and says no more than it needs to."


def _unspaced(result: str) -> str:
    result = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", result)
    return "".join(result.split()).strip("$").replace("\\dfrac", "\\frac").replace("\\left", "").replace("\\right", "")


def _exact(answer: Answer, expected: str | None) -> float | None:
    if expected is None:
        return None
    wanted = stated_result(expected)
    said = boxed(answer.text) if wanted is None else stated_result(answer.text)
    if said is None and wanted is None:
        return float(answer.text.strip() == expected.strip())
    return float(_unspaced(answer.text if said is None else said) == _unspaced(expected if wanted is None else wanted))


def _number(answer: Answer, expected: str | None) -> float | None:
    return None if expected is None or result_of(expected) is None else float(same_result(answer.text, expected))


def _filled(fields: Fields) -> Fields:
    return frozenset((path, value) for path, value in fields if value not in ("None", "''", "[]", "{}"))


def _json(answer: Answer, expected: str | None) -> float:
    """The F1 over the fields that hold something. Parsing and empty fields are what a constant answer gets right."""
    found, wanted = fields_of(answer.text), fields_of(expected or "")
    if found is None or wanted is None:
        return float(found is not None)
    return FOR_PARSING + (1 - FOR_PARSING) * f1(_filled(found), _filled(wanted))


def check_named(given: str, most_tokens: int) -> Check:
    """A built-in reward. Each is from 0 to 1, or `None` for a row that gives it nothing to check against."""
    name, _, argument = given.partition(":")
    if name == "regex":
        return lambda answer, _: float(re.search(argument, answer.text, re.DOTALL) is not None)
    if name == "length":  # 1 up to the free tokens, falling evenly to 0 at the most.
        free = int(argument or 0)
        return lambda answer, _: min(1.0, max(0.0, 1 - (len(answer.tokens) - free) / max(1, most_tokens - free)))
    return {"exact": _exact, "number": _number, "json": _json}[name]


class Grader:
    """A judge's mean grade under its probabilities, which tells answers apart where its first choice would not."""

    def __init__(self, given: str, criteria: str | None) -> None:
        self.completer = open_completer(Teacher(name=given), JUDGE_KEY, "the judge")
        self.criteria = criteria or CRITERIA

    def _question(self, row: Asked, answer: str) -> str:
        turns = row.prompt if isinstance(row.prompt, list) else [{"role": "user", "content": row.prompt}]
        message = "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
        expected = f"<right_answer>\n{row.expected}\n</right_answer>\n\n" if row.expected else ""
        return (
            f"Grade the reply to the message. {self.criteria}\n\n<message>\n{message}\n</message>\n\n{expected}"
            f"<reply>\n{answer}\n</reply>\n\nAnswer with one digit from 1 (bad) to 5 (good), and nothing else."
        )

    def __call__(self, row: Asked, answers: Sequence[Answer]) -> list[float | None]:
        texts = list(dict.fromkeys(answer.text for answer in answers))
        chosen = self.completer.choose([self._question(row, text) for text in texts], GRADES, "a grade from 1 to 5")
        grades = [sum(at * share for at, share in enumerate(shares)) / (len(GRADES) - 1) for shares in chosen]
        return [grades[texts.index(answer.text)] for answer in answers]


NOT_COLUMNS = ("prompt", "completion")


class RewardValues(NamedTuple):
    rewards: list[float | None]
    logged: Mapping[str, Any] = {}
    """What the function gave to `log_metric` and `log_extra`."""


def _checked(found: RewardValues, answers: Sequence[Answer], caller: Caller) -> RewardValues:
    if len(found.rewards) != len(answers):
        raise failure_of(caller, f"it returned {len(found.rewards)} rewards for {len(answers)} completions")
    for reward, answer in zip(found.rewards, answers, strict=True):
        if reward is not None and not math.isfinite(reward):
            raise failure_of(caller, f"it returned {reward} for {answer.text!r:.60}; to leave one out, return None")
    return found


def _as_trl_gives_them(row: Asked, answers: Sequence[Answer]) -> dict[str, Any]:
    """The arguments of a user's reward function."""
    columns = {name: [value] * len(answers) for name, value in row.columns.items() if name not in NOT_COLUMNS}
    if episodes := [answer.episode for answer in answers if answer.episode]:
        prompts, completions = [as_messages(x.opening) for x in episodes], [x.messages() for x in episodes]
        return columns | {"prompts": prompts, "completions": completions, "completion_ids": [x.ids for x in episodes]}
    has_turns = bool(row.turns) or not isinstance(row.prompt, str)
    return columns | {
        "prompts": [list(row.turns) or row.prompt] * len(answers),
        "completions": [[{"role": "assistant", "content": x.text}] if has_turns else x.text for x in answers],
        "completion_ids": [answer.tokens for answer in answers],
    }


CHOICES = "exact, number, json, regex:PATTERN, length, judge:MODEL or FILE.py:FUNCTION"


class RewardedAnswer(NamedTuple):
    answer: Answer
    reward: float | None
    """`None` if no reward counts for it."""
    parts: dict[str, float | None]
    logged: dict[str, Any]

    @property
    def success(self) -> bool:
        """Whether its first reward is 1 or more. Any others are taken to be partial credit."""
        return (next(iter(self.parts.values())) or 0) >= 1

    def facts(self) -> dict[str, float]:
        """Of an episode. Their means are what a step and the verdict report."""
        if (episode := self.answer.episode) is None:
            return {}
        counts = {"calls": episode.calls, "failed_calls": episode.failed_calls, "turns": len(episode.replies)}
        endings = {name.replace(" ", "_"): episode.ending == name for name in ("out of turns", "out of room")}
        return {name: float(value) for name, value in ({"success": self.success} | counts | endings).items()}


def short_name(given: str) -> str:
    name = given.partition(":")[0]
    return name if name in (*REWARD_NAMES, "judge") else given.rpartition(":")[2]


def with_fitting_reward(settings: Rewards, prompts: Sequence[Prompt], toolbox: Toolbox | None = None) -> Rewards:
    """The settings, with a reward for the rows' answers if none is named. One that could score no row is refused."""
    expected = [prompt.asked.expected for prompt in prompts]
    if not settings.use and not (toolbox and toolbox.own_reward):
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
    facts = [each.facts() for each in rewarded]
    return figures | {name: fmean(each[name] for each in facts) for name in facts[0]}


@dataclass
class RewardScores(Scores):
    prompts: Sequence[Prompt] = ()
    answers: Sequence[RewardedAnswer] = ()

    def summary(self) -> ScoreSummary:
        """Its loss is minus the reward."""
        figures = reward_figures(self.answers)
        return cast(ScoreSummary, {"examples": len(self.answers), "loss": 0 - figures["reward"], **figures})


class RewardFunction:
    """The rewards, and the answers or episodes that they score. No function is loaded until it is needed."""

    def __init__(self, settings: Rewards, most_tokens: int, toolbox: Toolbox | None = None) -> None:
        self.settings, self.most_tokens, self.toolbox = settings, most_tokens, toolbox
        self.state = TrainerState(1, 1, 1)
        self._own = [toolbox.own_reward] if toolbox and toolbox.own_reward else []
        names = [*self._own, *map(short_name, settings.use)]
        self.names = [name + (f"_{at + 1}" if names.count(name) > 1 else "") for at, name in enumerate(names)]
        judges = [given for given in settings.use if given.startswith("judge:")]
        self.graders = {given: Grader(given.removeprefix("judge:"), settings.criteria) for given in judges}
        self._functions = [x for x in settings.use if x not in judges and x.partition(":")[0] not in REWARD_NAMES]

    @property
    def description(self) -> str:
        names = [given if given.startswith(short_name(given)) else short_name(given) for given in self.settings.use]
        weighted = [f"{weight:g} x {name}" for weight, name in zip(self.settings.weights, names, strict=False)]
        return " + ".join([*self._own, *(weighted or names)])

    @cached_property
    def _code(self) -> UserCode:
        """That of the tools, if there are any, since a reward may look into their environment."""
        code = self.toolbox.code if self.toolbox else UserCode()
        for given in self._functions:
            code.load("rewards.use", given, self.settings.seconds, "load_reward")
        return code

    def load(self) -> Self:
        if self._functions:
            _ = self._code
        return self

    def _values(self, given: str | None, row: Asked, answers: Sequence[Answer], caller: Caller) -> RewardValues:
        """Of one reward. `None` is the environment's."""
        episodes = [answer.episode.number for answer in answers if answer.episode]
        if given is None:
            return RewardValues(**self._code.ask(caller, "own_rewards", episodes=episodes))
        if given in self._functions:
            request = {"arguments": _as_trl_gives_them(row, answers), "state": self.state._asdict()}
            return RewardValues(**self._code.ask(caller, "reward", given=given, episodes=episodes, **request))
        if grader := self.graders.get(given):
            try:
                return RewardValues(grader(row, answers))
            except InputError as error:
                raise failure_of(caller, str(error)) from None
        return RewardValues([check_named(given, self.most_tokens)(answer, row.expected) for answer in answers])

    def score(self, row: Asked, answers: Sequence[Answer]) -> list[RewardedAnswer]:
        found = {}
        for name, given in zip(self.names, [*(None for _ in self._own), *self.settings.use], strict=True):
            caller = Caller(row.place, f"the reward {name}", self.settings.seconds, "rewards.seconds")
            found[name] = _checked(self._values(given, row, answers, caller), answers, caller)
        weights, rewarded = (1.0,) * len(self._own) + (self.settings.weights or (1.0,) * len(self.settings.use)), []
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
        has_environment = self.toolbox and self.toolbox.settings.environment
        if has_environment or {"exact", "number", "json"}.isdisjoint(self.settings.use):
            return []
        return [self.score(each.asked, [Answer(text, tokens, ended=True)])[0].reward for each in prompts]

    def rewarded(
        self, model: Model, prompting: Prompting, prompts: Sequence[Prompt], sampling: Sampling, count: int
    ) -> list[list[RewardedAnswer]]:
        """Draw `count` answers or episodes for each prompt, and score them."""

        def score(at: int, answers: list[Answer]) -> list[RewardedAnswer]:
            return self.score(prompts[at].asked, answers)

        if self.toolbox:
            return play(model, prompting, prompts, sampling, count, score, self.toolbox)
        return draw(model, prompting, [each.prompt for each in prompts], sampling, count, score)

    def score_greedy_answers(self, model: Model, prompting: Prompting, prompts: Sequence[Prompt]) -> RewardScores:
        found = [only for (only,) in self.rewarded(model, prompting, prompts, Sampling(self.most_tokens), 1)]
        if all(each.reward is None for each in found):
            raise UserCodeFailed(
                f"{prompts[0].asked.place}: the rewards are None for this and every other held-out row."
            )
        return RewardScores({}, prompts=prompts, answers=found)
