"""Sharing a step's groups out among ranks. The step lasts as long as its largest share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.sequences.group import Group, examples_of
from luthier.sequences.packs import common_prefix, runs_of_relatives, tree_size

Shares = list[list[int]]


def _dealt_evenly(work: NDArray[np.float64], ranks: int) -> Shares:
    """Deal the largest first to whoever has least, then swap between the fullest and the emptiest."""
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


def split_among(groups: Sequence[Group], ranks: int, target_cost: float = 0.0) -> Shares:
    """Each rank's groups; a rank may get none. Scoring a target costs as much as `target_cost` tokens.

    Keeping relatives together computes least, and dealing freely is more even. The one that ends sooner is taken.
    """
    scoring = target_cost * np.array([sum(len(each.trained) for each in group.examples) for group in groups])
    own_tokens = np.array([tree_size(group.examples) for group in groups]) - common_prefix(examples_of(groups))

    def longest(shares: Shares) -> float:
        return max(
            tree_size(examples_of(groups[at] for at in share)) + scoring[share].sum() for share in shares if share
        )

    together = runs_of_relatives([group.examples[0] for group in groups], ranks)
    together += [[] for _ in range(ranks - len(together))]
    return min(together, _dealt_evenly(own_tokens + scoring, ranks), key=longest)
