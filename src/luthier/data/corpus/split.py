"""Which rows are held out. A row's side follows from a hash of its own prompt, called its key.

The rows whose keys are lowest are held out. So a row keeps its side when other rows come or go, whatever the order,
the seed or the tokenizer, and rows with one prompt stay together.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
FEWEST_PROMPTS = 10
LONG_ROW = 4
"""How many rows one with a long answer counts as."""


def keys_of(*parts: Iterable[int]) -> Keys:
    """All of the parts' keys, sorted and once each."""
    arrays = [part if isinstance(part, np.ndarray) else np.array(list(part), np.uint64) for part in parts]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *arrays]))


class Split(NamedTuple):
    """What a model has been trained on, and what was kept from it so that it can be scored."""

    trained: Keys = keys_of()
    held_out: Keys = keys_of()

    def then(self, later: "Split") -> "Split":
        trained = keys_of(self.trained, later.trained)
        return Split(trained, np.setdiff1d(keys_of(self.held_out, later.held_out), trained))


def usual_share(prompts: int) -> float:
    """It falls in steps, so that a growing file mostly keeps it, and never holds out what a smaller one trained."""
    if prompts < 2048:
        return 0.25 if prompts < 256 else 0.2
    return 0.1 / 2 ** max(0, math.floor(math.log2(prompts / 4096)))


def _rows_by_label(index: NDArray[Any], labels_of: Mapping[int, Sequence[str]]) -> Iterable[Keys]:
    keys: dict[str, list[int]] = defaultdict(list)
    for key, answer in zip(index["key"].tolist(), index["answer"].tolist(), strict=True) if labels_of else ():
        for label in labels_of.get(answer, ()):
            keys[label].append(key)
    return map(keys_of, keys.values())


def choose_keys(index: NDArray[Any], size: float, labels_of: Mapping[int, Sequence[str]], earlier: Split) -> Keys:
    """The keys to hold out, those first that are to be scored if time is short.

    `size` is a number of rows, or below 1 a share. `labels_of` has the labels by the hash of an answer.
    """
    distinct = index[index["starts_row"]]
    distinct = distinct[np.unique(distinct[["key", "content"]], return_index=True)[1]]
    keys, rows = np.unique(distinct["key"], return_counts=True)
    is_free = ~np.isin(keys, earlier.trained)
    by_label = [np.searchsorted(keys, each) for each in _rows_by_label(distinct, labels_of)] or [np.arange(len(keys))]
    for places in by_label:
        if is_free[places].all():
            is_free[places[-1]] = False  # Every label has to be trained.
    is_first = np.zeros(len(keys), bool)
    for places in by_label:
        is_first[places[is_free[places]][:1]] = True
    was_held = np.isin(keys, earlier.held_out)
    if size < 1:
        order = np.argsort(~is_first, kind="stable")  # Rows that are new since the earlier run are scored like any.
        return keys[order[(is_free & (is_first | was_held | (keys < size * 2.0**64)))[order]]]
    order = np.lexsort((~was_held, ~is_first))
    order = order[is_free[order]]
    taken: list[int] = []
    for place in order:
        if rows[place] <= size:
            taken.append(place)
            size -= rows[place]
        if size < 1:
            break
    return keys[taken or order[:1]]


def deal_folds(keys: Sequence[int], labels: Sequence[str], folds: int) -> list[int]:
    """Each row's fold. Every label's rows are dealt round, and rows with one key stay together."""
    label_of = dict(zip(keys, labels, strict=True))
    fold_of = {key: at % folds for at, key in enumerate(sorted(label_of, key=lambda key: (label_of[key], key)))}
    return [fold_of[key] for key in keys]
