"""Tree attention as one FlexAttention kernel, for CUDA. On a CPU it has only a forward pass."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from luthier.kernels.batch import Tree, to_device
from luthier.sequences.packs import Indices

TILE, NARROWEST_HEAD, MOST_VARIANTS = 128, 16, 64


def padded_tree(tree: Tree, window: int | None) -> tuple[Indices, Indices, Indices]:
    """Subtree ends, positions, and the first position that each key is out of reach for. Padding sees only itself.

    Whole tiles, and at least two, keep the compiler to one variant of the kernel for all pack sizes.
    """
    size = len(tree.positions)
    padding = np.arange(size, max(2, -(-size // TILE)) * TILE)
    positions = np.concatenate([tree.positions, np.zeros_like(padding)])
    return np.concatenate([tree.subtree_ends, padding + 1]), positions, positions + (window or size)


def tiles(ends: Indices, positions: Indices, reach: Indices) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[query tiles, key tiles]: those that need the mask, and those in which every query sees every key."""
    ends, positions, reach = (each.reshape(-1, TILE) for each in (ends, positions, reach))
    starts = np.arange(len(ends)) * TILE
    queries = starts[:, None]
    some = (starts <= queries) & (queries < ends.max(1)) & (positions.min(1)[:, None] < reach.max(1))
    every = (starts < queries) & (queries + TILE <= ends.min(1)) & (positions.max(1)[:, None] < reach.min(1))
    return some & ~every, every


def _block_mask(tree: Tree, window: int | None, device: torch.device) -> Any:
    """The tree's mask, built on the host: `create_block_mask` would try every pair of tokens on the device."""
    from torch.nn.attention.flex_attention import BlockMask

    arrays = padded_tree(tree, window)
    ends, positions, reach = (to_device(each.astype(np.int32), device) for each in arrays)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

    lists: list[Any] = [
        to_device(part.astype(np.int32)[None, None], device)
        for chosen in tiles(*arrays)
        for part in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
    ]
    options: dict[str, Any] = {"BLOCK_SIZE": TILE, "mask_mod": sees, "seq_lengths": (len(ends), len(ends))}
    return BlockMask.from_kv_blocks(*lists, **options)


@cache
def _kernel(compiled: bool) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    if not compiled:
        return flex_attention
    # With fullgraph, a failure to compile is an error, and not a silent fall to dense attention.
    kernel = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS)(kernel)


def flex_tree_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: Tree, window: int | None, scale: float, cap: float | None
) -> Tensor:
    """Tree attention through FlexAttention: [1, heads, tokens, width] each, to [1, tokens, heads, width]."""
    device, size = value.device, query.shape[2]
    mask = tree.once(("flex", window, device), lambda: _block_mask(tree, window, device))
    padded = [torch.nn.functional.pad(each, (0, 0, 0, mask.seq_lengths[0] - size)) for each in (query, key, value)]

    # A plain number would become a symbol under dynamic shapes, which the kernel cannot take.
    limit = tree.once(("cap", cap, device), lambda: torch.full((), cap or 0.0, device=device))

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / limit) * limit

    kernel = _kernel(device.type == "cuda")
    output = kernel(*padded, score_mod=capped if cap else None, block_mask=mask, scale=scale, enable_gqa=True)
    return output[:, :, :size].transpose(1, 2).contiguous()
