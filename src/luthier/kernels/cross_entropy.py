"""Cross-entropy with its gradient, for positions that may have several targets."""

import torch
from torch import Tensor

from luthier.kernels.batch import Chunk
from luthier.kernels.chunked_head import Terms


def cross_entropy(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, Tensor | None]:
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
