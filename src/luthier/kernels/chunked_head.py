"""The head and the loss, a chunk of positions at a time. Each chunk's gradient is taken while its logits exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from luthier.kernels.batch import Batch, Chunk
from luthier.kernels.cpu.library import as_array, as_tensor, empty, kernels
from luthier.kernels.cpu.linear import Arithmetic, Linear, linear, project_backward

Terms = dict[str, Tensor]
Scorer = Callable[[Tensor, Chunk, float | None], tuple[Terms, Tensor | None]]
"""Takes a chunk's logits and a scale. Returns named values per target, with the objective under "loss", and the
gradient of scale x the weighted sum of losses with respect to the logits. It may overwrite the logits with that
gradient. Without a scale there is none."""


@dataclass(frozen=True)
class Head:
    """Hidden states to logits: the model's own output layer, then its scale and soft cap."""

    layer: nn.Module
    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0
    native: tuple[Linear, Arithmetic] | None = None
    """The output layer on the CPU kernels, if they are on and it is one that they know."""

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.native:
            logits = linear(self.native[0], hidden, self.native[1])
        else:
            logits = self.layer(hidden.unsqueeze(0)).squeeze(0).to(hidden.device)
        if self.cap is not None:
            return torch.tanh(logits.float() * (self.scale / self.cap)) * (self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits.float() * (self.scale / self.temperature)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, packed: tuple[Head, Batch, Scorer, float, list[Terms]], *parameters: Tensor
    ) -> Tensor:
        head, batch, scorer, scale, terms = packed
        grad_hidden = torch.empty_like(hidden)
        grad_parameters: list[Tensor | None] = [None] * len(parameters)
        for chunk in batch.chunks:
            with torch.enable_grad():
                inputs = hidden[chunk.rows].detach().requires_grad_()
                logits = head(inputs)
            # Unlike `detach()`, `data` hides from autograd that the scorer overwrites them.
            chunk_terms, grad_logits = scorer(logits.data, chunk, scale)
            assert grad_logits is not None
            terms.append(chunk_terms)
            # `backward()` here would fire the hooks of a sharded model too early.
            grads = torch.autograd.grad(logits, [inputs, *parameters], grad_logits.to(logits.dtype), allow_unused=True)
            del logits, grad_logits
            grad_hidden[chunk.rows] = grads[0]
            grad_parameters = [
                new if total is None else total.add_(new) for total, new in zip(grad_parameters, grads[1:], strict=True)
            ]
        ctx.grads = grad_hidden, grad_parameters
        return torch.cat([each["loss"] for each in terms]).mul(batch.weights).sum() * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_parameters = ctx.grads
        ctx.grads = None
        scaled = (each if each is None else each.mul_(grad.to(each.device)) for each in grad_parameters)
        return grad_hidden.mul_(grad), None, *scaled


def _fits_kernel(logits: Tensor) -> bool:
    return logits.is_contiguous() and (logits.is_cuda or logits.shape[1] <= kernels().LARGEST_VOCABULARY)


def log_softmax(logits: Tensor, *, is_native: bool) -> tuple[Tensor, Tensor]:
    """The log-probabilities in fp32, and each row's likeliest token."""
    if not (is_native and _fits_kernel(logits)):
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        return log_probs, log_probs.argmax(-1)
    found, likeliest = empty(len(logits), logits.shape[1], np.float32), np.empty(len(logits), np.int32)
    kernels().log_softmax(found, likeliest, as_array(logits))
    return as_tensor(found), as_tensor(likeliest).long()


