"""Folding LoRA into the weights, laid out as oneDNN multiplies fastest, for a model that will only answer."""

from typing import Any

import torch
from torch import Tensor, nn

from luthier.kernels.lora_linear import Projection
from luthier.model.probe import difference, probe_tokens, tolerances
from luthier.model.root import Model
from luthier.weights.loading import decoder_blocks

TYPICAL_ROWS = 64


class FoldedLinear(nn.Module):
    def __init__(self, layer: Projection) -> None:
        super().__init__()
        weight, (down, up) = layer.weight(), layer.factors()
        if down is not None and up is not None:
            weight = torch.addmm(weight, up, down, alpha=layer.module.scaling["default"])
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), layer.base.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")
        return outputs


def can_fold(model: Model) -> bool:
    """In 16 or 4 bits, adding the update to the weights would round much of it away."""
    is_wide = model.compute_dtype == torch.float32 and not getattr(model.transformer, "is_quantized", False)
    return is_wide and model.runtime.fast_path and model.device.type == "cpu" and torch.backends.mkldnn.is_available()


def _fold_inside(module: Any) -> None:
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        layer = Projection.of(child, torch.float32, onednn=True)
        if layer and type(layer.base) is nn.Linear:
            setattr(module, name, FoldedLinear(layer))
        elif not hasattr(child, "base_layer"):  # PEFT's other layers read their base's weight.
            _fold_inside(child)


@torch.no_grad()
def fold(model: Model) -> bool:
    """Fold the model in place, and say whether its logits stayed the same. If not, it must be loaded again."""
    tokens = torch.tensor([probe_tokens(model)])
    expected = model.transformer(input_ids=tokens, use_cache=False).logits
    try:
        for block in decoder_blocks(model.transformer):
            _fold_inside(block)
        found = model.transformer(input_ids=tokens, use_cache=False).logits
    except (RuntimeError, AttributeError, TypeError):  # Some layers read a weight that is now gone.
        return False
    return difference(found, expected) <= tolerances(model)[0]
