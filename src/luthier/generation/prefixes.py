"""Beginnings of prompts whose keys and values are stored once, for every row that starts with them."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from luthier.kernels.key_values import KeyValues
from luthier.sequences.packs import Indices

LONGEST_OWN_PROMPT = 256
"""A longer one is stored as a prefix, so that the batch's rows need not all have room for it."""
SHORTEST_SHARED, FEWEST_SAVED = 12, 40
"""Attending to one more prefix costs every pass about as much as a token or two."""
IDLE_TOKENS, IDLE_PREFIXES, RECENT_PROMPTS = 8192, 16, 8


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: Indices
    """From the prompt's first. The store holds those from `origin` on, and `before` the others."""
    before: "Chain"
    store: KeyValues

    @property
    def origin(self) -> int:
        return end_of(self.before)


class Link(NamedTuple):
    prefix: Prefix
    end: int
    """Where the row leaves the prefix, which may be before that ends."""


Chain = tuple[Link, ...]


def end_of(chain: Chain) -> int:
    return chain[-1].end if chain else 0


def _in_common(first: Indices, second: Indices) -> int:
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())


class Prefixes:
    def __init__(self) -> None:
        self.stored: list[Prefix] = []
        """The one that was used last is last."""
        self._recent: deque[Indices] = deque(maxlen=RECENT_PROMPTS)

    def find(self, tokens: Indices) -> Chain:
        """The stored prefixes that cover most of these tokens."""
        chain: Chain = ()
        for prefix in sorted(self.stored, key=lambda each: len(each.before)):
            common = _in_common(prefix.tokens, tokens)
            if common >= max(prefix.origin, end_of(chain)) + SHORTEST_SHARED:
                chain = (*prefix.before, Link(prefix, common))
        return chain

    def end_worth_storing(self, tokens: Indices, chain: Chain, waiting: Iterable[Indices]) -> int | None:
        """Up to where to store more of these tokens, judged by the prompts that wait and those that came lately."""
        start = end_of(chain)
        if len(tokens) - start < SHORTEST_SHARED:
            return None
        shared = sorted((_in_common(tokens, other) - start for other in (*waiting, *self._recent)), reverse=True)
        savings = [(size * count, size) for count, size in enumerate(shared, 1) if size >= SHORTEST_SHARED]
        saved, size = max(savings, default=(0, 0))
        if saved >= FEWEST_SAVED:
            return start + size
        return len(tokens) if len(tokens) - start > LONGEST_OWN_PROMPT else None

    def note_use(self, tokens: Indices, chain: Chain) -> None:
        self._recent.append(tokens)
        for link in reversed(chain):  # A prefix then outlasts those that build on it.
            self.stored = [*(each for each in self.stored if each is not link.prefix), link.prefix]

    def forget_idle(self, chains: Sequence[Chain]) -> None:
        """Drop the oldest of those that none of the chains uses."""
        in_use = {link.prefix for chain in chains for link in chain}
        idle = [prefix for prefix in self.stored if prefix not in in_use]
        while len(idle) > IDLE_PREFIXES or (len(idle) > 1 and sum(each.store.length for each in idle) > IDLE_TOKENS):
            self.stored.remove(idle.pop(0))
