"""Attention over the engine's cache, in one kernel for all rows, however many prefixes they share.

A table of integers tells the kernel where everything is, by address. A store has a single "layer" here, whose heads
are those of all layers, so that moving a row is one copy.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from luthier.kernels.cached_attention import CachedPass, KeyValues
from luthier.kernels.gpu.rowwise import power_of_2
from luthier.kernels.llama import Heads
from luthier.sequences.packs import Indices

WIDEST_HEAD, FEWEST_ROWS, MOST_ROWS = 128, 16, 64
"""Rows of a tile are its tokens times the heads that share keys. Tensor cores take no fewer than 16."""
ENTRY = tl.constexpr(5)
"""The integers in each entry of the table. There are three kinds:

- For each token, where its keys and its values go, and how many tokens a head has room for there.
- For each tile, its first token, how many it has, the first's position, and its first and last span's entry.
- For each span, the same as for a token, then the position of its first key, and how many it has.
"""


@triton.jit
def _heads_at(entry: tl.tensor, like: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """Where a head's keys and values begin, by a token's or a span's entry."""
    keys = tl.multiple_of(tl.load(entry).to(like.dtype), 16)
    values = tl.multiple_of(tl.load(entry + 1).to(like.dtype), 16)
    skipped = head * tl.load(entry + 2) * WIDTH
    return keys + skipped, values + skipped


@triton.jit(do_not_specialize=["layer"])
def _keep(
    joined: tl.tensor,
    table: tl.tensor,
    layer: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    if tl.load(table + token * ENTRY) == 0:  # A filler has no address.
        return
    keys, values = _heads_at(table + token * ENTRY, joined, layer * KEY_HEADS + head, WIDTH)
    is_real = columns < WIDTH
    new = joined + ((token * (GROUP + 2) + GROUP) * KEY_HEADS + head) * WIDTH + columns
    tl.store(keys + columns, tl.load(new, is_real), is_real)
    tl.store(values + columns, tl.load(new + KEY_HEADS * WIDTH, is_real), is_real)


@triton.jit(do_not_specialize=["tokens", "layer", "window"])
def _attend(
    out: tl.tensor,
    joined: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    layer: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, head = table + (tokens + tl.program_id(0)) * ENTRY, tl.program_id(1)
    count, first_position = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    steps, columns = tl.arange(0, ROWS)[:, None] // GROUP, tl.arange(0, PADDED)[None, :]
    token, is_real = tl.load(tile) + steps, (steps < count) & (columns < WIDTH)
    within_token = (head * GROUP + tl.arange(0, ROWS)[:, None] % GROUP) * WIDTH + columns
    queries = tl.load(joined + token * (GROUP + 2) * KEY_HEADS * WIDTH + within_token, is_real, 0.0)

    # Finite, so that a block which a query cannot see is wiped out by the next, and leaves no NaN.
    largest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED], tl.float32)
    for number in range(tl.load(tile + 3).to(tl.int32), tl.load(tile + 4).to(tl.int32)):
        span = table + number * ENTRY
        keys, values = _heads_at(span, joined, layer * KEY_HEADS + head, WIDTH)
        position = first_position - tl.load(span + 3).to(tl.int32)
        end = tl.minimum(tl.load(span + 4).to(tl.int32), position + count)
        for start in range(tl.maximum(0, position - window + 1), end, KEYS):
            places = start + tl.arange(0, KEYS)
            offsets, is_stored = places[:, None] * WIDTH + columns, (places[:, None] < end) & (columns < WIDTH)
            scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, is_stored, 0.0))) * scale
            behind = position + steps - places[None, :]
            scores = tl.where((places[None, :] < end) & (behind >= 0) & (behind < window), scores, -1e30)
            earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - largest[:, None]), tl.exp2(earlier - largest)
            total = total * fading + tl.sum(weights, 1)
            sums = tl.dot(weights.to(queries.dtype), tl.load(values + offsets, is_stored, 0.0), sums * fading[:, None])
    tl.store(out + token * GROUP * KEY_HEADS * WIDTH + within_token, sums / tl.maximum(total, 1.0)[:, None], is_real)


