"""One answer in the making, sampled or searched among labels: what the model is to read, and what comes of it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch

from luthier.data.pictures import pictures_of
from luthier.generation.constraints import Allowed, Constraint, ConstraintError
from luthier.generation.prompting import Tokens

Decode = Callable[[list[int]], str]
Finish = Literal["stop", "length", "cancelled", "failed"]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int | Sequence[int] | None = None
    """Of the job's own random stream, so that its answer does not depend on its neighbours."""
    stop_tokens: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_k: int = 0
    min_p: float = 0.0
    """For these two, 0 is no limit."""

    @property
    def changes_scores(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias)


class SampledToken(NamedTuple):
    token: int
    log_prob: float
    """The model's own: at temperature 1, before any constraint or penalty."""
    alternatives: Sequence[tuple[int, float]] = ()


class Scored(NamedTuple):
    """What a job is told of one position."""

    chosen: SampledToken
    """The likeliest token, or the one that a sampled job has drawn."""
    asked: Sequence[float]
    """The log-probabilities of the tokens that the job asked about."""


class Job:
    def __init__(self, prompt: Sequence[int], sampling: Sampling, decode: Decode) -> None:
        self.prompt, self.sampling, self.decode = list(prompt), sampling, decode
        self.pictures = pictures_of(self.prompt)
        """One that came with a request lasts as long as this does."""
        self.drawn: list[SampledToken] = []
        """The answer so far, with its stop token if it has reached one."""
        self.finish: Finish | None = None
        self.problem = ""
        self.breaks_constraint = False
        """Its problem is that the grammar cannot be followed, and not one of the model."""
        self.on_update: Callable[[Job], None] | None = None
        """Called by the engine whenever the answer has grown or ended."""
        self.keeps_cache = False
        """Whether its row stays in the batch when it has finished, for a job that goes on from it."""
        self.context = list(prompt)
        """What the model is to read next."""
        self.wanted, self.kept = 1, len(prompt)
        """The last `wanted` positions of the context are to be scored. Its first `kept` tokens are as they were."""

    @property
    def tokens(self) -> list[int]:
        return [each.token for each in self.drawn]

    @property
    def most_new_tokens(self) -> int:
        """How far the context can grow past the prompt."""
        return self.sampling.max_new_tokens

    @property
    def log_prob(self) -> float:
        return sum(each.log_prob for each in self.drawn)

    def _before_stop_string(self) -> tuple[str, bool]:
        tokens = self.tokens
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.sampling.stop_tokens else tokens)
        starts = [at for stop in self.sampling.stop_strings if (at := text.find(stop)) >= 0]
        return text[: min(starts, default=None)], bool(starts)

    @property
    def text(self) -> str:
        """The answer. Until it ends, half a character and what may become a stop string are held back."""
        is_final, (text, _) = self.finish is not None, self._before_stop_string()
        if is_final:
            return text
        text = text.rstrip("\ufffd")
        beginnings = (stop[:size] for stop in self.sampling.stop_strings for size in range(1, len(stop)))
        return text[: len(text) - max((len(each) for each in beginnings if text.endswith(each)), default=0)]

    def fail(self, problem: str) -> None:
        self.finish, self.problem = "failed", problem

    def cancel(self) -> None:
        """Safe from any thread. The job leaves the batch at the next step."""
        self.finish = self.finish or "cancelled"

    def asked_tokens(self) -> Sequence[Sequence[int]]:
        """For each wanted position, the tokens whose log-probabilities it needs."""
        return [()] * self.wanted

    def take(self, scored: Sequence[Scored]) -> None:
        """Go on from the wanted positions."""
        raise NotImplementedError


