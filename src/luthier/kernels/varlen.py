"""Tree attention through torch's variable-length kernels, which exist only on CUDA and need no compiler.

Each branch is one of the kernel's sequences. Its keys are a copy of its ancestors' followed by its own, and the causal
mask is aligned to the last of them. The copies are made again for the backward pass, and so are never kept.
"""

from collections.abc import Sequence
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
    longest = int(np.diff(edges).max()), max(lengths)
    return KernelCall(slice(edges[0], edges[-1]), (query_edges, key_edges, *longest), *others)


def calls_of(tree: Tree, device: torch.device) -> list[KernelCall]:
    edges = [0, *tree.branch_ends]
    paths = [np.flatnonzero(tree.subtree_ends[:end] > start) for start, end in pairwise(edges)]
    shares = np.cumsum(list(map(len, paths))) // MOST_KEYS_AT_ONCE
    groups = pairwise([0, *(np.flatnonzero(np.diff(shares)) + 1).tolist(), len(paths)])
    return [_kernel_call(edges[first : last + 1], paths[first:last], edges[-1], device) for first, last in groups]


class Flash(NamedTuple):
    """FlashAttention, for 16 bits from Ampere on. Like the next, it takes and gives [tokens, heads, width]."""

    scale: float
    window: int | None

    def _settings(self, call: KernelCall) -> tuple[Any, ...]:
        longest = max(2, call.edges[3])  # With one query at most, the kernel would take its path for decoding.
        return *call.edges[:2], longest, longest, 0.0, not self.window

    @property
    def _options(self) -> dict[str, Any]:
        # A window counts the query itself in Transformers, and only the keys before it here.
        return {"scale": self.scale, "window_size_left": (self.window or 0) - 1, "window_size_right": 0}

    def forward(self, call: KernelCall, *inputs: Tensor) -> Sequence[Tensor]:
        """The output, the log-sum-exp, and two tensors of random state."""
        return torch.ops.aten._flash_attention_forward(*inputs, *self._settings(call), False, **self._options)[:4]

    def backward(self, call: KernelCall, grad: Tensor, inputs: Sequence[Tensor], *results: Tensor) -> Sequence[Tensor]:
        arguments = grad, *inputs, *results[:2], *self._settings(call), *results[2:]
        return torch.ops.aten._flash_attention_backward(*arguments, **self._options)


CAUSAL_FROM_THE_LAST_KEY = 2


class Efficient(NamedTuple):
    """The memory-efficient kernel, for older GPUs and for fp32. Its backward pass misplaces a window on a branch."""

    scale: float

    @staticmethod
    def _batch_of_one(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Every head needs keys of its own."""
        group = query.shape[1] // key.shape[1]
        return [query[None], *(each.repeat_interleave(group, 1)[None] for each in (key, value))]

    def forward(self, call: KernelCall, *inputs: Tensor) -> Sequence[Tensor]:
        arguments = *self._batch_of_one(*inputs), None, *call.edges, 0.0, CAUSAL_FROM_THE_LAST_KEY, True
        output, *others = torch.ops.aten._efficient_attention_forward(*arguments, scale=self.scale)[:4]
        return output[0], *others

    def backward(self, call: KernelCall, grad: Tensor, inputs: Sequence[Tensor], *results: Tensor) -> Sequence[Tensor]:
        output, log_sums, *randomness = results
        tensors = grad[None], *self._batch_of_one(*inputs), None, output[None]
        arguments = *tensors, *call.edges, log_sums, 0.0, *randomness, CAUSAL_FROM_THE_LAST_KEY, False
        grads = torch.ops.aten._efficient_attention_backward(*arguments, scale=self.scale, num_splits_key=1)
        return grads[0][0], *(each[0].unflatten(1, (inputs[1].shape[1], -1)).sum(2) for each in grads[1:3])


def _inputs(call: KernelCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query[call.queries], key.index_select(0, call.keys), value.index_select(0, call.keys)


def _summed_over_copies(grad: Tensor, call: KernelCall) -> Tensor:
    """Unlike `index_add_`, this sums in fp32 and in a fixed order."""
    return embedding_bag(call.copies, grad.flatten(1), call.first_copies, mode="sum").unflatten(1, grad.shape[1:])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[KernelCall], kernel: Flash | Efficient
    ) -> Tensor:
        results = [kernel.forward(call, *_inputs(call, query, key, value)) for call in calls]
        outputs, log_sums, *_ = zip(*results, strict=True)
        ctx.save_for_backward(query, key, value, output := _joined(outputs), *log_sums)
        ctx.calls, ctx.kernel, ctx.randomness = calls, kernel, results[0][2:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_sums = ctx.saved_tensors
        grad, grad_queries, totals = grad.contiguous(), [], list[Tensor]()
        for call, log_sum in zip(ctx.calls, log_sums, strict=True):
            inputs, results = _inputs(call, query, key, value), (output[call.queries], log_sum, *ctx.randomness)
            grad_query, *of_copies = ctx.kernel.backward(call, grad[call.queries], inputs, *results)
            grad_queries.append(grad_query)
            parts = [_summed_over_copies(each, call) for each in of_copies]
            totals = [total.float() + part for total, part in zip(totals, parts, strict=True)] if totals else parts
        return _joined(grad_queries), *(total.to(grad.dtype) for total in totals), None, None


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, tree: Tree, kernel: Flash | Efficient) -> Tensor:
    """[1, heads, tokens, width] each, to [1, tokens, heads, width]."""
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    calls = tree.once(("varlen", value.device), lambda: calls_of(tree, value.device))
    return _VarlenAttention.apply(query, key, value, calls, kernel).unsqueeze(0)
