"""What a model's own layers keep for the backward pass, counted on its skeleton. No formula covers every kind."""

from typing import Any

import torch
from torch import Tensor

from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import decoder_blocks

MOST_TOKENS = 256


def _kept_bytes(mixer: Any, inputs: Tensor) -> int:
    kept: dict[int, Any] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        mixer(inputs)
    weights = {id(each.untyped_storage()) for each in mixer.parameters()}
    return sum(storage.nbytes() for key, storage in kept.items() if key not in weights)


def recurrent_bytes_per_token(skeleton: Any, blueprint: Blueprint, row_tokens: int) -> list[float]:
    """For each recurrent layer. Their plain implementations work in fp32, and pad a row to whole chunks."""
    if not blueprint.has_recurrent_layers:
        return []
    mixers = [child for block in decoder_blocks(skeleton) for child in block.children() if hasattr(child, "A_log")]
    if not mixers:
        return []
    tokens = min(row_tokens, MOST_TOKENS)
    dtype = next(each.dtype for each in mixers[0].parameters() if each.ndim == 2)
    inputs = torch.empty(1, tokens, blueprint.width, dtype=dtype, device="meta", requires_grad=True)
    try:
        return [_kept_bytes(mixers[0], inputs) / tokens] * len(mixers)
    except Exception:  # It takes other arguments, or its kernel needs real tensors and then keeps little.
        return []
