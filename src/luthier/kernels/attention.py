"""The attention function that Transformers calls, its choice of kernel, and the plain kernel for any device."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from luthier.kernels.batch import Block, Tree
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.varlen import Efficient, Flash, varlen_attention

MOST_KEYS_KEPT = 768
"""Blocks with more keys recompute their probabilities in the backward pass, so memory is linear in length."""


class _Settings(NamedTuple):
    blocks: list[Block]
    scale: float
    cap: float | None
    dropout: float


def _select(keys: Tensor, block: Block) -> Tensor:
    return keys[:, block.keys] if isinstance(block.keys, slice) else keys.index_select(1, block.keys)


def _add_product(total: Tensor, block: Block, left: Tensor, right: Tensor) -> None:
    if isinstance(block.keys, slice):
        total[:, block.keys] += left @ right
    else:
        total.index_add_(1, block.keys, (left @ right).to(total.dtype))


def _probabilities(queries: Tensor, keys: Tensor, block: Block, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """A block's attention probabilities, and the slope of the soft cap if there is one."""
    # Some models' scores are in the hundreds, where 16 bits cannot tell them apart to within 1.
    wide = torch.promote_types(keys.dtype, torch.float32)
    scores, slope = queries.to(wide) @ keys.to(wide).mT, None
    if cap is not None:
        squashed = scores.div_(cap).tanh_()
        scores, slope = squashed * cap, (1 - squashed.square()).to(keys.dtype)
    by_token = scores.view(len(scores), block.end - block.start, -1, scores.shape[-1])
    by_token[..., -block.bias.shape[-1] :] += block.bias
    return scores.softmax(-1).to(keys.dtype), slope


def _grouped(by_token: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, width] to [key heads, tokens, group, width]: heads that share keys share one product."""
    return by_token.unflatten(1, (key_heads, -1)).transpose(0, 1)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, settings: _Settings) -> Tensor:
        grouped = _grouped(query, len(key))
        queries = torch.mul(grouped, settings.scale, out=query.new_empty(grouped.shape))
        key, value = key.contiguous(), value.contiguous()
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        outputs = _grouped(output, len(key))
        kept: list[Tensor | None] = []
        for block in settings.blocks:
            rows = slice(block.start, block.end)
            weights, _ = _probabilities(queries[:, rows].flatten(1, 2), _select(key, block), block, settings.cap)
            keep = settings.cap is None and weights.shape[-1] <= MOST_KEYS_KEPT and any(ctx.needs_input_grad)
            survivors = torch.rand_like(weights, dtype=torch.float32) >= settings.dropout if settings.dropout else None
            kept += [weights if keep else None, survivors]
            if survivors is not None:
                weights = weights * survivors / (1 - settings.dropout)
            outputs[:, rows] = (weights @ _select(value, block)).view_as(outputs[:, rows])
        ctx.save_for_backward(queries, key, value, *kept)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        queries, key, value, *kept = ctx.saved_tensors
        settings: _Settings = ctx.settings
        grads = _grouped(grad, len(key)).contiguous()
        grad_query = grad.new_empty(*grad.shape[:2], key.shape[-1])
        grad_queries = _grouped(grad_query, len(key))
        # A shared prefix collects from many blocks, so these sums are kept in fp32.
        grad_key, grad_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for block, weights, survivors in zip(settings.blocks, kept[::2], kept[1::2], strict=True):
            rows = slice(block.start, block.end)
            own_queries, own_grads = queries[:, rows].flatten(1, 2), grads[:, rows].flatten(1, 2)
            keys = _select(key, block)
            slope = None
            if weights is None:
                weights, slope = _probabilities(own_queries, keys, block, settings.cap)
            grad_weights, used = own_grads @ _select(value, block).mT, weights
            if survivors is not None:
                used, grad_weights = (each * survivors / (1 - settings.dropout) for each in (weights, grad_weights))
            _add_product(grad_value, block, used.mT, own_grads)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            if slope is not None:
                grad_scores *= slope
            _add_product(grad_key, block, grad_scores.mT, own_queries)
            torch.mul((grad_scores @ keys).view_as(grad_queries[:, rows]), settings.scale, out=grad_queries[:, rows])
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None


def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tree,
    window: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> Tensor:
    """Tree attention by plain products: [1, heads, tokens, width] each, to [1, tokens, heads, width]."""
    settings = _Settings(tree.blocks(window, value.dtype, value.device), scale, cap, dropout)
    by_token = query.squeeze(0).transpose(0, 1)
    return _TreeAttention.apply(by_token, key.squeeze(0), value.squeeze(0), settings).unsqueeze(0)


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
    flash: bool = False,
    efficient: bool = False,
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
    is_plain = not dropout and softcap is None and value.shape[-1] == key.shape[-1] and luthier_tree.ahead is None
    with torch.autocast(value.device.type, enabled=False):
        if flash and is_plain:
            return varlen_attention(*inputs[:4], Flash(scale, sliding_window)), None
        if efficient and is_plain and luthier_tree.reach(sliding_window) is None:
            return varlen_attention(*inputs[:4], Efficient(scale)), None
        if value.device.type == "cpu" and _is_one_long_row(luthier_tree, sliding_window) and is_plain:
            output = scaled_dot_product_attention(*inputs[:3], is_causal=True, scale=scale, enable_gqa=True)
            return output.transpose(1, 2).contiguous(), None
        return blockwise_attention(*inputs, softcap, dropout), None


@cache
def registered(*, flash: bool, efficient: bool) -> str:
    """The name under which Transformers knows `attend` with these kernels allowed."""
    name = f"luthier_tree_{flash:d}{efficient:d}"
    # A compiled block would otherwise be compiled again for each shape of tree.
    AttentionInterface.register(name, torch.compiler.disable(partial(attend, flash=flash, efficient=efficient)))
    return name
