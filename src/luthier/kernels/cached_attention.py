"""Attention over cached keys and values: each row's own, and prefixes that rows share.

A prefix is stored once, and all its rows attend to it in one product. The parts are then joined by their log-sum-exp.
"""

import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from luthier.kernels.batch import to_device
from luthier.sequences.packs import Indices
from luthier.sequences.pictures import grid_positions, spans_in, tokens_ahead

TUNED_ON = ("cpu",)
"""Where a cache is mapped memory, and torch has an attention kernel that also returns the log-sum-exp."""


class KeyValues:
    """On Linux's CPUs only what has been written takes memory, so rows can have room for their longest answer."""

    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length
        self.layers: list[tuple[Tensor, Tensor]] = []
        """[rows, key heads, length, width]. Layers may differ in heads, width and device."""
        self.arrays: dict[int, list[Any]] = {}
        """The CPU kernels' views of the layers."""
        self._maps: dict[int, mmap.mmap] = {}

    def _zeros(self, like: Tensor) -> Tensor:
        shape = self.rows, like.shape[1], self.length, like.shape[-1]
        if like.device.type not in TUNED_ON or sys.platform != "linux":
            return like.new_zeros(shape)
        memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(memory, dtype=like.dtype).view(shape)
        self._maps[id(tensor)] = memory
        return tensor

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's tensors. They are made on first use, for keys and values like these."""
        if index == len(self.layers):
            self.layers.append((self._zeros(keys), self._zeros(values)))
        return self.layers[index]

    def _tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer]

    def _on_each_device(self, rows: Sequence[int]) -> dict[torch.device, Tensor]:
        return {device: to_device(np.array(rows, np.int64), device) for device in {x.device for x in self._tensors()}}

    def move(self, sources: Sequence[int], destinations: Sequence[int], length: int) -> None:
        source, destination = self._on_each_device(sources), self._on_each_device(destinations)
        for tensor in self._tensors():
            tensor[destination[tensor.device], :, :length] = tensor[source[tensor.device], :, :length]

    def clear(self, rows: Sequence[int]) -> None:
        """Zero these rows, and give their memory back where that is possible."""
        if not rows:
            return
        places = self._on_each_device(rows)
        for tensor in self._tensors():
            memory, size = self._maps.get(id(tensor)), tensor[0].nbytes
            if memory is None or size % mmap.PAGESIZE:
                tensor.index_fill_(0, places[tensor.device], 0)
                continue
            for row in rows:
                memory.madvise(mmap.MADV_DONTNEED, row * size, size)

    def resized(self, rows: int, length: int, lengths: Sequence[int]) -> "KeyValues":
        """A store of another size with the first rows' tokens. This one is emptied layer by layer."""
        new = KeyValues(rows, length)
        self.arrays.clear()
        while self.layers:
            old = self.layers.pop(0)
            for before, after in zip(old, new.layer(len(new.layers), *old), strict=True):
                if self._maps.pop(id(before), None) is None:
                    longest = max(lengths, default=0)
                    after[: len(lengths), :, :longest] = before[: len(lengths), :, :longest]
                    continue
                for row, used in enumerate(lengths):  # What is not written takes no memory.
                    after[row, :, :used] = before[row, :, :used]
        return new


MASKED = -1e30
"""Finite, so that a part which a query cannot see gets the weight 0 and not NaN."""
MANY_KEYS, KEY_STEP = 128, 32


