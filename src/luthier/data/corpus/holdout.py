"""Choosing the rows to hold out, so that none has a duplicate among the training rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.data.corpus.encoding import Kind


def _draw(keys: NDArray[Any], wanted: int, seed: int) -> NDArray[np.bool_]:
    """Up to `wanted` rows, taking all rows that share a key or none of them."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    taken = np.zeros(len(sizes), bool)
    for group in np.random.default_rng([seed, 0]).permutation(len(sizes)):
        if wanted == 0:
            break
        if sizes[group] <= wanted:
            taken[group] = True
            wanted -= sizes[group]
    return taken[groups]


def choose_held_out(index: NDArray[Any], wanted: int, seed: int) -> NDArray[np.bool_]:
    """Which examples of a store's index are held out. A row's examples stay together."""
    rows = np.cumsum(index["starts_row"]) - 1
    last_of_row = index[np.append(index["starts_row"][1:], True)]
    # Rows with one prompt count as duplicates, unless the prompts are too few to draw from.
    chosen = _draw(last_of_row["prompt"], wanted, seed)
    if (index["kind"] >= Kind.GOOD).any():  # One prompt's pairs share answers, so they are never split.
        sizes = np.unique(last_of_row["prompt"], return_counts=True)[1]
        is_too_few = wanted and not chosen.any() and len(sizes) > 1
        return (_draw(last_of_row["prompt"], sizes.min(), seed) if is_too_few else chosen)[rows]
    if 2 * chosen.sum() < wanted:
        chosen = _draw(last_of_row["content"], wanted, seed)
    held = chosen[rows]
    # Conversations that were split at each answer can share early examples. Those stay in training only.
    return held & ~np.isin(index["content"], index["content"][~held])