def _native_cross_entropy(logits: Tensor, chunk: Chunk, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each target's loss, and on a CPU each row's likeliest token. With `weights`, the logits become their gradient."""
    if logits.is_cuda:
        from luthier.kernels.gpu import rowwise

        return rowwise.cross_entropy(logits, chunk.target_rows, chunk.tokens, weights), None
    starts = np.searchsorted(chunk.target_rows.numpy(), np.arange(len(logits) + 1)).astype(np.int32)
    losses, likeliest = torch.empty(len(chunk.tokens)), torch.empty(len(logits), dtype=torch.int32)
    targets = starts, chunk.tokens.int().numpy(), None if weights is None else weights.float().numpy()
    kernels().cross_entropy(losses.numpy(), likeliest.numpy(), as_array(logits), *targets)
    return losses, likeliest


def _log_probs_and_slopes(logits: Tensor, chunk: Chunk, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the probabilities less 1 for each row's first target."""
    if chunk.has_kernel and _fits_kernel(logits):
        losses, _ = _native_cross_entropy(logits, chunk, torch.zeros_like(chunk.weights).index_fill_(0, firsts, 1))
        return -losses, logits
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    values, probabilities = log_probs[chunk.target_rows, chunk.tokens], log_probs.exp_()
    probabilities[chunk.target_rows[firsts], chunk.tokens[firsts]] -= 1
    return values, probabilities


def _through_weight(head: Head, grad: Tensor, hidden: Tensor) -> Tensor:
    if not head.native:
        weight = cast(Tensor, head.layer.weight)
        return grad.to(weight.dtype) @ weight
    layer, arithmetic = head.native
    return as_tensor(
        project_backward([layer], [as_array(grad.to(hidden.dtype))], as_array(hidden), [None], arithmetic, [])
    )


class _FrozenLogProbs(torch.autograd.Function):
    """Each target's slope by its hidden state is taken while the logits exist, and scaled once the loss is known."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, batch: Batch) -> Tensor:
        weight, values, slopes = cast(Tensor, head.layer.weight), [], []
        for chunk in batch.chunks:
            # A row's first target is taken off before the product, where 16 bits would cancel a sure one's slope.
            own = hidden[chunk.rows]
            firsts = torch.searchsorted(chunk.target_rows, torch.arange(len(own), device=hidden.device))
            log_probs, probabilities = _log_probs_and_slopes(head(own), chunk, firsts)
            values.append(log_probs)
            away = _through_weight(head, probabilities, own)[chunk.target_rows]
            slopes.append(weight[chunk.tokens] - weight[chunk.tokens[firsts][chunk.target_rows]] - away)
        rows = torch.cat([chunk.target_rows + chunk.rows.start for chunk in batch.chunks])
        ctx.save_for_backward(torch.cat(slopes), rows)
        ctx.scale, ctx.shape = head.scale / head.temperature, hidden.shape
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        slopes, rows = ctx.saved_tensors
        return grad.new_zeros(ctx.shape).index_add_(0, rows, (grad * ctx.scale)[:, None] * slopes), None, None


def token_log_probs(head: Head, hidden: Tensor, batch: Batch) -> Tensor:
    """Each target's log-probability, for any loss to be built on.

    Unless the head is a plain frozen matrix, the backward pass computes the logits again.
    """
    layer = head.layer
    is_plain = type(layer) is nn.Linear and head.cap is None and layer.weight.device == hidden.device
    if is_plain and hidden.requires_grad and not any(each.requires_grad for each in layer.parameters()):
        return _FrozenLogProbs.apply(hidden, head, batch)

    def of_chunk(rows: Tensor, chunk: Chunk) -> Tensor:
        logits = head(rows)
        if not logits.requires_grad and chunk.has_kernel and _fits_kernel(logits):
            return -_native_cross_entropy(logits, chunk, None)[0]
        return logits.log_softmax(-1, dtype=torch.float32)[chunk.target_rows, chunk.tokens]

    return torch.cat([checkpoint(of_chunk, hidden[chunk.rows], chunk, use_reentrant=False) for chunk in batch.chunks])


def score(head: Head, hidden: Tensor, batch: Batch, scorer: Scorer, scale: float | None) -> tuple[Tensor | None, Terms]:
    """Score every target. Returns the scaled loss to call `backward` on, if there is a scale, and the terms."""
    loss = None
    terms: list[Terms] = []
    if scale is None:
        terms = [scorer(head(hidden[chunk.rows]), chunk, None)[0] for chunk in batch.chunks]
    else:
        parameters = [parameter for parameter in head.layer.parameters() if parameter.requires_grad]
        loss = _ChunkedHead.apply(hidden, (head, batch, scorer, scale, terms), *parameters)
    return loss, {name: torch.cat([each[name] for each in terms]) for name in terms[0]}


def cross_entropy(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, Tensor | None]:
    if chunk.has_kernel and _fits_kernel(logits):
        losses, likeliest = _native_cross_entropy(logits, chunk, None if scale is None else chunk.weights * scale)
        terms = {"loss": losses, "cross_entropy": losses}
        if scale is None:
            likeliest = logits.argmax(-1) if likeliest is None else likeliest
            return terms | {"correct": likeliest[chunk.target_rows] == chunk.tokens}, None
        return terms, logits
    if scale is not None and logits.dtype == torch.float32 and logits.is_cpu:
        log_probabilities = torch._log_softmax(logits, -1, False, out=logits)
    else:
        log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_probabilities[chunk.target_rows, chunk.tokens]
    terms = {"loss": losses, "cross_entropy": losses}
    if scale is None:
        return terms | {"correct": logits.argmax(-1)[chunk.target_rows] == chunk.tokens}, None
    grad = log_probabilities.exp_().mul_(chunk.row_weights[:, None] * scale)
    grad.view(-1).index_add_(0, chunk.target_rows * grad.shape[1] + chunk.tokens, chunk.weights, alpha=-scale)
    return terms, grad
