"""Attention over a pack's prefix tree, forward and back, tile by tile as in FlashAttention.

A key is seen by the queries from itself to the end of its subtree. All that depends on the tree is in one table on the
device, so the launches depend on the number of tokens alone. Every sum has a fixed order, so a step repeats exactly.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from luthier.kernels.batch import Tree
from luthier.kernels.gpu.attention import counted_off, head_sizes
from luthier.kernels.llama import Heads

TILE, ENTRY = tl.constexpr(64), tl.constexpr(3)
"""The table has each token's subtree end, then each token's position, then entries, then lists of tiles.

An entry is a tile and a range. For each tile of queries, the range is its list of key tiles. For each tile of keys, it
is that tile's shares. For each share, it is a part of that tile's list of query tiles: a shared prefix is seen by
every tile, and one program would take too long over it.
"""
SHARES_PER_TILE = 2
LOG_2 = tl.constexpr(math.log(2))
"""The kernels take powers of 2, so their `scale` is the model's divided by this."""
LAUNCH = {"num_warps": 4, "num_stages": 2}


def _tiles_seen(ends: NDArray[np.int32], positions: NDArray[np.int32], window: int) -> NDArray[np.bool_]:
    """[tiles of queries, tiles of keys], from [tiles, tokens]."""
    tiles = len(ends)
    sees = np.tri(tiles, dtype=bool) & (ends.max(1) > TILE.value * np.arange(tiles)[:, None])
    return sees & (positions.min(1)[:, None] - positions.max(1) < window) if window else sees