class Shape(NamedTuple):
    """Of a pass, as far as its launches depend on it."""

    tokens: int
    tiles: int
    tile_rows: int


def _addresses(store: KeyValues, rows: Indices, columns: Indices | int) -> list[Indices]:
    """The first three integers of an entry."""
    keys, values = store.layers[0]
    offsets = (rows * keys.stride(0) + columns * keys.stride(2)) * keys.itemsize
    return [keys.data_ptr() + offsets, values.data_ptr() + offsets, np.full(len(rows), store.length)]


def counted_off(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts[row]` things of each row: their row, and their number within it."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def table_of(cached: CachedPass, group: int, filled_to: int | None = None) -> tuple[Indices, Shape]:
    """With `filled_to`, it has that many tokens and tiles, and one of a few sizes."""
    store = cached.slabs[0].store
    columns = [(slab.first_row + np.arange(len(slab.counts)), *slab[2:]) for slab in cached.slabs]
    homes, origins, lengths, counts = map(np.concatenate, zip(*columns, strict=True))
    first_tokens, (token_rows, steps) = np.cumsum(counts) - counts, counted_off(counts)
    places = np.stack(_addresses(store, homes[token_rows], lengths[token_rows] + steps), 1)

    spans, owners = [np.stack([*_addresses(store, homes, 0), origins, lengths + counts], 1)], [np.arange(len(counts))]
    for part in cached.shared:
        is_first = steps[part.tokens] == 0
        owners.append(token_rows[part.tokens[is_first]])
        zeros = np.zeros_like(owners[-1])
        ends = part.ends[is_first] - part.origin
        spans.append(np.stack([*_addresses(part.store, zeros, 0), zeros + part.origin, ends], 1))
    order = np.argsort(owner := np.concatenate(owners), kind="stable")

    tile_rows = max(power_of_2(group), FEWEST_ROWS if counts.max() * group <= FEWEST_ROWS else MOST_ROWS)
    per_tile = tile_rows // group
    rows, numbers = counted_off(-(-counts // per_tile))
    shape, skipped = Shape(filled_to or len(places), filled_to or len(rows), tile_rows), numbers * per_tile
    edges = shape.tokens + shape.tiles + np.searchsorted(owner[order], np.arange(len(counts) + 1))
    tiles = (
        first_tokens[rows] + skipped,
        np.minimum(counts[rows] - skipped, per_tile),
        (origins + lengths)[rows] + skipped,
    )

    size = power_of_2(max(int(edges[-1]), 8 * filled_to)) if filled_to else edges[-1]
    table = np.zeros((size, ENTRY.value), np.int64)
    table[: len(places), :3] = places
    table[shape.tokens : shape.tokens + len(rows)] = np.stack([*tiles, edges[rows], edges[rows + 1]], 1)
    table[edges[0] : edges[-1]] = np.concatenate(spans)[order]
    return table, shape


class HeadSizes(NamedTuple):
    key_heads: int
    group: int
    """The query heads that share one of those."""
    width: int
    padded: int


def head_sizes(joined: Tensor, heads: Heads) -> HeadSizes:
    group = joined.shape[1] // (heads.key_heads * heads.width) - 2
    return HeadSizes(heads.key_heads, group, heads.width, max(16, power_of_2(heads.width)))


def attend_cached(joined: Tensor, layer: int, heads: Heads, table: Tensor, shape: Shape) -> Tensor:
    """Store the new keys and values, and attend. A row of `joined` has a token's queries, keys and values."""
    sizes = head_sizes(joined, heads)
    out = joined.new_empty(shape.tokens, sizes.group * heads.key_heads * heads.width)
    _keep[(shape.tokens, heads.key_heads)](joined, table, layer, *sizes, num_warps=1)
    settings = shape.tokens, layer, heads.window or 2**30, heads.scale * math.log2(math.e)
    _attend[(shape.tiles, heads.key_heads)](out, joined, table, *settings, *sizes, shape.tile_rows, 64, num_stages=3)
    return out


def make_room(store: KeyValues, layers: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
    if not store.layers:
        like = torch.empty(0, layers * heads.key_heads, heads.width, dtype=dtype, device=device)
        store.layer(0, like, like)
