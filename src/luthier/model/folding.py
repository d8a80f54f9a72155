"""Folding LoRA into the weights, laid out as oneDNN multiplies fastest, for a model that will only answer."""

from typing import Any

import torch
from torch import Tensor, nn

from luthier.hardware.heap import release_freed_memory
from luthier.kernels.cpu.library import why_missing
from luthier.kernels.layers import Projection
from luthier.model.probe import difference, probe_tokens, tolerances
from luthier.model.root import Model
from luthier.model.runtime import suits_native
from luthier.weights.loading import decoder_blocks
from luthier.weights.tensor_files import release_pages

TYPICAL_ROWS = 64
LARGEST_COPIED_HEAD = 2**27
"""In bytes. The head is mostly the embedding table too, so it is laid out anew as a copy."""


class FoldedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), bias

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.packed.dtype)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")
        return outputs


def rounded_without_bias(weight: Tensor) -> Tensor:
    """An fp32 matrix in bf16, each entry rounded up with the chance that keeps its mean.

    Rounding to the nearest would take away an update that is smaller than half a step of the base's weights.
    """
    generator = torch.Generator().manual_seed(0)
    rows, columns = (torch.randint(2**16, (size,), generator=generator, dtype=torch.int32) for size in weight.shape)
    bits = (rows[:, None] ^ columns).add_(weight.view(torch.int32))
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _merged_weight(layer: Projection) -> Tensor:
    weight, (down, up) = layer.weight(), layer.factors()
    if down is None or up is None:
        return weight
    merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=layer.module.scaling["default"])
    return merged if weight.dtype == torch.float32 else rounded_without_bias(merged)


def can_fold(model: Model) -> bool:
    if model.device.type != "cpu" or not (model.runtime.fast_path and torch.backends.mkldnn.is_available()):
        return False
    if suits_native(model.runtime, model.model_spec, model.device) and not why_missing():
        return False  # The CPU kernels add the adapter's products as they go, and round no weight.
    if getattr(model.transformer, "is_quantized", False):
        return False
    is_bf16 = model.compute_dtype == torch.bfloat16
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) if is_bf16 else model.compute_dtype == torch.float32


def _fold_inside(module: Any, dtype: torch.dtype) -> None:
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        layer = Projection.of(child, dtype, onednn=True)
        if layer and type(layer.base) is nn.Linear:
            setattr(module, name, FoldedLinear(_merged_weight(layer), layer.base.bias))
        elif not hasattr(child, "base_layer"):  # PEFT's other layers read their base's weight.
            _fold_inside(child, dtype)


def _fold_head(network: Any) -> None:
    head = network.get_output_embeddings()
    if type(head) is nn.Linear and head.weight.nbytes <= LARGEST_COPIED_HEAD:
        vars(head)["forward"] = FoldedLinear(head.weight, head.bias).forward


@torch.no_grad()
def fold(model: Model) -> bool:
    """Fold the model in place, and say whether its logits stayed the same. If not, it must be loaded again."""
    tokens = torch.tensor([probe_tokens(model)])
    expected = model.transformer(input_ids=tokens, use_cache=False).logits.float()
    try:
        for block in decoder_blocks(model.transformer):
            mapped = [parameter.data for parameter in block.parameters()]
            _fold_inside(block, model.compute_dtype)
            release_pages(mapped)
            mapped.clear()
            release_freed_memory()
        _fold_head(model.transformer)
        release_pages([model.transformer.get_input_embeddings().weight])
        found = model.transformer(input_ids=tokens, use_cache=False).logits.float()
    except (RuntimeError, AttributeError, TypeError):  # Some layers read a weight that is now gone.
        return False
    return difference(found, expected) <= tolerances(model)[0]
