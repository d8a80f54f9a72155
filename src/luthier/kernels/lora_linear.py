"""A frozen linear layer and its LoRA update as one autograd function.

Added to an output that is already rounded to 16 bits, a small update vanishes. Here the update is computed first and
the base product is accumulated onto it, so their sum is rounded once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from luthier.hardware.devices import product
from luthier.kernels.products import add_product, dense_weight, narrow_weight, widened_product


def _plain_adapters(module: Any) -> bool:
    return hasattr(module, "lora_A") and not module.lora_variant and not any(module.lora_bias.values())


@dataclass(frozen=True)
class Projection:
    """The arithmetic of one layer, shared by the functions that fuse it."""

    module: Any
    base: Any
    dtype: torch.dtype
    onednn: bool

    @classmethod
    def of(cls, module: Any, dtype: torch.dtype, onednn: bool) -> "Projection | None":
        """A module's projection, or `None` unless it is a frozen linear layer with or without plain LoRA."""
        base = module.base_layer if _plain_adapters(module) else module
        is_narrow = narrow_weight(base) is not None
        kind = type_before_parametrizations(base) if is_narrow else type(base)
        known = kind is nn.Linear or kind.__name__ in ("Conv1D", "Linear4bit")
        frozen = known and (is_narrow or not base.weight.requires_grad)
        return cls(module, base, dtype, onednn) if frozen else None

    @property
    def adapted(self) -> bool:
        return self.module is not self.base and not self.module.disable_adapters

    @property
    def dropout(self) -> nn.Module | None:
        dropout = self.module.lora_dropout["default"] if self.adapted and self.module.training else None
        return dropout if isinstance(dropout, nn.Dropout) else None

    def factors(self) -> tuple[Tensor | None, Tensor | None]:
        """The adapter's two matrices: [rank, in] and [out, rank]."""
        if not self.adapted:
            return None, None
        return self.module.lora_A["default"].weight, self.module.lora_B["default"].weight

    def weight(self) -> Tensor:
        """The base weight. It is fetched for each pass, since a sharded or dequantized one is not kept."""
        weight = dense_weight(self.base).to(self.dtype)
        return weight if isinstance(self.base, nn.Linear) else weight.T

    def forward(
        self, inputs: Tensor, down: Tensor | None, up: Tensor | None, dropped: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and the adapter's narrow activations for `backward`."""
        if down is None or up is None:
            if isinstance(self.base, nn.Linear) and (stored := narrow_weight(self.base)) is not None:
                return widened_product(inputs, stored, self.onednn), None
            return product(inputs, self.weight(), self.onednn), None
        narrow = product(inputs if dropped is None else dropped, down.to(self.dtype), False)
        narrow *= self.module.scaling["default"]
        return add_product(narrow @ up.to(self.dtype).T, inputs, self.weight(), self.onednn), narrow

    def adapter_grads(self, grad: Tensor, inputs: Tensor, narrow: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the narrow activations and of the two factors."""
        grad_narrow = (grad @ up.to(self.dtype)).mul_(self.module.scaling["default"])
        return grad_narrow, grad_narrow.T @ inputs, (narrow.T @ grad).T

    def backward(
        self, grad: Tensor, inputs: Tensor, saved: tuple[Any, Any, Any], total: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of the inputs, added to `total`, and of the two factors."""
        narrow, down, up = saved
        grad_down = grad_up = None
        if narrow is not None:
            grad_narrow, grad_down, grad_up = self.adapter_grads(grad, inputs, narrow, up)
            down = down.to(self.dtype)
            total = grad_narrow @ down if total is None else total.addmm_(grad_narrow, down)
        if total is None:
            return product(grad, self.weight().T, self.onednn), None, None
        return add_product(total, grad, self.weight().T, self.onednn), grad_down, grad_up


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Projection, inputs: Tensor, dropped: Tensor | None, down: Tensor | None, up: Tensor | None
    ) -> Tensor:
        outputs, narrow = layer.forward(inputs, down, up, dropped)
        ctx.save_for_backward(None if narrow is None else inputs if dropped is None else dropped, narrow, down, up)
        ctx.layer, ctx.has_dropout = layer, dropped is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, down, up = ctx.saved_tensors
        layer, grad = ctx.layer, grad.contiguous()
        if ctx.needs_input_grad[1] and not ctx.has_dropout:
            grad_inputs, *factor_grads = layer.backward(grad, inputs, (narrow, down, up))
            return None, grad_inputs, None, *factor_grads
        grad_narrow, *factor_grads = layer.adapter_grads(grad, inputs, narrow, up)
        if not ctx.needs_input_grad[1]:
            return None, None, None, *factor_grads
        return None, product(grad, layer.weight().T, layer.onednn), grad_narrow @ down.to(layer.dtype), *factor_grads


def fused_linear(module: Any, dtype: torch.dtype, onednn: bool) -> Callable[[Tensor], Tensor] | None:
    """A faster `forward` for a module, if there is one."""
    layer = Projection.of(module, dtype, onednn)
    is_compact = type(module).__name__ == "Linear4bit" or narrow_weight(module) is not None
    if layer is None or not (layer.adapted or onednn or is_compact):
        return None

    def forward(inputs: Tensor) -> Tensor:
        flat, bias = inputs.flatten(0, -2).to(dtype), layer.base.bias
        outputs = _LoraLinear.apply(layer, flat, layer.dropout(flat) if layer.dropout else None, *layer.factors())
        outputs = outputs if bias is None else outputs + bias.to(dtype)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])

    return forward
