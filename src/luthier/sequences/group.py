"""The examples that must stay together."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from luthier.sequences.example import Example


@dataclass(frozen=True, eq=False)
class Group:
    """One example, a pair, or a prompt's samples: the unit of batches, hold-out, ranks' shares and packs."""

    examples: tuple[Example, ...]
    values: tuple[float, ...] = ()
    """A number for each example that an objective has prepared, such as an advantage. It may be negative."""
    are_good: tuple[bool, ...] = ()
    """Of feedback: whether each example was chosen, or given a thumb up. A pair has its chosen answer first."""


def singly(examples: Iterable[Example]) -> list[Group]:
    return [Group((example,)) for example in examples]


def examples_of(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group.examples]


def verdicts_of(groups: Iterable[Group]) -> NDArray[np.bool_]:
    return np.array([is_good for group in groups for is_good in group.are_good], bool)
