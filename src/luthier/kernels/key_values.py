"""The keys and values of some rows, for every layer."""

import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor


class KeyValues:
    """On Linux's CPUs only what has been written takes memory, so rows can have room for their longest answer."""

    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length
        self.layers: list[tuple[Tensor, Tensor]] = []
        """[rows, key heads, length, width]. Layers may differ in heads, width and device."""
        self._maps: dict[int, mmap.mmap] = {}

    def _zeros(self, like: Tensor) -> Tensor:
        shape = self.rows, like.shape[1], self.length, like.shape[-1]
        if like.device.type != "cpu" or sys.platform != "linux":
            return like.new_zeros(shape)
        memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(memory, dtype=like.dtype).view(shape)
        self._maps[tensor.data_ptr()] = memory
        return tensor

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's tensors. They are made on first use, for keys and values like these."""
        if index == len(self.layers):
            self.layers.append((self._zeros(keys), self._zeros(values)))
        return self.layers[index]

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer]

    def move(self, sources: Sequence[int], destinations: Sequence[int], length: int) -> None:
        source, destination = torch.tensor(sources), torch.tensor(destinations)
        for tensor in self._tensors():
            tensor[destination, :, :length] = tensor[source, :, :length]

    def clear(self, row: int) -> None:
        """Zero a row, and give its memory back where that is possible."""
        for tensor in self._tensors():
            memory, size = self._maps.get(tensor.data_ptr()), tensor[0].nbytes
            if memory is not None and size % mmap.PAGESIZE == 0:
                memory.madvise(mmap.MADV_DONTNEED, row * size, size)
            else:
                tensor[row].zero_()

    def resized(self, rows: int, length: int, lengths: Sequence[int]) -> "KeyValues":
        """A store of another size with the first rows' tokens. This one is emptied layer by layer."""
        new = KeyValues(rows, length)
        while self.layers:
            old = self.layers.pop(0)
            for before, after in zip(old, new.layer(len(new.layers), *old), strict=True):
                self._maps.pop(before.data_ptr(), None)
                for row, used in enumerate(lengths):
                    after[row, :, :used] = before[row, :, :used]
        return new
