"""One answer in the making, sampled or searched among labels: what the model is to read, and what comes of it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from luthier.generation.constraints import Constraint, ConstraintError
from luthier.generation.prompting import Tokens
from luthier.kernels.batch import to_device
from luthier.kernels.chunked_head import log_softmax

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


class Job:
    def __init__(self, prompt: Sequence[int], sampling: Sampling, decode: Decode) -> None:
        self.prompt, self.sampling, self.decode = list(prompt), sampling, decode
        self.drawn: list[SampledToken] = []
        """The answer so far, with its stop token if it has reached one."""
        self.finish: Finish | None = None
        self.problem = ""
        self.breaks_constraint = False
        """Its problem is that the grammar cannot be followed, and not one of the model."""
        self.on_update: Callable[[Job], None] | None = None
        """Called by the engine whenever the answer has grown or ended."""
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

    def alternatives(self, log_probs: Tensor) -> list[tuple[int, float]]:
        if not self.sampling.alternatives:
            return []
        values, tokens = log_probs.topk(min(self.sampling.alternatives, len(log_probs)))
        return list(zip(tokens.tolist(), values.tolist(), strict=True))

    def fail(self, problem: str) -> None:
        self.finish, self.problem = "failed", problem

    def cancel(self) -> None:
        """Safe from any thread. The job leaves the batch at the next step."""
        self.finish = self.finish or "cancelled"

    def take(self, log_probs: Tensor, likeliest: Sequence[int]) -> None:
        """Go on from the scores of the wanted positions, [wanted, vocabulary], and the top token of each."""
        raise NotImplementedError


LIKELIEST_SORTED_FIRST = 256
"""They mostly hold the nucleus, and sorting a whole vocabulary takes longer than a small model's token."""


