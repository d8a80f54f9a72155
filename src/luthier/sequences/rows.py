"""What the optimizer sees: examples of weighted tokens, and the rows that keep them together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Example:
    """Tokens, and the weight of predicting each. Nothing predicts the first, so `weights[0]` is 0."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def trained(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.weights)

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The tokens that have to be computed: nothing from the last target on is ever attended to."""
        trained = self.trained
        return self.tokens[: trained[-1]] if len(trained) else self.tokens

    def spans(self) -> list[tuple[int, int, bool]]:
        """Runs of tokens, each with whether it is trained."""
        trained = self.weights > 0
        edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(self)]
        return [(start, end, bool(trained[start])) for start, end in pairwise(edges)]

    @property
    def last_answer(self) -> tuple[int, int]:
        return next((start, end) for start, end, trained in reversed(self.spans()) if trained)


class Asked(NamedTuple):
    """A row whose answer the model is to write, as a reward sees it. All of it is JSON."""

    place: str
    prompt: str | list[dict[str, Any]]
    """Turns, if the row has its prompt so."""
    expected: str | None
    columns: dict[str, Any]
    turns: Sequence[dict[str, Any]] = ()
    """The whole prompt, if episodes are to go on from it."""


@dataclass(frozen=True, eq=False)
class Group:
    """The examples that must stay together: the unit of batches, the split, ranks' shares and packs."""

    examples: tuple[Example, ...]
    values: tuple[float, ...] = field(default=(), kw_only=True)
    """A number for each example that an objective has prepared, such as an advantage. It may be negative."""
    key: int = field(default=0, kw_only=True)
    """A hash of its prompt as the user wrote it."""

    @property
    def prompt(self) -> list[int]:
        """The tokens before its first example's last answer."""
        example = self.examples[0]
        return list(example.tokens[: example.last_answer[0]].tolist())


class Demonstration(Group):
    """One example to imitate."""


class TextBlock(Group):
    """Short documents, which share a step and need not share a pack."""


@dataclass(frozen=True, eq=False)
class Pair(Group):
    """A chosen and then a rejected answer to one prompt. For KTO it may have only one answer, good or bad."""

    are_good: tuple[bool, ...] = (True, False)


@dataclass(frozen=True, eq=False)
class Prompt(Group):
    """One example with nothing to train, after which the model is to write."""

    asked: Asked

    @classmethod
    def of(cls, tokens: NDArray[np.int32], asked: Asked, key: int) -> Self:
        return cls((Example(tokens, np.zeros(len(tokens), np.float32)),), asked, key=key)

    @property
    def prompt(self) -> list[int]:
        return list(self.examples[0].tokens.tolist())


def singly(examples: Iterable[Example]) -> list[Group]:
    return [Demonstration((example,)) for example in examples]


def without_blocks(groups: Sequence[Group]) -> Sequence[Group]:
    if not any(isinstance(group, TextBlock) for group in groups):
        return groups
    return [x for group in groups for x in (singly(group.examples) if isinstance(group, TextBlock) else [group])]


def examples_of(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group.examples]


def are_good(groups: Iterable[Group]) -> NDArray[np.bool_]:
    """For each example of the pairs among them."""
    return np.array([each for group in groups if isinstance(group, Pair) for each in group.are_good], bool)


def prompts_in(groups: Iterable[Group]) -> list[Prompt]:
    return [group for group in groups if isinstance(group, Prompt)]
