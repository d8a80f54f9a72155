"""Answers that are one of a set of labels."""

import heapq
from collections.abc import Callable, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from luthier.generation.jobs import Job, SampledToken, Sampling
from luthier.generation.prompting import Tokens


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


class LabelSearch(Job):
    """Finds the most probable label by best-first search, which mostly reads no more tokens than greedy decoding.

    A beginning is at least as probable as any label that it leads to. So once the likeliest open path is a whole
    label, no other can beat it.
    """

    def __init__(
        self, prompt: Sequence[int], sampling: Sampling, decode: Callable[[list[int]], str], tree: LabelTree
    ) -> None:
        super().__init__(prompt, sampling, decode)
        self.tree = tree
        self._open: list[tuple[float, Tokens]] = []
        self._steps: dict[Tokens, SampledToken] = {}
        """The last token of each path that has been scored."""
        self._read(())

    @property
    def most_new_tokens(self) -> int:
        return self.tree.longest

    def _read(self, path: Tokens) -> None:
        """Ask for the scores after `path`, and after every token that must follow it."""
        self.wanted, children = 1, self.tree.children
        while len(children[path]) == 1 and (*path, *children[path]) in children:
            path, self.wanted = (*path, *children[path]), self.wanted + 1
        earlier = self.context[len(self.prompt) :]
        same = takewhile(lambda pair: pair[0] == pair[1], zip(earlier, path, strict=False))
        self.kept = len(self.prompt) + len(list(same))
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
        for token in self.tree.children[path]:
            heapq.heappush(self._open, (-so_far - self._steps[*path, token].log_prob, (*path, token)))
        _, best = heapq.heappop(self._open)
        if best in self.tree.children:
            self._read(best)
        else:
            self.drawn = self._along(best)[: self.sampling.max_new_tokens]
            self.finish = "stop" if len(best) <= self.sampling.max_new_tokens else "length"
