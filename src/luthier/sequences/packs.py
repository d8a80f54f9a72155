"""Cutting a step's examples into packs: prefix trees without padding, or padded rows as the fallback."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from luthier.sequences.pictures import before_picture
from luthier.sequences.rows import Example

Indices = NDArray[np.int64]
Tokens = NDArray[np.int32]


class Targets(NamedTuple):
    """What to score, sorted by slot. One slot has several targets where examples branch or repeat."""

    slots: Indices
    tokens: Indices
    weights: NDArray[np.float32]
    examples: Indices
    """Each target's example, as an index into the step."""
    offsets: Indices
    """Each target's index in its example's tokens."""


@dataclass(frozen=True)
class Pack:
    tokens: Indices
    """[rows, length]. A tree is one row, laid out depth first."""
    positions: Indices
    targets: Targets
    lengths: Indices
    """[rows, length]: the length of an example that each token belongs to; 0 for padding."""
    subtree_ends: Indices | None = None
    """Token `i` attends to token `j` exactly when `j <= i < subtree_ends[j]`. `None` for padded rows."""


def shared_length(first: Tokens | Indices, second: Tokens | Indices) -> int:
    """A picture is shared whole, or not at all."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return before_picture(first, int(differences[0])) if len(differences) else length


def common_prefix(examples: Sequence[Example]) -> int:
    """How many tokens all of them start with."""
    return min((shared_length(examples[0].inputs, each.inputs) for each in examples[1:]), default=0)


def _inputs(examples: Sequence[Example], isolate_above: int | None) -> list[Tokens]:
    """The tokens to compute. Where the length changes RoPE, those after the last target matter too."""
    return [
        each.tokens if isolate_above is not None and len(each) > isolate_above else each.inputs for each in examples
    ]


def _sorted(inputs: list[Tokens]) -> tuple[list[int], list[int], list[int]]:
    """The order that puts relatives next to each other, their lengths, and what each shares with the one before."""
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes())
    rows = [inputs[index] for index in order]
    return order, list(map(len, rows)), [0, *map(shared_length, rows, rows[1:])]


def tree_size(examples: Sequence[Example]) -> int:
    """Tokens computed when all of `examples` share one pack."""
    _, lengths, shared = _sorted(_inputs(examples, None))
    return sum(lengths) - sum(shared)


def _targets(examples: Sequence[Example], members: Sequence[int], paths: Sequence[Indices]) -> Targets:
    columns = []
    for member, path in zip(members, paths, strict=True):
        example, offsets = examples[member], examples[member].trained
        tokens = example.tokens[offsets].astype(np.int64)
        columns.append((path[offsets - 1], tokens, example.weights[offsets], np.full(len(offsets), member), offsets))
    joined = [np.concatenate(column) for column in zip(*columns, strict=True)]
    by_slot = np.argsort(joined[0], kind="stable")
    return Targets(*(column[by_slot] for column in joined))


def _tree(examples: Sequence[Example], all_inputs: list[Tokens], members: Sequence[int]) -> Pack:
    inputs = [all_inputs[member] for member in members]
    shared = [0, *map(shared_length, inputs, inputs[1:])]
    size = sum(map(len, inputs)) - sum(shared)
    tokens, positions, ends, lengths = np.empty((4, size), np.int64)
    paths: list[Indices] = []
    path, used = np.empty(0, np.int64), 0
    for member, row, start in zip(members, inputs, shared, strict=True):
        new = np.arange(used, used + len(row) - start)
        tokens[new], positions[new], lengths[new] = row[start:], np.arange(start, len(row)), len(examples[member])
        used += len(new)
        path = np.concatenate([path[:start], new])
        ends[path] = used
        paths.append(path)
    return Pack(tokens[None], positions[None], _targets(examples, members, paths), lengths[None], ends)


class _Sorted(NamedTuple):
    """Examples in the order that puts relatives next to each other."""

    order: list[int]
    lengths: list[int]
    shared: list[int]
    """The tokens that each has in common with the one before."""
    isolate_above: int | None = None

    def starts(self, limit: int) -> list[int]:
        """Where runs of at most `limit` tokens begin."""
        starts, size, follows_isolated = [], 0, True
        for index, (length, common) in enumerate(zip(self.lengths, self.shared, strict=True)):
            is_isolated = self.isolate_above is not None and length > self.isolate_above
            if is_isolated or follows_isolated or (size + length - common > limit and length > common):
                starts.append(index)
                size = length
            else:
                size += length - common
            follows_isolated = is_isolated
        return starts

    def even_runs(self, limit: int, count: int) -> list[list[int]]:
        """Cut the order into runs. The smallest limit that needs no more than `count` runs evens out their sizes."""
        low, high = min(max(self.lengths), limit), limit
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if len(self.starts(middle)) <= count else (middle + 1, high)
        return [self.order[start:end] for start, end in pairwise([*self.starts(low), len(self.order)])]


def runs_of_relatives(examples: Sequence[Example], count: int) -> list[list[int]]:
    """At most `count` lists of indices, of similar size, which keep examples that start alike together."""
    relatives = _Sorted(*_sorted(_inputs(examples, None)))
    return relatives.even_runs(sum(relatives.lengths), count)


def tree_packs(examples: Sequence[Example], pack_tokens: int, isolate_above: int | None = None) -> list[Pack]:
    """Packs of at most `pack_tokens` tokens and of similar size. A longer example is a pack by itself.

    `isolate_above` keeps long examples apart, for models whose RoPE depends on the longest position in a pass.
    """
    inputs = _inputs(examples, isolate_above)
    relatives = _Sorted(*_sorted(inputs), isolate_above)
    runs = relatives.even_runs(pack_tokens, len(relatives.starts(pack_tokens)))
    return [_tree(examples, inputs, run) for run in runs]


def side_by_side(trees: Sequence[Pack]) -> Pack:
    """Several trees as one pack, in which each token sees what it saw before."""
    parts, start = [], 0
    for tree in trees:
        assert tree.subtree_ends is not None
        targets = tree.targets._replace(slots=tree.targets.slots + start)
        parts.append((tree.tokens, tree.positions, tree.lengths, tree.subtree_ends + start, *targets))
        start += tree.tokens.size
    tokens, positions, lengths, ends, *columns = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
    return Pack(tokens, positions, Targets(*columns), lengths, ends)


def _rows(examples: Sequence[Example], all_inputs: list[Tokens], members: Sequence[int]) -> Pack:
    inputs = [all_inputs[member] for member in members]
    width = max(map(len, inputs))
    tokens, lengths = np.zeros((2, len(inputs), width), np.int64)
    for index, (member, row) in enumerate(zip(members, inputs, strict=True)):
        tokens[index, : len(row)], lengths[index, : len(row)] = row, len(examples[member])
    paths = [np.arange(width) + index * width for index in range(len(inputs))]
    positions = np.tile(np.arange(width), (len(inputs), 1))
    return Pack(tokens, positions, _targets(examples, members, paths), lengths)


def one_pack(examples: Sequence[Example], members: Sequence[int], isolate_above: int | None, *, as_tree: bool) -> Pack:
    """The examples at `members` in one pack, however large."""
    inputs = _inputs(examples, isolate_above)
    members = sorted(members, key=lambda index: inputs[index].tobytes())
    return _tree(examples, inputs, members) if as_tree else _rows(examples, inputs, members)


def padded_packs(examples: Sequence[Example], pack_tokens: int, isolate_above: int | None = None) -> list[Pack]:
    """Rows of similar length, padded on the right, where no causal model can see the padding."""
    inputs = _inputs(examples, isolate_above)
    lengths = list(map(len, inputs))
    order = sorted(range(len(examples)), key=lambda index: -lengths[index])
    packs = []
    while order:
        width = lengths[order[0]]
        is_isolated = isolate_above is not None and width > isolate_above
        count = 1 if is_isolated else max(1, pack_tokens // width)
        packs.append(_rows(examples, inputs, order[:count]))
        order = order[count:]
    return packs
