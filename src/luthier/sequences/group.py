"""The examples that must stay together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from luthier.sequences.example import Example


class Asked(NamedTuple):
    """A row whose answer the model is to write, as a reward sees it. All of it is JSON."""

    place: str
    prompt: str | list[dict[str, Any]]
    """Turns, if the row has its prompt so."""
    expected: str | None
    columns: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Group:
    """One example, a pair, or a prompt's samples: the unit of batches, hold-out, ranks' shares and packs."""

    examples: tuple[Example, ...]
    values: tuple[float, ...] = ()
    """A number for each example that an objective has prepared, such as an advantage. It may be negative."""
    are_good: tuple[bool, ...] = ()
    """Of feedback: whether each example was chosen, or given a thumb up. A pair has its chosen answer first."""
    asked: Asked | None = None
    """With this, its one example is a prompt and an end token, which stands for the answer to come."""
    is_block: bool = False
    """Its examples are short documents, which share a step and need not share a pack."""

    @property
    def prompt(self) -> list[int]:
        """The tokens before its first example's last answer."""
        example = self.examples[0]
        return list(example.tokens[: example.last_answer[0]].tolist())


def singly(examples: Iterable[Example]) -> list[Group]:
    return [Group((example,)) for example in examples]


def without_blocks(groups: Sequence[Group]) -> Sequence[Group]:
    if not any(group.is_block for group in groups):
        return groups
    return [each for group in groups for each in (singly(group.examples) if group.is_block else [group])]


def examples_of(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group.examples]


def verdicts_of(groups: Iterable[Group]) -> NDArray[np.bool_]:
    return np.array([is_good for group in groups for is_good in group.are_good], bool)
