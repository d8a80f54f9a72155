"""Gathering short plain-text documents into blocks, so that every step has about as many tokens."""

from collections.abc import Iterable, Sequence

from luthier.data.corpus.encoding import Kind
from luthier.recipe.resolved import ResolvedData
from luthier.sequences.example import Example
from luthier.sequences.group import Group


def block_starts(lengths: Iterable[int], kinds: Iterable[int], settings: ResolvedData) -> list[int]:
    """Where each block begins. Examples keep their order, and only whole documents follow other text."""
    limit = settings.text_length if settings.pack_text else 0
    starts, room = [], 0
    for index, (length, kind) in enumerate(zip(lengths, kinds, strict=True)):
        if kind != Kind.TEXT or length > room:
            starts.append(index)
            room = 0 if kind == Kind.ANSWERS else limit
        room -= length
    return starts


def block_of(documents: Sequence[Example]) -> Group:
    """They count as one example of the batch, and each is read alone."""
    return Group(tuple(documents), is_block=True)