class SampledJob(Job):
    def __init__(
        self, prompt: Sequence[int], sampling: Sampling, decode: Decode = str, constraint: Constraint | None = None
    ) -> None:
        super().__init__(prompt, sampling, decode)
        self.constraint = constraint
        if sampling.temperature:  # Without a seed of its own, it follows `torch.manual_seed`.
            seed = int(torch.randint(2**62, ())) if sampling.seed is None else sampling.seed
            self.random = np.random.default_rng(seed)

    def score_changes(self) -> dict[int, float]:
        """What its bias and penalties add to each token's log-probability."""
        sampling, changes = self.sampling, dict(self.sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(self.tokens).items():
                changes[token] = changes.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        return changes

    def give_up_on(self, error: ConstraintError) -> None:
        self.breaks_constraint = True
        self.fail(str(error))

    def take(self, scored: Sequence[Scored]) -> None:
        token = scored[0].chosen.token
        try:
            if self.constraint:
                self.constraint.advance(token)
        except ConstraintError as error:
            self.give_up_on(error)
            return
        self.drawn.append(scored[0].chosen)
        self.context.append(token)
        self.kept = len(self.context)
        if token in self.sampling.stop_tokens or (self.sampling.stop_strings and self._before_stop_string()[1]):
            self.finish = "stop"
        elif len(self.drawn) >= self.sampling.max_new_tokens:
            self.finish = "length"


class LabelTree:
    def __init__(self, labels: Sequence[Tokens]) -> None:
        self.longest = max(map(len, labels))
        self.children: dict[Tokens, list[int]] = {}
        """The tokens that can follow each beginning of a label. A whole label has no entry."""
        for start in dict.fromkeys(label[:end] for label in labels for end in range(1, len(label) + 1)):
            self.children.setdefault(start[:-1], []).append(start[-1])


class InLabelTree:
    """The constraint for drawing a label token by token, as sampling at a temperature does."""

    def __init__(self, tree: LabelTree) -> None:
        self.tree = tree
        self.path: Tokens = ()

    def allows(self, token: int) -> bool:
        return token in self.tree.children[self.path]

    def allowed(self, size: int) -> Allowed:
        allowed = np.zeros(size, bool)
        allowed[self.tree.children[self.path]] = True
        return allowed

    def advance(self, token: int) -> None:
        self.path += (token,)


LIKELY_LOSS = 0.5
"""In log-probability, at a token that must follow. Reading further ahead saves passes, and may waste tokens."""


class LabelSearch(Job):
    """Finds the most probable label by branch and bound, which mostly reads no more tokens than greedy decoding.

    A beginning is at least as probable as any label that it leads to, so one that is behind the best label so far is
    dropped. The search is depth first, since the cache holds one path, and no token is then read twice.
    """

    def __init__(self, prompt: Sequence[int], sampling: Sampling, decode: Decode, tree: LabelTree) -> None:
        super().__init__(prompt, sampling, decode)
        self.tree = tree
        self._open: list[tuple[float, Tokens]] = []
        """Beginnings with their log-probabilities. The next to follow is last."""
        self._best: tuple[float, Tokens] = -math.inf, ()
        self._steps: dict[Tokens, SampledToken] = {}
        """The last token of each path that has been scored."""
        self._read((), math.inf)

    @property
    def most_new_tokens(self) -> int:
        return self.tree.longest

    def _read(self, path: Tokens, lead: float) -> None:
        """Ask for the scores after `path`, and after as many tokens that must follow as its lead is likely to last."""
        self.kept = len(self.prompt) + max(0, len(path) - 1)
        self.wanted, children = 1, self.tree.children
        while lead > self.wanted * LIKELY_LOSS and len(children[path]) == 1 and (*path, *children[path]) in children:
            path, self.wanted = (*path, *children[path]), self.wanted + 1
        self.context = [*self.prompt, *path]

    def _along(self, path: Tokens) -> list[SampledToken]:
        return [self._steps[path[:end]] for end in range(1, len(path) + 1)]

    def _wanted_paths(self) -> list[Tokens]:
        path = tuple(self.context[len(self.prompt) :])
        return [path[:depth] for depth in range(len(path) + 1 - self.wanted, len(path) + 1)]

    def asked_tokens(self) -> Sequence[Sequence[int]]:
        return [self.tree.children[path] for path in self._wanted_paths()]

    def take(self, scored: Sequence[Scored]) -> None:
        for path, (chosen, log_probs) in zip(self._wanted_paths(), scored, strict=True):
            for token, log_prob in zip(self.tree.children[path], log_probs, strict=True):
                self._steps[*path, token] = SampledToken(token, log_prob, chosen.alternatives)
        so_far = sum(step.log_prob for step in self._along(path))
        longer = [(*path, token) for token in self.tree.children[path]]
        self._open += sorted((so_far + self._steps[each].log_prob, each) for each in longer)
        while self._open:
            log_prob, path = self._open.pop()
            if self._best[1] and log_prob <= self._best[0]:
                continue
            if path in self.tree.children:
                self._read(path, log_prob - self._best[0])
                return
            self._best = log_prob, path
        self.drawn = self._along(self._best[1])[: self.sampling.max_new_tokens]
        self.finish = "stop" if len(self._best[1]) <= self.sampling.max_new_tokens else "length"


class Continuation(NamedTuple):
    """One way for an answer to go on."""

    names: tuple[int, ...]
    """The numbers of the labels or tags that it will have said."""
    tokens: Tokens
    """Those that are still to come."""
    is_last: bool = True


UNLIKELY, MOST_SEARCHED_TOKENS = math.log(1e-3), 64


class ProbabilitySearch(Job):
    """Finds each label's or tag's probability, by following every beginning of an answer that is not unlikely.

    The probability of one that is not followed is shared evenly among the ways in which it could go on.
    """

    def __init__(
        self, prompt: Sequence[int], firsts: Sequence[Continuation], laters: Sequence[Tokens], stop: int, count: int
    ) -> None:
        """`laters` has each tag's tokens after another tag, and is empty for labels. `count` is their number."""
        super().__init__(prompt, Sampling(MOST_SEARCHED_TOKENS), str)
        self._laters, self._stop, self._masses, self._total = laters, stop, np.zeros(count), 0.0
        self._open: list[tuple[float, Tokens, Sequence[Continuation]]] = [(0.0, (), firsts)]

    @property
    def probabilities(self) -> list[float]:
        return list((self._masses / (self._total or 1)).tolist())

    def _after_a_token(self, way: Continuation) -> list[Continuation]:
        if len(way.tokens) > 1 or way.is_last:
            return [way._replace(tokens=way.tokens[1:])]
        later = list(enumerate(self._laters))[way.names[-1] + 1 :]  # Tags are trained in their order.
        return [Continuation(way.names, (self._stop,)), *(Continuation((*way.names, at), x, False) for at, x in later)]

    def asked_tokens(self) -> Sequence[Sequence[int]]:
        return [list(dict.fromkeys(way.tokens[0] for way in self._open[-1][2]))]

    def take(self, scored: Sequence[Scored]) -> None:
        so_far, path, ways = self._open.pop()
        by_token: dict[int, list[Continuation]] = {}
        for way in ways:
            by_token.setdefault(way.tokens[0], []).append(way)
        for (token, group), log_prob in zip(by_token.items(), scored[0].asked, strict=True):
            is_open = any(len(way.tokens) > 1 or not way.is_last for way in group)
            if is_open and so_far + log_prob > UNLIKELY and len(path) + 1 < MOST_SEARCHED_TOKENS:
                following = [each for way in group for each in self._after_a_token(way) if each.tokens]
                self._open.append((so_far + log_prob, (*path, token), following))
                continue
            self._total += (mass := math.exp(so_far + log_prob))
            np.add.at(self._masses, [name for way in group for name in way.names], mass / len(group))
        if self._open:
            self.context = [*self.prompt, *self._open[-1][1]]
            self.kept = len(self.context) - 1
        else:
            self.finish = "stop"
