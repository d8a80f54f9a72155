"""Matrix products with a frozen weight, through the library that is fastest on this machine."""

from typing import Any

import torch
from torch import Tensor


def product(inputs: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    """`inputs @ weight.T`. Torch sends fp32 to MKL, which runs at half speed on some processors."""
    if onednn and inputs.dtype == torch.float32 and len(inputs):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return inputs @ weight.T


def add_product(total: Tensor, inputs: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    """`total += inputs @ weight.T`, summed in fp32 and rounded once."""
    if onednn and inputs.dtype == torch.float32:
        return product(inputs, weight, onednn).add_(total)
    return total.addmm_(inputs, weight.T)


def dense_weight(layer: Any) -> Tensor:
    """A layer's weight, dequantized if bitsandbytes holds it."""
    weight = layer.weight
    if type(layer).__name__ == "Linear4bit":
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state).view(layer.out_features, layer.in_features)
    if type(layer).__name__ == "Linear8bitLt":
        scales = weight.SCB if weight.SCB is not None else layer.state.SCB
        return weight.data.float() * (scales[:, None] / 127)
    return weight
