"""CUDA graphs of the layers' forward and backward pass. Below some size, launching kernels takes longer than they run.

A graph has fixed shapes, so a pack is padded to one of a few sizes, with a branch that nothing attends to or scores.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from luthier.kernels import varlen
from luthier.kernels.batch import Tree
from luthier.sequences.packs import Indices, Pack

MOST_PRODUCTS_IN_A_LAYER = 5e11
"""Tokens times a layer's weights. Beyond it even the fastest GPU is slower than the host that feeds it."""
SMALLEST_STEP, SIZES_PER_DOUBLING = 64, 8


class Inputs(NamedTuple):
    """What the layers read of a batch."""

    tokens: Tensor
    positions: Tensor
    lengths: Tensor
    tree: Tree


class Padded(NamedTuple):
    columns: list[Indices]
    """Tokens, positions and lengths."""
    tree: Tree
    branches: varlen.Branches


def padded_size(tokens: int) -> int:
    step = max(SMALLEST_STEP, 2 ** (tokens.bit_length() - 1) // SIZES_PER_DOUBLING)
    return -(-tokens // step) * step


def pad(pack: Pack, device: torch.device) -> Padded:
    assert pack.subtree_ends is not None
    size = padded_size(pack.tokens.size)
    extra = size - pack.tokens.size
    ends = np.pad(pack.subtree_ends, (0, extra), constant_values=size)
    tree = Tree(ends, np.concatenate([pack.positions[0], np.arange(extra)]), device)
    columns = [np.pad(each[0], (0, extra)) for each in (pack.tokens, pack.positions, pack.lengths)]
    return Padded(columns, tree, varlen.branches_of(tree))


class FixedInputs:
    """One buffer on the device, with room for any padded pack of one size whose branches are within `room`."""

    def __init__(self, first: Padded, room: varlen.Room) -> None:
        self.room, arrays = room, [*first.columns, *varlen.call_arrays(first.branches, len(first.columns[0]), room)]
        self._buffer = torch.zeros(sum(map(len, arrays)), dtype=torch.int32, device=first.tree.device)
        parts = self._buffer.split(list(map(len, arrays)))
        self._columns, self._tree = parts[:3], first.tree
        self._tree.once(
            ("varlen", self._buffer.device), lambda: [varlen.KernelCall.of(slice(None), parts[3:], room.longest)]
        )
        self.fill(first)

    def fill(self, padded: Padded) -> None:
        arrays = [*padded.columns, *varlen.call_arrays(padded.branches, len(padded.columns[0]), self.room)]
        values = torch.from_numpy(np.concatenate(arrays).astype(np.int32))
        self._buffer.copy_(values.pin_memory() if self._buffer.is_cuda else values, non_blocking=True)

    def read(self) -> Inputs:
        tokens, positions, lengths = (each.long()[None] for each in self._columns)
        return Inputs(tokens, positions, lengths, self._tree)


class _Recording(NamedTuple):
    inputs: FixedInputs
    forward: Any
    backward: Any
    hidden: Tensor
    """The forward graph's result, and then the backward graph's input."""


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise where a layer reads a value back. Found only while recording, that would leave CUDA in disorder."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: "Graphs", recording: _Recording, *parameters: Tensor) -> Tensor:
        recording.forward.replay()
        graphs.replays += 1
        ctx.graphs, ctx.recording, ctx.number = graphs, recording, graphs.replays
        return recording.hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.number != ctx.graphs.replays:
            raise RuntimeError("another pack has run since this one, and has overwritten its activations")
        ctx.recording.hidden.copy_(grad)
        ctx.recording.backward.replay()
        parameters = ctx.graphs.parameters
        grads = ctx.graphs.grads.clone().split([each.numel() for each in parameters])
        return None, None, *(grad.view_as(each) for grad, each in zip(grads, parameters, strict=True))


class Graphs:
    """Runs `layers` through graphs, recorded as they are needed. All share their memory, so one runs at a time."""

    def __init__(self, layers: Callable[[Inputs], Tensor], parameters: Sequence[Tensor], layer_weights: int) -> None:
        self.layers, self.parameters, self.device = layers, parameters, parameters[0].device
        self.most_tokens = MOST_PRODUCTS_IN_A_LAYER / layer_weights
        self.grads = parameters[0].new_empty(sum(each.numel() for each in parameters))
        self.replays = 0
        self._stream = torch.cuda.Stream(self.device)
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._hidden: Tensor | None = None
        self._pool: Any = None

    def _backward(self, hidden: Tensor, grad: Tensor) -> None:
        with torch.autocast("cuda", enabled=False):
            grads = torch.autograd.grad(hidden, self.parameters, grad, materialize_grads=True)
            torch.cat([each.flatten() for each in grads], out=self.grads)

    def _start_over(self, inputs: FixedInputs) -> Tensor:
        """Begin a new pool with the largest pack so far: smaller ones fit into its blocks, but not the reverse."""
        self._recordings.clear()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _refusing_to_wait():
            hidden = self.layers(inputs.read())
            self._backward(hidden, torch.zeros_like(hidden))
        torch.cuda.current_stream().wait_stream(self._stream)
        return torch.empty_like(hidden)

    def _record(self, padded: Padded) -> _Recording:
        size, inputs = len(padded.columns[0]), FixedInputs(padded, padded.branches.room.with_slack())
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # The noise that a step draws must not depend on whether its graph had to be recorded first.
        with torch.random.fork_rng([self.device]):
            if self._hidden is None or len(self._hidden) < size:
                self._hidden = self._start_over(inputs)
            options: dict[str, Any] = {"pool": self._pool, "stream": self._stream, "capture_error_mode": "thread_local"}
            with torch.cuda.graph(forward, **options):
                hidden = self.layers(inputs.read())
                self._hidden[:size] = hidden.detach()
            with torch.cuda.graph(backward, **options):
                self._backward(hidden, self._hidden[:size])
        return _Recording(inputs, forward, backward, self._hidden[:size])

    def run(self, pack: Pack, is_training: bool) -> Tensor | None:
        """The layers' output for the pack's tokens and the padding after them, unless the pack is too large to gain."""
        if pack.tokens.size > self.most_tokens:
            return None
        padded = pad(pack, self.device)
        if padded.branches.room.keys > varlen.MOST_KEYS_AT_ONCE:
            return None
        key = len(padded.columns[0]), is_training
        if key not in self._recordings or not self._recordings[key].inputs.room.holds(padded.branches.room):
            self._recordings[key] = self._record(padded)
        self._recordings[key].inputs.fill(padded)
        return _Replay.apply(self, self._recordings[key], *self.parameters)