def _nucleus(probs: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The probabilities and ids of the fewest tokens that together reach `top_p`."""
    top, tokens = probs.topk(min(LIKELIEST_SORTED_FIRST, len(probs)))
    if top.sum() < top_p:
        top, tokens = probs.sort(descending=True)
    count = int((top.cumsum(0) < top_p).sum()) + 1
    return top[:count], tokens[:count]


class SampledJob(Job):
    def __init__(
        self, prompt: Sequence[int], sampling: Sampling, decode: Decode = str, constraint: Constraint | None = None
    ) -> None:
        super().__init__(prompt, sampling, decode)
        self.constraint = constraint
        if sampling.temperature:  # Without a seed of its own, it follows `torch.manual_seed`.
            seed = int(torch.randint(2**62, ())) if sampling.seed is None else sampling.seed
            self.random = np.random.default_rng(seed)

    def _changed(self, log_probs: Tensor) -> Tensor:
        sampling, changes = self.sampling, dict(self.sampling.logit_bias)
        for token, count in Counter(self.tokens).items():
            changes[token] = changes.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        tokens = torch.tensor(list(changes), dtype=torch.long, device=log_probs.device)
        return log_probs.index_add(0, tokens, log_probs.new_tensor(list(changes.values())))

    def _draw(self, scores: Tensor) -> int:
        if not self.sampling.temperature:
            return int(scores.argmax())
        probs, tokens = ((scores - scores.max()) / max(self.sampling.temperature, 1e-30)).softmax(-1), None
        if 0 < self.sampling.top_k < len(probs):
            probs = probs * (probs >= probs.topk(self.sampling.top_k).values[-1])
            probs /= probs.sum()
        if self.sampling.top_p < 1:
            probs, tokens = _nucleus(probs, self.sampling.top_p)
        if self.sampling.min_p:
            probs = probs * (probs >= self.sampling.min_p * probs.max())
        totals = probs.cpu().double().cumsum(0)
        index = int(torch.searchsorted(totals, totals[-1] * self.random.random(), right=True))
        return index if tokens is None else int(tokens[index])

    def _choose(self, log_probs: Tensor, likeliest: int) -> int:
        sampling, constraint = self.sampling, self.constraint
        is_greedy = not (sampling.temperature or sampling.changes_scores)
        if is_greedy and (constraint is None or constraint.allows(likeliest)):
            return likeliest
        scores = self._changed(log_probs) if sampling.changes_scores else log_probs
        if constraint:
            scores = scores.masked_fill(~constraint.allowed(len(scores)).to(scores.device), -torch.inf)
        return self._draw(scores)

    def take(self, log_probs: Tensor, likeliest: Sequence[int]) -> None:
        try:
            token = self._choose(log_probs[0], likeliest[0])
            if self.constraint:
                self.constraint.advance(token)
        except ConstraintError as error:
            self.breaks_constraint = True
            self.fail(str(error))
            return
        self.append(SampledToken(token, float(log_probs[0, token]), self.alternatives(log_probs[0])))

    @property
    def is_free(self) -> bool:
        """Whether its next token follows from the scores and its sampling alone."""
        return not (self.constraint or self.sampling.changes_scores or self.sampling.alternatives)

    def append(self, drawn: SampledToken) -> None:
        token = drawn.token
        self.drawn.append(drawn)
        self.context.append(token)
        self.kept = len(self.context)
        if token in self.sampling.stop_tokens or (self.sampling.stop_strings and self._before_stop_string()[1]):
            self.finish = "stop"
        elif len(self.drawn) >= self.sampling.max_new_tokens:
            self.finish = "length"


DRAWS_TOGETHER_ON = ("cuda", "mps")
"""There, each value that is read back makes the host wait. A CPU is better off not sorting whole vocabularies."""


def _drawn_together(jobs: Sequence[SampledJob], log_probs: Tensor) -> Tensor:
    """A token for each job, as it would draw one itself, without reading anything back."""
    settings = []
    for job in jobs:
        own = job.sampling
        reach = own.top_p if own.top_p < 1 else 2  # A sum can round to more than 1.
        settings.append((max(own.temperature, 1e-30), reach, own.min_p, own.top_k, job.random.random()))
    temperature, top_p, min_p, top_k, chance = to_device(np.array(settings, np.float32), log_probs.device).T[..., None]
    scores, tokens = log_probs.sort(descending=True, stable=True)
    probs = ((scores - scores[:, :1]) / temperature).softmax(-1)
    probs *= probs >= probs.gather(1, (top_k.long().clamp_max(probs.shape[1]) - 1) % probs.shape[1])
    probs /= probs.sum(-1, keepdim=True)
    is_kept = (probs.cumsum(-1) - probs < top_p.clamp_min(1e-30)) & (probs >= min_p * probs[:, :1])
    totals = (probs * is_kept).cumsum(-1)
    return tokens.gather(1, (totals < totals[:, -1:] * chance).sum(-1, keepdim=True))[:, 0]


def hand_out(jobs: Sequence[Job], logits: Tensor, *, is_native: bool = False) -> None:
    """Give each job its positions' scores. One whose scores are not finite fails, and costs no other."""
    log_probs, tokens = log_softmax(logits, is_native=is_native)
    places = dict(zip(accumulate((job.wanted for job in jobs), initial=0), jobs, strict=False))
    draws = logits.device.type in DRAWS_TOGETHER_ON
    free = {
        at: job
        for at, job in places.items()
        if isinstance(job, SampledJob) and job.is_free and not job.finish and (draws or not job.sampling.temperature)
    }
    if sampled := {at: job for at, job in free.items() if job.sampling.temperature}:
        rows = to_device(np.array(list(sampled), np.int64), logits.device)
        tokens[rows] = _drawn_together(list(sampled.values()), log_probs[rows])
    values, chosen = log_probs.gather(1, tokens[:, None]).flatten().tolist(), tokens.tolist()
    for at, job in places.items():
        own, length = slice(at, at + job.wanted), len(job.drawn)
        if job.finish:
            continue
        if not all(value <= 0 for value in values[own]):
            job.fail("the model's scores are not finite; try --precision fp32")
        elif at in free:
            free[at].append(SampledToken(chosen[at], values[at], []))
        else:
            job.take(log_probs[own], chosen[own])
        if job.on_update and (job.finish or len(job.drawn) > length):
            job.on_update(job)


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

    def allowed(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.bool).index_fill_(0, torch.tensor(self.tree.children[self.path]), True)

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

    def take(self, log_probs: Tensor, likeliest: Sequence[int]) -> None:
        path = tuple(self.context[len(self.prompt) :])
        for depth, scores in enumerate(log_probs, len(path) + 1 - self.wanted):
            children, alternatives = self.tree.children[path[:depth]], self.alternatives(scores)
            for token, log_prob in zip(children, scores[children].tolist(), strict=True):
                self._steps[*path[:depth], token] = SampledToken(token, log_prob, alternatives)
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

    def take(self, log_probs: Tensor, likeliest: Sequence[int]) -> None:
        so_far, path, ways = self._open.pop()
        by_token: dict[int, list[Continuation]] = {}
        for way in ways:
            by_token.setdefault(way.tokens[0], []).append(way)
        for (token, group), log_prob in zip(by_token.items(), log_probs[0, list(by_token)].tolist(), strict=True):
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
