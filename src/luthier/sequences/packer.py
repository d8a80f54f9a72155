"""Sharing a step's rows among the ranks, and cutting each share into packs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.sequences.packs import (
    Pack,
    common_prefix,
    one_pack,
    padded_packs,
    runs_of_relatives,
    tree_packs,
    tree_size,
)
from luthier.sequences.rows import Example, Group, examples_of


@dataclass(frozen=True)
class Packer:
    tokens: int
    """Most tokens in a pack. A larger group is a pack by itself."""
    trees: bool = True
    """Whether packs are prefix trees. Otherwise they are padded rows."""
    isolate_above: int | None = None
    """Longer examples are kept apart, for models whose RoPE depends on the longest position in a pass."""

    def size(self, examples: Sequence[Example]) -> int:
        """The tokens in one pack of all of these."""
        return tree_size(examples) if self.trees else len(examples) * max(len(each.inputs) for each in examples)

    def _fits(self, examples: list[Example]) -> bool:
        has_long_one = self.isolate_above is not None and max(map(len, examples)) > self.isolate_above
        return not has_long_one and self.size(examples) <= self.tokens

    def _whole_groups(self, groups: Sequence[Group], examples: list[Example]) -> list[Pack]:
        starts = [0, *accumulate(len(group.examples) for group in groups)]
        cuts: list[list[int]] = []
        for index in sorted(range(len(groups)), key=lambda at: groups[at].examples[0].tokens.tobytes()):
            members = list(range(starts[index], starts[index + 1]))
            if cuts and self._fits([examples[at] for at in cuts[-1] + members]):
                cuts[-1] += members
            else:
                cuts.append(members)
        return [one_pack(examples, members, self.isolate_above, as_tree=self.trees) for members in cuts]

    def packs(self, groups: Sequence[Group]) -> list[Pack]:
        """Cut groups into packs, splitting none. A target's example is an index into `examples_of(groups)`."""
        examples = examples_of(groups)
        if len(examples) > len(groups):
            return self._whole_groups(groups, examples)
        if not examples or not self.trees:
            return padded_packs(examples, self.tokens, self.isolate_above)
        return tree_packs(examples, self.tokens, self.isolate_above)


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
