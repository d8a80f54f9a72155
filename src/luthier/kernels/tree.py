"""A pack's prefix tree, cut into blocks of queries with the keys that each block may see."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from luthier.kernels.transfer import to_device
from luthier.sequences.packs import Indices

CPU_BLOCK, ACCELERATOR_BLOCK = 128, 1024


class Block(NamedTuple):
    start: int
    end: int
    keys: slice | Tensor
    """The ancestors of the block's first token, then the block itself."""
    bias: Tensor
    """[queries, 1, keys]: 0 or -inf for the last keys. Every query sees all keys before those."""


class Tree:
    def __init__(self, subtree_ends: Indices, positions: Indices, device: torch.device) -> None:
        self.subtree_ends, self.positions, self.device = subtree_ends, positions, device
        self.windows_seen: set[int | None] = set()
        self.branch_ends: list[int] = [*(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
        """A branch is a run of tokens of which each is the child of the one before."""
        self.was_cut_into_blocks = False
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Compute something from the tree for one layer, and keep it for the others."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _edges(self) -> list[int]:
        """Where to cut the tree into blocks: at branch starts, and evenly within long branches."""
        size = CPU_BLOCK if self.device.type == "cpu" else ACCELERATOR_BLOCK
        edges = [0]
        for start, end in pairwise([0, *self.branch_ends]):
            if end - edges[-1] > size and start - edges[-1] > size // 4:
                edges.append(start)
            pieces = -(-(end - edges[-1]) // size)
            edges += np.linspace(edges[-1], end, pieces + 1).astype(int)[1:-1].tolist()
        return [*edges, len(self.positions)]

    def _block(self, start: int, end: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Block:
        queries = np.arange(start, end)[:, None]
        keys = np.flatnonzero(self.subtree_ends[:end] > start)
        if window is not None:
            keys = keys[self.positions[keys] > self.positions[start:end].min() - window]
        visible = (keys <= queries) & (queries < self.subtree_ends[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        first_masked = min(int(np.argmin(np.append(visible.all(0), False))), len(keys) - 1)
        bias = np.where(visible[:, None, first_masked:], np.float32(0), -np.float32(np.inf))
        where = slice(int(keys[0]), end) if end - keys[0] == len(keys) else to_device(keys, device)
        return Block(start, end, where, to_device(bias, device).to(dtype))

    def blocks(self, window: int | None, dtype: torch.dtype, device: torch.device) -> list[Block]:
        self.was_cut_into_blocks = True
        reach = None if window is not None and window > self.positions.max() else window
        return self.once(
            ("blocks", reach, dtype, device),
            lambda: [self._block(start, end, reach, dtype, device) for start, end in pairwise(self._edges())],
        )
