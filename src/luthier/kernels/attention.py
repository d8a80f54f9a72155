"""The attention function that Transformers calls in place of its own, and its choice of kernel."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.flex import flex_tree_attention
from luthier.kernels.tree import Tree
from luthier.kernels.tree_attention import blockwise_attention
from luthier.kernels.varlen import varlen_attention

HARMLESS_TENSORS = {"position_ids", "cache_position", "input_ids"}
LONG_ROW = 2048
"""Beyond this, a block's scores no longer fit a CPU's cache, and torch's own tiled kernel is faster."""


class Unsupported(Exception):
    """The model asks for something that tree attention does not do."""


def _is_one_long_row(tree: Tree, window: int | None) -> bool:
    size = len(tree.positions)
    return bool(LONG_ROW < size <= (window or size) and tree.positions[-1] == size - 1)


def attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    luthier_tree: Tree | CachedPass | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    flex: bool = False,
    varlen: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    if luthier_tree is None:
        raise Unsupported("its layers do not pass arguments on to their attention function")
    unknown = [name for name, item in others.items() if isinstance(item, Tensor) and name not in HARMLESS_TENSORS]
    if unknown or attention_mask is not None:
        raise Unsupported(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(luthier_tree, CachedPass):
        with torch.autocast(value.device.type, enabled=False):
            new = query.to(value.dtype), key.to(value.dtype), value
            return luthier_tree.attend(new, sliding_window, scale, softcap), None
    luthier_tree.windows_seen.add(sliding_window)
    inputs = query.to(value.dtype), key.to(value.dtype), value, luthier_tree, sliding_window, scale
    is_plain = not dropout and softcap is None and value.shape[-1] == key.shape[-1]
    with torch.autocast(value.device.type, enabled=False):
        if varlen and is_plain:
            return varlen_attention(*inputs), None
        if flex and not dropout:
            return flex_tree_attention(*inputs, softcap), None
        if value.device.type == "cpu" and _is_one_long_row(luthier_tree, sliding_window) and is_plain:
            output = scaled_dot_product_attention(*inputs[:3], is_causal=True, scale=scale, enable_gqa=True)
            return output.transpose(1, 2).contiguous(), None
        return blockwise_attention(*inputs, softcap, dropout), None


@cache
def registered(*, flex: bool, varlen: bool) -> str:
    """The name under which Transformers knows `attend` with these kernels allowed."""
    name = f"luthier_tree_{flex:d}{varlen:d}"
    # A compiled block would otherwise be compiled again for each shape of tree.
    AttentionInterface.register(name, torch.compiler.disable(partial(attend, flex=flex, varlen=varlen)))
    return name
