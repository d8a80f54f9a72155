"""Matrix products with a frozen weight, through the library that is fastest on this machine."""

from typing import Any

import torch
from torch import Tensor, nn

from luthier.hardware.devices import product

WIDENED_AT_ONCE = 2**22
"""Weights in one tile, which then stays in the cache until its product reads it."""


class Widened(nn.Module):
    """A parametrization: the weight is kept in 16 bits, and whatever reads it gets fp32."""

    def forward(self, narrow: Tensor) -> Tensor:
        return narrow.float()


def narrow_weight(layer: Any) -> Tensor | None:
    steps = getattr(getattr(layer, "parametrizations", None), "weight", None)
    return steps.original if steps and isinstance(steps[0], Widened) else None


def widened_product(inputs: Tensor, narrow: Tensor, onednn: bool) -> Tensor:
    """`inputs @ narrow.float().T`, without a wide copy of the whole weight."""
    tiles = narrow.tensor_split(-(-narrow.numel() // WIDENED_AT_ONCE))
    outputs = inputs.new_empty(len(inputs), len(narrow))
    for tile, columns in zip(tiles, outputs.tensor_split(len(tiles), 1), strict=True):
        if onednn:
            columns.copy_(product(inputs, tile.float(), onednn))
        else:
            torch.mm(inputs, tile.float().T, out=columns)
    return outputs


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
