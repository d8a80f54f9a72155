"""Answers that are drawn token by token."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from luthier.generation.constraints import Constraint, ConstraintError
from luthier.generation.jobs import Drawn, Job, Sampling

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
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        decode: Callable[[list[int]], str] = str,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(prompt, sampling, decode)
        self.constraint = constraint
        if sampling.temperature:  # Without a seed of its own, it follows `torch.manual_seed`.
            self._random = np.random.default_rng(
                int(torch.randint(2**62, ())) if sampling.seed is None else sampling.seed
            )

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
        index = int(torch.searchsorted(totals, totals[-1] * self._random.random(), right=True))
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
        self.drawn.append(Drawn(token, float(log_probs[0, token]), self.alternatives(log_probs[0])))
        self.context.append(token)
        self.kept = len(self.context)
        if token in self.sampling.stop_tokens or self.has_stop_string:
            self.finish = "stop"
        elif len(self.drawn) >= self.sampling.max_new_tokens:
            self.finish = "length"