def round_size(rows: int) -> int:
    """The rows to multiply in place of these. oneDNN builds a kernel for each new shape, and keeps a megabyte."""
    step = 1 if rows <= 2 else 4 if rows <= 16 else 16 if rows <= 128 else 32
    return -(-rows // step) * step


class Slab(NamedTuple):
    """Neighbouring rows of a store, each with new tokens to add."""

    store: KeyValues
    first_row: int
    origins: Indices
    """The position of each row's first token."""
    lengths: Indices
    """The tokens that each holds already."""
    counts: Indices


class SharedPart(NamedTuple):
    """A prefix, and the new tokens that follow it."""

    store: KeyValues
    origin: int
    tokens: Indices
    ends: Indices
    """For each of those tokens, the position at which its row leaves the prefix."""


def _by_flash(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> list[Tensor]:
    mask = None if bias is None else bias.to(queries.dtype).clamp_min(torch.finfo(queries.dtype).min)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    outputs, sums = flash(queries, keys, values, attn_mask=mask, scale=1.0)
    return [outputs.float(), sums.unsqueeze(-1)]


def _part(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, softcap: float | None) -> list[Tensor]:
    """The outputs and the scores' log-sum-exp. All are [rows, key heads, tokens, width]; the queries are scaled."""
    if queries.device.type in TUNED_ON and softcap is None and keys.shape[-1] == values.shape[-1]:
        return _by_flash(queries, keys, values, bias)
    scores = queries.float() @ keys.float().mT  # Some models' are in the hundreds, where 16 bits step by 1 or 2.
    if softcap is not None:
        scores = scores.div_(softcap).tanh_().mul_(softcap)
    if bias is not None:
        scores += bias
    weights = scores.softmax(-1)
    sums = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return [(weights.to(values.dtype) @ values).float(), sums]


def _bias(keys: Indices, queries: Indices, ends: Indices, window: int | None, like: Tensor) -> Tensor | None:
    """[rows, 1, queries x group, keys] from positions: [rows, keys], and [rows, queries] for the other two."""
    visible = keys[:, None, :] < ends[:, :, None]
    if window is not None:
        visible &= queries[:, :, None] - keys[:, None, :] < window
    if visible.all():
        return None
    bias = to_device(np.where(visible, np.float32(0), np.float32(MASKED)), like.device)
    return bias.repeat_interleave(like.shape[-2], 1).unsqueeze(1)


class _SlabLayout(NamedTuple):
    tokens: slice
    rows: slice
    width: int
    """At least the longest row's tokens, new ones included."""
    new_rows: Tensor
    new_columns: Tensor
    padded: Tensor | None
    """[rows, most new tokens]: indices into the slab's tokens, unless all rows have equally many."""
    unpadded: Tensor | None
    bias: Tensor | None


def _lay_out(slab: Slab, first_token: int, ahead: Indices, window: int | None, like: Tensor) -> _SlabLayout:
    counts, steps = slab.counts, np.arange(slab.counts.max())
    is_real, clipped = steps < counts[:, None], np.minimum(steps, counts[:, None] - 1)
    columns, width = slab.lengths[:, None] + clipped, int((slab.lengths + counts).max())
    if width > MANY_KEYS:  # Fewer shapes, as in `round_size`.
        width = min(slab.store.length, -(-width // KEY_STEP) * KEY_STEP)
    keys = np.broadcast_to(np.arange(width), (len(counts), width))
    is_even, device, places = is_real.all(), like.device, (np.cumsum(counts) - counts)[:, None] + clipped
    return _SlabLayout(
        tokens=slice(first_token, first_token + int(counts.sum())),
        rows=slice(slab.first_row, slab.first_row + len(counts)),
        width=width,
        new_rows=to_device(slab.first_row + np.nonzero(is_real)[0], device),
        new_columns=to_device(columns[is_real], device),
        padded=None if is_even else to_device(places, device),
        unpadded=None if is_even else to_device(np.flatnonzero(is_real), device),
        bias=_bias(keys, columns, columns + 1 + ahead[first_token + places], window, like),
    )


class CachedPass:
    """One forward pass over new tokens, slab after slab. `Model.head_inputs` takes it in place of a `Batch`."""

    def __init__(
        self,
        tokens: Tensor,
        slabs: Sequence[Slab],
        shared: Sequence[SharedPart],
        slots: Tensor,
        filler: int = 0,
        memo: dict[object, Any] | None = None,
        contexts: Sequence[Indices] = (),
        both_ways: bool = False,
    ) -> None:
        """If any row has a picture, `contexts` has each row's tokens from its first through its new ones."""
        self.memo = {} if memo is None else memo
        """What the model keeps from pass to pass, since its weights stay as they are for as long as their keys do."""
        self.slabs, self.shared, self.slots, self.tree = slabs, shared, slots, self
        starts = np.concatenate([slab.origins + slab.lengths for slab in slabs])
        counts = np.concatenate([slab.counts for slab in slabs])
        self._positions = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        self._filler, self._contexts, self._counts = filler, contexts, counts
        self.has_pictures = bool(contexts)
        new = [context[-count:] for context, count in zip(contexts, counts, strict=False)]
        self.pictures = spans_in(np.concatenate(new)) if new else []
        self._ahead = tokens_ahead(self.pictures if both_ways else [], len(self._positions))
        positions = np.pad(self._positions, (0, self._filler))
        self.tokens = torch.cat([tokens, tokens[-1:].expand(self._filler)])[None]
        self.positions = to_device(positions, tokens.device)[None]
        self.lengths = self.positions + 1
        self._layer = 0
        self._layouts: dict[object, tuple[list[_SlabLayout], list[tuple[Tensor | slice, Tensor | None]]]] = {}

    def grid_positions(self) -> Indices:
        rows = [
            grid_positions(spans_in(tokens), np.arange(len(tokens)), np.full(len(tokens), len(tokens)))[:, -count:]
            for tokens, count in zip(self._contexts, self._counts, strict=True)
        ]
        return np.pad(np.concatenate(rows, 1), ((0, 0), (0, self._filler)))[:, None]

    def _lay_out_part(self, part: SharedPart, window: int | None, like: Tensor) -> tuple[Tensor | slice, Tensor | None]:
        keys = np.arange(part.origin, part.ends.max())
        bias = _bias(keys[None], self._positions[part.tokens][None], part.ends[None], window, like)
        return slice(None) if len(part.tokens) == len(self._positions) else to_device(part.tokens, like.device), bias

    def _own(self, slab: Slab, layout: _SlabLayout, inputs: Sequence[Tensor], softcap: float | None) -> list[Tensor]:
        queries, new_keys, new_values = (each[layout.tokens] for each in inputs)
        keys, values = slab.store.layer(self._layer, new_keys, new_values)
        keys[layout.new_rows, :, layout.new_columns] = new_keys
        values[layout.new_rows, :, layout.new_columns] = new_values
        rows, group = len(slab.counts), queries.shape[2]
        queries = queries.unflatten(0, (rows, -1)) if layout.padded is None else queries[layout.padded]
        seen = keys[layout.rows, :, : layout.width], values[layout.rows, :, : layout.width]
        results = _part(queries.transpose(1, 2).flatten(2, 3), *seen, layout.bias, softcap)
        results = [each.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1) for each in results]
        return results if layout.unpadded is None else [each[layout.unpadded] for each in results]

    def attend(self, inputs: Sequence[Tensor], window: int | None, scale: float, softcap: float | None) -> Tensor:
        """Add the next layer's keys and values, and attend.

        The queries, keys and values are [1, heads, tokens, width], and the result is [1, tokens, heads, width].
        """
        queries, keys, values = (each[0, :, : len(self._positions)].transpose(0, 1) for each in inputs)
        queries = (queries * scale).unflatten(1, (keys.shape[1], -1))  # [tokens, key heads, group, width]
        group, kind = queries.shape[2], (window, queries.shape[2], queries.device)
        if kind not in self._layouts:
            firsts = np.cumsum([0, *(slab.counts.sum() for slab in self.slabs)]).tolist()
            own = [_lay_out(*each, self._ahead, window, queries) for each in zip(self.slabs, firsts, strict=False)]
            self._layouts[kind] = own, [self._lay_out_part(part, window, queries) for part in self.shared]
        layouts, parts = self._layouts[kind]
        results = [self._own(*each, (queries, keys, values), softcap) for each in zip(self.slabs, layouts, strict=True)]
        outputs, sums = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
        for part, (tokens, bias) in zip(self.shared, parts, strict=True):
            seen = (each[:, :, : part.ends.max() - part.origin] for each in part.store.layers[self._layer])
            found = _part(queries[tokens].transpose(0, 1).flatten(1, 2)[None], next(seen), next(seen), bias, softcap)
            part_outputs, part_sums = (each[0].unflatten(1, (-1, group)).transpose(0, 1) for each in found)
            outputs[tokens] = outputs[tokens].lerp(part_outputs, (part_sums - sums[tokens]).sigmoid())
            sums[tokens] = torch.logaddexp(sums[tokens], part_sums)
        self._layer += 1
        return pad(outputs.flatten(1, 2).to(values.dtype), (0, 0, 0, 0, 0, self._filler))[None].contiguous()
