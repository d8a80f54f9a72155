"""CUDA graphs: a pass's launches are recorded once for each shape, and then replayed at the cost of one.

A recording works in place on buffers that lie outside the graphs' memory, and keeps nothing in that memory once it has
ended. So all recordings share one pool, in any order, and the pool is as large as the largest pass.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from luthier.kernels.gpu.rowwise import power_of_2

Work = Callable[..., Callable[[], None] | None]
"""It changes the tensors that it is given. It may return a second part, for which it has kept what that needs."""


def recorded_size(tokens: int) -> int:
    """Eight sizes to each doubling, and fewer where a GPU's time hardly depends on the size."""
    step = max(128, power_of_2(tokens) // 16)
    return min(power_of_2(tokens), -(-tokens // step) * step)


class Pool:
    """The memory of graphs that are never replayed at the same time."""

    def __init__(self) -> None:
        self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, work: Work, *arguments: Any) -> list[Callable[[], None]]:
        """What replays each of its parts. Nothing is run yet."""
        graph = torch.cuda.CUDAGraph()
        # cuBLAS then takes its workspace from the pool and gives it back, so that no graph relies on another's.
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._handle, capture_error_mode="relaxed")  # Triton may have a kernel to load.
            try:
                rest = work(*arguments)
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        return [graph.replay, *(self.record(rest) if rest else ())]


class Recording(NamedTuple):
    buffers: list[Tensor]
    parts: list[Callable[[], None]]


class Replay:
    """A recording whose first part has been replayed. No other can begin for as long as this object lives."""

    def __init__(self, recording: Recording) -> None:
        self.buffers, (first, *self.later_parts) = recording
        first()


class Recordings:
    def __init__(self) -> None:
        self._recordings: dict[Hashable, Recording] = {}
        self._rooms: list[Tensor] = []
        """The bytes of each input, which the buffers of all recordings are views of."""
        self._addresses: Sequence[int] = ()
        self._current: Callable[[], Replay | None] = lambda: None

    @property
    def are_free(self) -> bool:
        return self._current() is None

    def _start_again(self, sizes: list[int], device: torch.device) -> None:
        """A larger pass could not use the blocks of the smaller ones, so they go, and smaller ones use its blocks."""
        self._recordings, self._rooms = {}, []
        torch.cuda.empty_cache()
        self._rooms, self._pool = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes], Pool()

    def _record(self, work: Work, inputs: Sequence[Tensor]) -> Recording:
        had = list(map(len, self._rooms))
        needed = list(map(max, zip_longest(had, (each.nbytes for each in inputs), fillvalue=0)))
        if needed != had or not self._recordings:
            self._start_again(needed, inputs[0].device)
        rooms = zip(self._rooms, inputs, strict=False)
        buffers = [room[: each.nbytes].view(each.dtype).view(each.shape) for room, each in rooms]
        return Recording(buffers, self._pool.record(work, *buffers))

    def replay(self, work: Work, inputs: Sequence[Tensor], settings: Hashable, addresses: Sequence[int]) -> Replay:
        """Begin the work, on copies of the inputs.

        Its launches may depend only on the inputs' shapes and the settings. All else that it reads is at `addresses`.
        """
        assert self.are_free
        if addresses != self._addresses:
            self._recordings, self._addresses = {}, addresses
        if (key := (settings, *((each.shape, each.dtype) for each in inputs))) not in self._recordings:
            recording = self._record(work, inputs)
            self._recordings[key] = recording
        for buffer, given in zip(self._recordings[key].buffers, inputs, strict=True):
            buffer.copy_(given)
        self._current = weakref.ref(replay := Replay(self._recordings[key]))
        return replay


class Replayed(torch.autograd.Function):
    """For work that turns its first input into the output, and whose second part turns the inputs into gradients."""

    @staticmethod
    def forward(ctx: Any, begin: Callable[[Sequence[Tensor]], Replay], *inputs: Tensor) -> Tensor:
        replay = begin(inputs)
        ctx.replay = replay
        return replay.buffers[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        buffers, (backward,) = ctx.replay.buffers, ctx.replay.later_parts
        del ctx.replay
        buffers[0].copy_(grad)
        backward()
        return None, *(
            x.clone() if is_needed else None for x, is_needed in zip(buffers, ctx.needs_input_grad[1:], strict=True)
        )
