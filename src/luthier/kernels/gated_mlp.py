"""A SwiGLU block as one autograd function. It keeps two of its four wide activations, and works in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from luthier.kernels.lora_linear import Projection

LAYERS = ("gate_proj", "up_proj", "down_proj")


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: list[Projection], inputs: Tensor, *factors: Any) -> Tensor:
        gate, gate_narrow = layers[0].forward(inputs, *factors[0:2])
        up, up_narrow = layers[1].forward(inputs, *factors[2:4])
        outputs, down_narrow = layers[2].forward(silu(gate).mul_(up), *factors[4:6])
        ctx.save_for_backward(inputs, gate, up, gate_narrow, up_narrow, down_narrow, *factors)
        ctx.layers = layers
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, up, *rest = ctx.saved_tensors
        layers, saved = ctx.layers, [(rest[index], *rest[3 + 2 * index : 5 + 2 * index]) for index in range(3)]
        activated = silu(gate)
        grad_wide, *down_grads = layers[2].backward(
            grad.contiguous(), activated * up if layers[2].adapted else up, saved[2]
        )
        grad_inputs, *up_grads = layers[1].backward(activated.mul_(grad_wide), inputs, saved[1])
        torch.ops.aten.silu_backward(grad_wide.mul_(up), gate, grad_input=grad_wide)
        grad_inputs, *gate_grads = layers[0].backward(grad_wide, inputs, saved[0], grad_inputs)
        return None, grad_inputs, *gate_grads, *up_grads, *down_grads


def fused_mlp(module: Any, dtype: torch.dtype, onednn: bool) -> Callable[..., Tensor] | None:
    """A faster `forward` for a module that is built like Llama's MLP. The probe checks that it also acts like it."""
    parts = dict(module.named_children())
    if set(parts) != {*LAYERS, "act_fn"} or "SiLU" not in type(parts["act_fn"]).__name__:
        return None
    layers = [
        layer for name in LAYERS if (layer := Projection.of(parts[name], dtype, onednn)) and layer.base.bias is None
    ]
    if len(layers) < len(LAYERS):
        return None

    def forward(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or any(layer.dropout for layer in layers):
            return type(module).forward(module, inputs, *args, **kwargs)
        factors = [factor for layer in layers for factor in layer.factors()]
        return _GatedMlp.apply(layers, inputs.flatten(0, -2).to(dtype), *factors).unflatten(0, inputs.shape[:-1])

    return forward
