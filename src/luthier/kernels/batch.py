"""A pack as tensors on the device, with its scored positions cut into chunks."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from luthier.kernels.transfer import to_device
from luthier.kernels.tree import Tree
from luthier.sequences.packs import Pack


class Chunk(NamedTuple):
    rows: slice
    """Which of the batch's scored positions."""
    targets: slice
    target_rows: Tensor
    """Each target's row within the chunk."""
    tokens: Tensor
    weights: Tensor
    row_weights: Tensor
    """The summed weight of each row's targets."""


class Batch:
    def __init__(self, pack: Pack, device: torch.device, chunk_rows: int) -> None:
        move = partial(to_device, device=device)
        self.pack = pack
        self.tokens, self.positions, self.lengths = move(pack.tokens), move(pack.positions), move(pack.lengths)
        self.tree = None if pack.subtree_ends is None else Tree(pack.subtree_ends, pack.positions[0], device)
        slots, rows = np.unique(pack.targets.slots, return_inverse=True)
        self.slots, self.weights = move(slots), move(pack.targets.weights)
        row_weights = move(np.bincount(rows, pack.targets.weights).astype(np.float32))
        tokens, target_rows = move(pack.targets.tokens), move(rows)
        edges = np.linspace(0, len(slots), -(-len(slots) // chunk_rows) + 1).astype(int).tolist()
        self.chunks = []
        for start, end in pairwise(edges):
            own = slice(*np.searchsorted(rows, [start, end]).tolist())
            self.chunks.append(
                Chunk(
                    slice(start, end),
                    own,
                    target_rows[own] - start,
                    tokens[own],
                    self.weights[own],
                    row_weights[start:end],
                )
            )

    def sum_by_example(self, values: Tensor) -> Tensor:
        """Each example's weighted sum of its targets' values, in the order of their groups."""
        examples, owners = np.unique(self.pack.targets.examples, return_inverse=True)
        return values.new_zeros(len(examples)).index_add(0, to_device(owners, values.device), values * self.weights)
