"""A frozen linear layer and its LoRA update as one autograd function.

Added to an output that is already rounded to 16 bits, a small update vanishes. Here the update is computed first and
the base product is accumulated onto it, so their sum is rounded once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from luthier.kernels.products import add_product, product

WeightGetter = Callable[[], Tensor]


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,  # [tokens, in]
        dropped: Tensor | None,
        down: Tensor,  # [rank, in]
        up: Tensor,  # [out, rank]
        scale: float,
        weight: WeightGetter,
        onednn: bool,
    ) -> Tensor:
        down, up = down.to(inputs.dtype), up.to(inputs.dtype)
        adapter_inputs = inputs if dropped is None else dropped
        narrow = (adapter_inputs @ down.T).mul_(scale)
        ctx.save_for_backward(adapter_inputs, narrow, down, up)
        ctx.settings = scale, weight, onednn, dropped is not None
        return add_product(narrow @ up.T, inputs, weight(), onednn)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adapter_inputs, narrow, down, up = ctx.saved_tensors
        scale, weight, onednn, has_dropout = ctx.settings
        grad = grad.contiguous()
        grad_narrow = (grad @ up).mul_(scale)
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0] and has_dropout:
            grad_inputs, grad_dropped = product(grad, weight().T, onednn), grad_narrow @ down
        elif ctx.needs_input_grad[0]:
            grad_inputs = add_product(grad_narrow @ down, grad, weight().T, onednn)
        return grad_inputs, grad_dropped, grad_narrow.T @ adapter_inputs, (narrow.T @ grad).T, None, None, None


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: WeightGetter, onednn: bool) -> Tensor:
        ctx.settings = weight, onednn
        return product(inputs, weight(), onednn)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, onednn = ctx.settings
        return product(grad.contiguous(), weight().T, onednn), None, None


def _weight_getter(layer: Any, dtype: torch.dtype) -> WeightGetter | None:
    """Weights are fetched again in the backward pass: a sharded or quantized one is not kept in between."""
    if layer.weight.requires_grad or hasattr(layer, "_hf_hook"):
        return None
    if type(layer) is nn.Linear:
        return lambda: layer.weight.to(dtype)
    if type(layer).__name__ == "Conv1D":
        return lambda: layer.weight.to(dtype).T
    return None


def _finish(outputs: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
    outputs = outputs if bias is None else outputs + bias.to(outputs.dtype)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def fused_linear(module: Any, dtype: torch.dtype, onednn: bool) -> Callable[[Tensor], Tensor] | None:
    """A faster `forward` for a frozen linear layer or a plain LoRA layer; `None` for any other module."""
    if type(module) is nn.Linear:
        weight = _weight_getter(module, dtype) if onednn else None
        if weight is None:
            return None
        return lambda x: _finish(_FrozenLinear.apply(x.flatten(0, -2).to(dtype), weight, onednn), x, module.bias)
    if list(getattr(module, "lora_A", ())) != ["default"] or module.lora_variant or module.lora_bias["default"]:
        return None
    base, weight = module.base_layer, _weight_getter(module.base_layer, dtype)
    if weight is None:
        return None
    down, up, dropout = module.lora_A["default"], module.lora_B["default"], module.lora_dropout["default"]

    def forward(inputs: Tensor) -> Tensor:
        if module.disable_adapters:
            return base(inputs)
        flat = inputs.flatten(0, -2).to(dtype)
        dropped = dropout(flat) if module.training and isinstance(dropout, nn.Dropout) else None
        outputs = _LoraLinear.apply(flat, dropped, down.weight, up.weight, module.scaling["default"], weight, onednn)
        return _finish(outputs, inputs, base.bias)

    return forward