def table_of(tree: Tree, window: int, tokens: int) -> NDArray[np.int32]:
    """Its size follows from `tokens`. Those beyond the tree's own see nothing, and nothing sees them."""
    tiles = -(-tokens // TILE.value)
    of_tokens = np.zeros((2, tiles * TILE.value), np.int32)
    of_tokens[:, : len(tree.positions)] = tree.subtree_ends, tree.positions
    sees = _tiles_seen(of_tokens[0].reshape(tiles, -1), of_tokens[1].reshape(tiles, -1), window)
    lists = np.concatenate([np.nonzero(sees)[1], np.nonzero(sees.T)[1]])

    seen_by, longest_share = sees.sum(0), -(-len(lists) // (2 * tiles))
    shares = -(-seen_by // longest_share)
    owners, numbers = counted_off(shares)
    entries = np.zeros(((2 + SHARES_PER_TILE) * tiles, ENTRY.value), np.int32)
    sizes = np.concatenate([sees.sum(1), np.minimum(seen_by[owners] - numbers * longest_share, longest_share)])
    ends = of_tokens.size + entries.size + np.cumsum(sizes)
    ranges = np.stack([np.concatenate([np.arange(tiles), owners]), ends - sizes, ends], 1)
    entries[:tiles], entries[2 * tiles : tiles + len(ranges)] = ranges[:tiles], ranges[tiles:]
    entries[tiles : 2 * tiles] = np.stack([np.arange(tiles), np.cumsum(shares) - shares, np.cumsum(shares)], 1)
    lists = np.pad(lists, (0, tiles * (tiles + 1) - len(lists)))
    return np.concatenate([of_tokens.ravel(), entries.ravel(), lists], dtype=np.int32)


@triton.jit
def _entry(table: tl.tensor, tokens: tl.tensor, KIND: tl.constexpr) -> tuple:
    """This program's: the tile's tokens, and the range."""
    tiles = tl.cdiv(tokens, TILE)
    entry = table + 2 * tiles * TILE + (KIND * tiles + tl.program_id(0)) * ENTRY
    return tl.load(entry) * TILE + tl.arange(0, TILE), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _places(
    rows: tl.tensor, tokens: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tuple:
    """Where one head of these tokens is, in a matrix whose rows have `HEADS`, and which of those places exist."""
    columns = tl.arange(0, PADDED)[None, :]
    return (rows.to(tl.int64)[:, None] * HEADS + head) * WIDTH + columns, (rows[:, None] < tokens) & (columns < WIDTH)


@triton.jit
def _read(
    matrix: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    places, is_real = _places(rows, tokens, head, HEADS, WIDTH, PADDED)
    return tl.load(matrix + places, is_real, 0.0)


@triton.jit
def _sees(table: tl.tensor, tokens: tl.tensor, queries: tl.tensor, keys: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    sees = (keys <= queries) & (queries < tl.load(table + keys))
    if WINDOW:
        positions = table + tl.cdiv(tokens, TILE) * TILE
        sees &= tl.load(positions + queries) - tl.load(positions + keys) < WINDOW
    return sees


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    out: tl.tensor,
    log_sums: tl.tensor,
    joined: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    ALL: tl.constexpr = (GROUP + 2) * KEY_HEADS
    rows, first, last = _entry(table, tokens, 0)
    head = tl.program_id(1)
    key_head, queries = GROUP * KEY_HEADS + head // GROUP, _read(joined, rows, tokens, head, ALL, WIDTH, PADDED)
    # Finite, so that a tile which a query cannot see is wiped out by the next, and leaves no NaN.
    largest, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, PADDED], tl.float32)
    for at in range(first, last):
        others = tl.load(table + at) * TILE + tl.arange(0, TILE)
        scores = tl.dot(queries, tl.trans(_read(joined, others, tokens, key_head, ALL, WIDTH, PADDED))) * scale
        scores = tl.where(_sees(table, tokens, rows[:, None], others[None, :], WINDOW), scores, -1e30)
        earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - largest[:, None]), tl.exp2(earlier - largest)
        total = total * fading + tl.sum(weights, 1)
        values = _read(joined, others, tokens, key_head + KEY_HEADS, ALL, WIDTH, PADDED)
        sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None])
    total = tl.maximum(total, 1.0)
    places, is_real = _places(rows, tokens, head, GROUP * KEY_HEADS, WIDTH, PADDED)
    tl.store(out + places, sums / total[:, None], is_real)
    tl.store(log_sums + head * tl.cdiv(tokens, TILE) * TILE + rows, largest + tl.log2(total))


@triton.jit(do_not_specialize=["tokens"])
def _to_queries(
    grad_joined: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    log_sums: tl.tensor,
    joined: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """It also leaves `means`: for each query, the mean gradient of its weights."""
    ALL: tl.constexpr = (GROUP + 2) * KEY_HEADS
    rows, first, last = _entry(table, tokens, 0)
    head = tl.program_id(1)
    key_head, queries = GROUP * KEY_HEADS + head // GROUP, _read(joined, rows, tokens, head, ALL, WIDTH, PADDED)
    grads = _read(grad, rows, tokens, head, GROUP * KEY_HEADS, WIDTH, PADDED)
    outputs, own = _read(out, rows, tokens, head, GROUP * KEY_HEADS, WIDTH, PADDED), head * tl.cdiv(tokens, TILE) * TILE
    mean, log_sum = tl.sum(grads.to(tl.float32) * outputs.to(tl.float32), 1), tl.load(log_sums + own + rows)
    tl.store(means + own + rows, mean)
    sums = tl.zeros([TILE, PADDED], tl.float32)
    for at in range(first, last):
        others = tl.load(table + at) * TILE + tl.arange(0, TILE)
        keys = _read(joined, others, tokens, key_head, ALL, WIDTH, PADDED)
        values = _read(joined, others, tokens, key_head + KEY_HEADS, ALL, WIDTH, PADDED)
        scores = tl.dot(queries, tl.trans(keys)) * scale - log_sum[:, None]
        weights = tl.exp2(tl.where(_sees(table, tokens, rows[:, None], others[None, :], WINDOW), scores, -1e30))
        sums = tl.dot((weights * (tl.dot(grads, tl.trans(values)) - mean[:, None])).to(keys.dtype), keys, sums)
    places, is_real = _places(rows, tokens, head, ALL, WIDTH, PADDED)
    tl.store(grad_joined + places, sums * (scale * LOG_2), is_real)


@triton.jit(do_not_specialize=["tokens"])
def _to_keys(
    shares: tl.tensor,
    means: tl.tensor,
    grad: tl.tensor,
    log_sums: tl.tensor,
    joined: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One share of the gradients of a tile's keys and values."""
    ALL: tl.constexpr = (GROUP + 2) * KEY_HEADS
    rows, first, last = _entry(table, tokens, 2)
    if first == last:
        return
    key_head = tl.program_id(1)
    keys = _read(joined, rows, tokens, GROUP * KEY_HEADS + key_head, ALL, WIDTH, PADDED)
    values = _read(joined, rows, tokens, (GROUP + 1) * KEY_HEADS + key_head, ALL, WIDTH, PADDED)
    of_keys, of_values = tl.zeros([TILE, PADDED], tl.float32), tl.zeros([TILE, PADDED], tl.float32)
    for at in range((last - first) * GROUP):
        others, head = tl.load(table + first + at // GROUP) * TILE + tl.arange(0, TILE), key_head * GROUP + at % GROUP
        queries = _read(joined, others, tokens, head, ALL, WIDTH, PADDED)
        grads = _read(grad, others, tokens, head, GROUP * KEY_HEADS, WIDTH, PADDED)
        own = head * tl.cdiv(tokens, TILE) * TILE + others[None, :]
        scores = tl.dot(keys, tl.trans(queries)) * scale - tl.load(log_sums + own)
        weights = tl.exp2(tl.where(_sees(table, tokens, others[None, :], rows[:, None], WINDOW), scores, -1e30))
        of_values = tl.dot(weights.to(grads.dtype), grads, of_values)
        grad_scores = weights * (tl.dot(values, tl.trans(grads)) - tl.load(means + own))
        of_keys = tl.dot(grad_scores.to(queries.dtype), queries, of_keys)
    shares += (tl.program_id(0).to(tl.int64) * 2 * KEY_HEADS + key_head) * TILE * PADDED
    shares += tl.arange(0, TILE)[:, None] * PADDED + tl.arange(0, PADDED)[None, :]
    tl.store(shares, of_keys * (scale * LOG_2))
    tl.store(shares + KEY_HEADS * TILE * PADDED, of_values)


@triton.jit(do_not_specialize=["tokens"])
def _sum_shares(
    grad_joined: tl.tensor,
    shares: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    rows, first, last = _entry(table, tokens, 1)
    head, sums = tl.program_id(1).to(tl.int64), tl.zeros([TILE, PADDED], tl.float32)
    within = tl.arange(0, TILE)[:, None] * PADDED + tl.arange(0, PADDED)[None, :]
    for share in range(first, last):
        sums += tl.load(shares + (share * 2 * KEY_HEADS + head) * TILE * PADDED + within)
    places, is_real = _places(rows, tokens, GROUP * KEY_HEADS + head, (GROUP + 2) * KEY_HEADS, WIDTH, PADDED)
    tl.store(grad_joined + places, sums, is_real)


def attend(joined: Tensor, heads: Heads, table: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and the logarithms of the softmax's sums. A row of `joined` has its queries, keys and values."""
    tokens, tiles, sizes = len(joined), -(-len(joined) // TILE.value), head_sizes(joined, heads)
    count = sizes.key_heads * sizes.group
    out, log_sums = (
        joined.new_empty(tokens, count * heads.width),
        joined.new_empty(count, tiles * TILE.value, dtype=torch.float32),
    )
    _forward[(tiles, count)](
        out, log_sums, joined, table, tokens, heads.scale / LOG_2.value, heads.window, *sizes, **LAUNCH
    )
    return out, log_sums


def attend_backward(grad: Tensor, out: Tensor, log_sums: Tensor, joined: Tensor, heads: Heads, table: Tensor) -> Tensor:
    """The gradient of `joined`."""
    tokens, tiles, sizes = len(joined), -(-len(joined) // TILE.value), head_sizes(joined, heads)
    grad_joined, means = torch.empty_like(joined), torch.empty_like(log_sums)
    shares = log_sums.new_empty(SHARES_PER_TILE * tiles, 2 * heads.key_heads, TILE.value, sizes.padded)
    common = grad, log_sums, joined, table, tokens, heads.scale / LOG_2.value, heads.window, *sizes
    _to_queries[(tiles, len(log_sums))](grad_joined, means, out, *common, **LAUNCH)
    _to_keys[(len(shares), heads.key_heads)](shares, means, *common, **LAUNCH)
    _sum_shares[(tiles, 2 * heads.key_heads)](grad_joined, shares, table, tokens, *sizes)
    return grad_joined
