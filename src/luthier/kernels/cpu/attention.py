"""Attention on the CPU kernels: over a pack's prefix tree, within texts or tiles, and over the engine's cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from luthier.kernels.batch import Tree
from luthier.kernels.cached_attention import CachedPass, KeyValues
from luthier.kernels.cpu.library import Array, as_array, as_tensor, empty_like, kernels, use_torch_threads
from luthier.kernels.llama import Heads


class Attended(NamedTuple):
    """Each matrix is [tokens, heads x width]."""

    out: Array
    log_sums: Array
    queries: Array
    keys: Array
    values: Array


class TreeAttention:
    def __init__(self, tree: Tree) -> None:
        self._tree: tuple[Array | None, ...]
        self._tree = tree.positions.astype(np.int32), tree.subtree_ends.astype(np.int32), None, None

    def forward(self, layer: int, heads: Heads, queries: Array, keys: Array, values: Array) -> Attended:
        log_sums = np.empty(queries.size // heads.width, np.float32)
        attended = Attended(empty_like(queries), log_sums, queries, keys, values)
        kernels().attend(*attended, *self._tree, heads)
        return attended

    def backward(self, heads: Heads, attended: Attended, grad: Array) -> list[Array]:
        """The gradients of the queries, the keys and the values."""
        grads = [empty_like(each) for each in (attended.queries, attended.keys, attended.values)]
        kernels().attend_backward(*attended, *self._tree, heads, grad, *grads)
        return grads


class TextAttention(TreeAttention):
    """Texts stand one after another, and a token sees all of its own."""

    def __init__(self, lengths: Array, bias_at: Callable[[Array], Array] | None = None) -> None:
        """`bias_at` gives what is added to the scores, [heads, distances], from a key's place less a query's."""
        ends = np.repeat(np.cumsum(lengths), lengths).astype(np.int32)
        starts = ends - np.repeat(lengths, lengths).astype(np.int32)
        reach = len(ends) + kernels().KEY_ROWS
        bias = bias_at(np.arange(-reach, reach + 1)) if bias_at else None
        self._tree = np.arange(len(ends), dtype=np.int32) - starts, ends, starts, bias


def _arrays(store: KeyValues, layer: int) -> list[Array]:
    """A layer's keys and values, each [rows x key heads x length, width]."""
    if layer not in store.arrays:
        store.arrays[layer] = [as_array(each.flatten(0, 2)) for each in store.layers[layer]]
    return store.arrays[layer]


class CacheAttention:
    """Each row's new tokens are a run, which attends to spans of the stores: its prefixes, and then its own tokens."""

    def __init__(self, cached: CachedPass, key_heads: int) -> None:
        self._positions = cached.positions[0].numpy().astype(np.int32)
        self._stores: list[KeyValues] = [cached.slabs[0].store, *(part.store for part in cached.shared)]
        assert all(slab.store is self._stores[0] for slab in cached.slabs)
        ends = [dict(zip(part.tokens.tolist(), part.ends.tolist(), strict=True)) for part in cached.shared]
        runs, spans, places = [], list[tuple[int, ...]](), list[int]()
        room = self._stores[0].length
        for slab in cached.slabs:
            columns = (each.tolist() for each in (slab.origins, slab.lengths, slab.counts))
            for row, (origin, length, count) in enumerate(zip(*columns, strict=True), slab.first_row):
                first_token, first_span, start = len(places), len(spans), row * key_heads * room
                for number, (part, end) in enumerate(zip(cached.shared, ends, strict=True), 1):
                    if first_token in end:
                        spans.append((number, 0, part.store.length, part.origin, end[first_token] - part.origin))
                spans.append((0, start, room, origin, length + count))
                runs.append((first_token, count, first_span, len(spans) - first_span))
                places += range(start + length, start + length + count)
        self._tables = [np.array(table, np.int32).ravel() for table in (runs, spans)]
        self._places = (np.array(places)[:, None] + room * np.arange(key_heads)).ravel()

    def forward(self, layer: int, heads: Heads, queries: Array, keys: Array, values: Array) -> Attended:
        if layer == len(self._stores[0].layers):
            like = as_tensor(keys).unflatten(1, (heads.key_heads, heads.width))
            self._stores[0].layer(layer, like, like)
        stored = [array for store in self._stores for array in _arrays(store, layer)]
        for store, new in zip(stored, (keys, values), strict=False):
            store[self._places] = new.reshape(-1, heads.width)[: len(self._places)]
        out = empty_like(queries)
        out[len(self._places) // heads.key_heads :] = 0  # The pass's filler.
        kernels().attend_cached(out, queries, self._positions[: len(queries)], heads, *self._tables, stored)
        return Attended(out, np.empty(0), queries, keys, values)


def attend_within_tiles(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """For a frozen vision tower, as Transformers calls it: [tiles, heads, patches, width] each, with no mask."""
    use_torch_threads()
    tiles, heads, patches, width = query.shape
    inputs = (as_array(each.transpose(1, 2).reshape(tiles * patches, -1).contiguous()) for each in (query, key, value))
    attended = TextAttention(np.full(tiles, patches)).forward(0, Heads(heads, width, scaling, 0), *inputs)
    return as_tensor(attended.out).view(tiles, patches, heads, width), None
