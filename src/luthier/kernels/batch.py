"""A pack on the device: its prefix tree in blocks of queries, and its scored positions in chunks."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from luthier.sequences.packs import Indices, Pack
from luthier.sequences.pictures import grid_positions, spans_in, tokens_ahead


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, through pinned memory so that a copy to a GPU is asynchronous."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


CPU_BLOCK, ACCELERATOR_BLOCK = 128, 1024


class Block(NamedTuple):
    start: int
    end: int
    keys: slice | Tensor
    """The ancestors of the block's first token, then the block itself."""
    bias: Tensor
    """[queries, 1, keys]: 0 or -inf for the last keys. Every query sees all keys before those."""


class Tree:
    def __init__(
        self, subtree_ends: Indices, positions: Indices, device: torch.device, ahead: Indices | None = None
    ) -> None:
        self.subtree_ends, self.positions, self.device = subtree_ends, positions, device
        self.ahead = ahead
        """How many later tokens each one sees, where a picture's tokens attend both ways."""
        self.windows_seen: set[int | None] = set()
        self.branch_ends: list[int] = [*(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
        """A branch is a run of tokens of which each is the child of the one before."""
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
        last_seen = queries if self.ahead is None else queries + self.ahead[queries]
        keys_end = int(last_seen.max()) + 1
        keys = np.flatnonzero(self.subtree_ends[:keys_end] > start)
        if window is not None:
            keys = keys[self.positions[keys] > self.positions[start:end].min() - window]
        visible = (keys <= last_seen) & (queries < self.subtree_ends[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        first_masked = min(int(np.argmin(np.append(visible.all(0), False))), len(keys) - 1)
        bias = np.where(visible[:, None, first_masked:], np.float32(0), -np.float32(np.inf))
        where = slice(int(keys[0]), keys_end) if keys_end - keys[0] == len(keys) else to_device(keys, device)
        return Block(start, end, where, to_device(bias, device).to(dtype))

    def reach(self, window: int | None) -> int | None:
        """The window, if it hides anything in this tree."""
        return None if window is not None and window > self.positions.max() else window

    def blocks(self, window: int | None, dtype: torch.dtype, device: torch.device) -> list[Block]:
        reach = self.reach(window)
        return self.once(
            ("blocks", reach, dtype, device),
            lambda: [self._block(start, end, reach, dtype, device) for start, end in pairwise(self._edges())],
        )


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
    has_kernel: bool = False
    """Whether Luthier's own kernel for the loss is on, on this device."""


class Batch:
    def __init__(
        self, pack: Pack, device: torch.device, chunk_rows: int, has_kernel: bool = False, both_ways: bool = False
    ) -> None:
        """With `both_ways`, a picture's tokens all see each other."""
        move = partial(to_device, device=device)
        self.pack, self.pictures = pack, spans_in(pack.tokens.ravel())
        self.has_pictures = bool(self.pictures)
        self.tokens, self.positions = move(np.maximum(pack.tokens, 0)), move(pack.positions)
        self.lengths = move(pack.lengths)
        ahead = tokens_ahead(self.pictures, pack.tokens.size) if both_ways and self.pictures else None
        self.tree = None if pack.subtree_ends is None else Tree(pack.subtree_ends, pack.positions[0], device, ahead)
        slots, rows = np.unique(pack.targets.slots, return_inverse=True)
        self.slots, self.weights = move(slots), move(pack.targets.weights)
        row_weights = move(np.bincount(rows, pack.targets.weights).astype(np.float32))
        tokens, target_rows = move(pack.targets.tokens), move(rows)
        edges = np.linspace(0, len(slots), -(-len(slots) // chunk_rows) + 1).astype(int).tolist()
        self.chunks = []
        for start, end in pairwise(edges):
            own = slice(*np.searchsorted(rows, [start, end]).tolist())
            chunk_targets = target_rows[own] - start, tokens[own], self.weights[own]
            self.chunks.append(Chunk(slice(start, end), own, *chunk_targets, row_weights[start:end], has_kernel))

    def grid_positions(self) -> Indices:
        pack, (rows, length) = self.pack, self.pack.tokens.shape
        ends = np.repeat(length * np.arange(1, rows + 1), length) if pack.subtree_ends is None else pack.subtree_ends
        return grid_positions(self.pictures, pack.positions.ravel(), ends).reshape(3, rows, length)

    def sum_by_example(self, values: Tensor) -> Tensor:
        """Each example's weighted sum of its targets' values, in the order of their groups."""
        examples, owners = np.unique(self.pack.targets.examples, return_inverse=True)
        return values.new_zeros(len(examples)).index_add(0, to_device(owners, values.device), values * self.weights)
