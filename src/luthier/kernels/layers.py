"""RMSNorm and the SwiGLU block as autograd functions that keep fewer activations for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from luthier.kernels.lora_linear import Projection

SMALLEST_DIVISOR = 1e-12


class _RmsNorm(torch.autograd.Function):
    """RMSNorm. With `keeps_output` it saves only its output, which the next layer keeps anyway."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float, keeps_output: bool) -> Tensor:
        wide = inputs.float()
        inverse_rms = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        outputs = (wide * inverse_rms).mul_(gain).to(inputs.dtype)
        ctx.save_for_backward(outputs if keeps_output else inputs, gain, inverse_rms)
        ctx.keeps_output = keeps_output
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        kept, gain, inverse_rms = ctx.saved_tensors
        normed = kept / gain.float() if ctx.keeps_output else kept * inverse_rms
        grad_gain = (grad * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        scaled = grad * gain.float()
        along_input = torch.linalg.vecdot(scaled, normed).unsqueeze(-1)
        grad_inputs = scaled.addcmul_(normed, along_input, value=-1 / len(gain)).mul_(inverse_rms)
        return grad_inputs.to(kept.dtype), grad_gain, None, None


def _can_be_undone(weight: Tensor, offset: float) -> bool:
    """Whether the output gives the input back. Not with a trained or sharded gain, nor in fp16."""
    if weight.requires_grad or hasattr(weight, "device_mesh") or weight.dtype == torch.float16:
        return False
    return bool((weight.float() + offset).abs().min() > SMALLEST_DIVISOR)


def _gain_offset(module: Any, eps: float) -> float | None:
    """What a norm adds to its `weight`, found by trying it: 0 for Llama, 1 for Gemma, `None` for others."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight = torch.rand(2, 3, module.weight.shape[0], generator=generator) + 0.5
    try:
        outputs = torch.func.functional_call(module, {"weight": weight[0]}, inputs)
    except Exception:  # Some norms take a second argument, or run only on a GPU.
        return None
    normed = torch.nn.functional.rms_norm(inputs, inputs.shape[-1:], eps=eps)
    return next((offset for offset in (0.0, 1.0) if torch.allclose(outputs, normed * (offset + weight[0]))), None)


def fused_norm(module: Any) -> Callable[..., Tensor] | None:
    if not type(module).__name__.endswith("RMSNorm"):
        return None
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = [parameter.ndim for parameter in module.parameters()]
    if eps is None or shapes != [1]:
        return None
    if (offset := _gain_offset(module, eps)) is None:
        return None
    keeps_output = _can_be_undone(module.weight, offset)

    def forward(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return type(module).forward(module, inputs, *args, **kwargs)
        gain = module.weight.float() + offset if offset else module.weight
        if inputs.is_cuda and gain.dtype == inputs.dtype:
            with torch.autocast("cuda", enabled=False):  # From torch 2.12 it would widen the activations to fp32.
                return torch.nn.functional.rms_norm(inputs, gain.shape, gain, eps)
        return _RmsNorm.apply(inputs, gain, eps, keeps_output)

    return forward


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
