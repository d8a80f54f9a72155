"""Tree attention through FlashAttention's variable-length kernel, which exists only on CUDA and needs no compiler.

Each branch is one of the kernel's sequences. Its keys are a copy of its ancestors' followed by its own, and the causal
mask is aligned to the last of them. The copies are made again for the backward pass, and so are never kept.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from luthier.kernels.batch import Tree, to_device
from luthier.sequences.packs import Indices

MOST_KEYS_AT_ONCE = 32_768
"""Bounds the copies where many branches share a long prefix."""


class KernelCall(NamedTuple):
    """Neighbouring branches, as the kernel takes them."""

    queries: slice
    edges: tuple[Tensor, Tensor, int, int]
    """Where each branch's queries and keys begin, and the most of each that a branch may have."""
    keys: Tensor
    copies: Tensor
    """Indices into `keys`, sorted by the token that they copy."""
    first_copies: Tensor
    """Where in `copies` each token's begin."""


def _kernel_call(edges: list[int], paths: list[Indices], tokens: int, device: torch.device) -> KernelCall:
    """`edges` says where each branch begins in the tree and where the last ends. `paths` has each one's keys."""
    keys, lengths = np.concatenate(paths), list(map(len, paths))
    copies = np.argsort(keys, kind="stable")
    first_copies = np.searchsorted(keys[copies], np.arange(tokens))
    arrays = np.array(edges) - edges[0], np.cumsum([0, *lengths]), keys, copies, first_copies
    query_edges, key_edges, *others = (to_device(each.astype(np.int32), device) for each in arrays)
    longest = max(2, *lengths)  # With one query at most, the kernel would take its path for decoding.
    return KernelCall(slice(edges[0], edges[-1]), (query_edges, key_edges, longest, longest), *others)


def calls_of(tree: Tree, device: torch.device) -> list[KernelCall]:
    edges = [0, *tree.branch_ends]
    paths = [np.flatnonzero(tree.subtree_ends[:end] > start) for start, end in pairwise(edges)]
    shares = np.cumsum(list(map(len, paths))) // MOST_KEYS_AT_ONCE
    groups = pairwise([0, *(np.flatnonzero(np.diff(shares)) + 1).tolist(), len(paths)])
    return [_kernel_call(edges[first : last + 1], paths[first:last], edges[-1], device) for first, last in groups]


def flash_forward(*arguments: Any, causal: bool, **options: Any) -> tuple[Tensor, ...]:
    return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False, **options)[:4]


def flash_backward(*arguments: Any, causal: bool, randomness: list[Tensor], **options: Any) -> tuple[Tensor, ...]:
    return torch.ops.aten._flash_attention_backward(*arguments, 0.0, causal, *randomness, **options)


def _inputs(call: KernelCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query[call.queries], key.index_select(0, call.keys), value.index_select(0, call.keys)


def _summed_over_copies(grad: Tensor, call: KernelCall) -> Tensor:
    """Unlike `index_add_`, this sums in fp32 and in a fixed order."""
    return embedding_bag(call.copies, grad.flatten(1), call.first_copies, mode="sum").unflatten(1, grad.shape[1:])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[KernelCall], options: Any) -> Tensor:
        results = [flash_forward(*_inputs(call, query, key, value), *call.edges, **options) for call in calls]
        output = _joined([each[0] for each in results])
        ctx.save_for_backward(query, key, value, output, *(each[1] for each in results))
        ctx.calls, ctx.options = calls, options | {"randomness": results[0][2:]}
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_sums = ctx.saved_tensors
        grad, grad_queries, totals = grad.contiguous(), [], list[Tensor]()
        for call, log_sum in zip(ctx.calls, log_sums, strict=True):
            inputs = grad[call.queries], *_inputs(call, query, key, value), output[call.queries], log_sum
            grad_query, *of_copies = flash_backward(*inputs, *call.edges, **ctx.options)
            grad_queries.append(grad_query)
            parts = [_summed_over_copies(each, call) for each in of_copies]
            totals = [total.float() + part for total, part in zip(totals, parts, strict=True)] if totals else parts
        return _joined(grad_queries), *(total.to(key.dtype) for total in totals), None, None


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, tree: Tree, window: int | None, scale: float) -> Tensor:
    """Tree attention through FlashAttention: [1, heads, tokens, width] each, to [1, tokens, heads, width]."""
    calls = tree.once(("varlen", value.device), lambda: calls_of(tree, value.device))
    # A window counts the query itself in Transformers, and only the keys before it here.
    reach = window - 1 if window else -1
    options = {"scale": scale, "causal": not window, "window_size_left": reach, "window_size_right": 0}
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return _VarlenAttention.apply(query, key, value, calls, options).unsqueeze(0)
