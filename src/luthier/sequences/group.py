"""The examples that must stay together."""

from collections.abc import Iterable
from dataclasses import dataclass

from luthier.sequences.example import Example


@dataclass(frozen=True, eq=False)
class Group:
    """One example, a pair, or a prompt's samples: the unit of batches, hold-out, ranks' shares and packs."""

    examples: tuple[Example, ...]
    values: tuple[float, ...] = ()
    """A number for each example that an objective has prepared, such as an advantage. It may be negative."""


def singly(examples: Iterable[Example]) -> list[Group]:
    return [Group((example,)) for example in examples]


def examples_of(groups: Iterable[Group]) -> list[Example]:
    return [example for group in groups for example in group.examples]
