"""Sharing a step's examples out among ranks. The step lasts as long as its largest share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.data.example import Example
from luthier.data.packs import common_prefix, groups_of_relatives, tree_size

Shares = list[list[int]]


def _dealt_evenly(work: NDArray[np.float64], ranks: int) -> Shares:
    """Largest first to whoever has least, then swaps between the fullest and the emptiest while they help."""
    owners = np.zeros(len(work), int)
    loads: NDArray[Any] = np.zeros(ranks)
    for index in np.argsort(-work, kind="stable"):
        owners[index] = loads.argmin()
        loads[owners[index]] += work[index]
    for _ in range(2 * ranks):
        loads = np.bincount(owners, work, ranks)
        heavy, light = np.flatnonzero(owners == loads.argmax()), np.flatnonzero(owners == loads.argmin())
        gaps = np.abs(np.ptp(loads) - 2 * (work[heavy, None] - work[light]))
        if not gaps.size or gaps.min() >= np.ptp(loads):
            break
        row, column = np.unravel_index(gaps.argmin(), gaps.shape)
        owners[heavy[row]], owners[light[column]] = owners[light[column]], owners[heavy[row]]
    return [np.flatnonzero(owners == rank).tolist() for rank in range(ranks)]


def split_among(examples: Sequence[Example], ranks: int, target_cost: float = 0.0) -> Shares:
    """Each rank's examples; a rank may get none. Scoring a target costs as much as `target_cost` tokens.

    Keeping relatives together computes least, and dealing freely is more even. The one that ends sooner is taken.
    """
    scoring = target_cost * np.array([len(example.trained) for example in examples])
    own_tokens = np.array([len(example.inputs) for example in examples]) - common_prefix(examples)

    def longest(shares: Shares) -> float:
        return max(tree_size([examples[at] for at in share]) + scoring[share].sum() for share in shares if share)

    together = groups_of_relatives(examples, ranks)
    together += [[] for _ in range(ranks - len(together))]
    return min(together, _dealt_evenly(own_tokens + scoring, ranks), key=longest)
