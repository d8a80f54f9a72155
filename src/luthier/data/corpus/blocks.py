"""Joining short plain-text documents into blocks."""

from collections.abc import Iterable, Sequence

import numpy as np

from luthier.data.corpus.encoding import Kind
from luthier.recipe.resolved import ResolvedData
from luthier.sequences.example import Example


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


def join(documents: Sequence[Example]) -> Example:
    if len(documents) == 1:
        return documents[0]
    tokens = np.concatenate([document.tokens for document in documents])
    weights = np.ones(len(tokens), np.float32)
    weights[0] = 0
    return Example(tokens, weights)
