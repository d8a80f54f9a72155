"""CUDA graphs of the engine's short passes, whose launches would take several times as long as their work.

A recording holds addresses. All of a model's recordings share one pool and die together, and what they read from
outside it, their owner keeps in place.
"""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

USES_BEFORE_RECORDING = 2
"""Recording costs about two passes, so a shape that comes once is not worth it."""


@dataclass
class _Recording:
    inputs: list[Tensor]
    uses: int = 0
    replay: tuple[Any, Tensor] | None = None
    """The graph, and where it leaves its result."""


class Recordings:
    def __init__(self) -> None:
        self._by_shape: dict[Hashable, _Recording] = {}
        self._pool: Any = None

    def _record(self, work: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """`torch.cuda.graph` would also wait for the GPU and empty the allocator's cache."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # It could destroy another model's graph, which is not allowed while recording.
        # cuBLAS then takes its workspace from this pool. One from outside could be freed under it (pytorch#193402).
        torch._C._cuda_clearCublasWorkspaces()
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = work(*inputs)
                finally:
                    graph.capture_end()
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if was_collecting:
                gc.enable()
        self._pool = graph.pool()
        return graph, output

    def run(
        self, shape: Hashable, work: Callable[..., Tensor], inputs: Sequence[Tensor], rows: Sequence[int]
    ) -> Tensor:
        """`work` on the inputs, padded to these many rows. The next call overwrites the result.

        The padding holds what earlier passes left there. Equal shapes and rows must mean equal launches.
        """
        if (recording := self._by_shape.get(key := (shape, *rows))) is None:
            padded = [each.new_zeros(size, each.shape[1]) for each, size in zip(inputs, rows, strict=True)]
            recording = self._by_shape[key] = _Recording(padded)
        for kept, new in zip(recording.inputs, inputs, strict=True):
            kept[: len(new)].copy_(new)
        if recording.replay:
            graph, output = recording.replay
            graph.replay()
            return output
        output = work(*recording.inputs)  # Kernels and cuBLAS's handle are now loaded, which a recording cannot do.
        recording.uses += 1
        if recording.uses >= USES_BEFORE_RECORDING and output.is_cuda:
            recording.replay = self._record(work, recording.inputs)
        return output
