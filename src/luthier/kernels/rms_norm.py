"""RMSNorm that keeps only its input and one number per token for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, eps: float) -> Tensor:
        wide = inputs.float()
        inverse_rms = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, gain, inverse_rms)
        return (wide * inverse_rms).mul_(gain).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, gain, inverse_rms = ctx.saved_tensors
        wide, scaled = inputs.float(), grad * inverse_rms
        grad_gain = (scaled * wide).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        scaled *= gain
        along_input = (scaled * wide).sum(-1, keepdim=True).mul_(inverse_rms.square())
        return scaled.addcmul_(wide, along_input, value=-1 / len(gain)).to(inputs.dtype), grad_gain, None


def _gain_offset(module: Any, eps: float) -> float | None:
    """Llama multiplies by `weight` and Gemma by `1 + weight`. Trying the module tells which, or neither."""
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

    def forward(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return type(module).forward(module, inputs, *args, **kwargs)
        gain = module.weight.float() + offset if offset else module.weight
        if inputs.is_cuda and gain.dtype == inputs.dtype:
            return torch.nn.functional.rms_norm(inputs, gain.shape, gain, eps)
        return _RmsNorm.apply(inputs, gain, eps)

    return forward
