"""Shortening a prompt so that its answer fits the length limit, in the same way in training and in `predict`."""

from collections.abc import Sequence

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary

MOST_ROOM = 256
"""Tokens that are left for an answer, unless it needs more."""
FEWEST_KEPT = 8


def _prompt_limit(max_length: int, answer: int) -> int:
    """The length that a prompt is cut to. All short answers get the same, or it would tell the model the label."""
    return max(max_length // 2, max_length - max(answer, min(max_length // 4, MOST_ROOM)))


def _middle_of_a_stretch(prompt: Sequence[int], limit: int, markers: Sequence[int]) -> range:
    """The middle of the last stretch that is long enough, since a question stands at a text's start or at its end.

    The `markers` tell the stretches apart, and all stay. The range is empty if no stretch is long enough.
    """
    excess = len(prompt) - limit
    edges = [-1, *np.flatnonzero(np.isin(prompt, markers)).tolist(), len(prompt)]
    for before, after in zip(edges[-2::-1], edges[:0:-1], strict=True):
        if excess > 0 and (kept := after - before - 1 - excess) >= FEWEST_KEPT:
            start = before + 1 + (kept + 1) // 2
            return range(start, start + excess)
    return range(0)


def tokens_to_cut(prompt: Sequence[int], answer: int, max_length: int, vocabulary: Vocabulary) -> range:
    """The tokens to take out of a prompt, if it leaves too little room for an answer of this length."""
    if len(prompt) + answer <= max_length or len(prompt) <= max_length // 2:
        return range(0)
    markers, line_breaks = vocabulary.markers, vocabulary.line_breaks
    # Within one paragraph if that can be, so that a passage is cut and not the question and options after it.
    limit = _prompt_limit(max_length, answer)
    cut = _middle_of_a_stretch(prompt, limit, [*markers, *line_breaks]) or _middle_of_a_stretch(prompt, limit, markers)
    # Under a very low limit, the template itself may take the room that was to be left for answers.
    return cut or _middle_of_a_stretch(prompt, max_length - answer, markers)
