"""Linear layers with LoRA, RMSNorm and the SwiGLU block, as autograd functions that keep fewer activations.

Added to an output that is already rounded to 16 bits, a small LoRA update vanishes. Here the update is computed first
and the base product is accumulated onto it, so their sum is rounded once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.nn.utils.parametrize import type_before_parametrizations

from luthier.hardware.devices import product

WIDENED_AT_ONCE = 2**22
"""Weights in one tile, which then stays in the cache until its product reads it."""
HAS_4_BIT_PRODUCTS, MOST_DECODED_ROWS = ("cuda",), 256


class Widened(nn.Module):
    """A parametrization: the weight is kept in 16 bits, and whatever reads it gets fp32."""

    def forward(self, narrow: Tensor) -> Tensor:
        return narrow.float()


def is_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer too, with its weight transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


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
        has_plain_lora = hasattr(module, "lora_A") and not module.lora_variant and not any(module.lora_bias.values())
        base = module.base_layer if has_plain_lora else module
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

    def _multiplies_in_4_bits(self, inputs: Tensor) -> bool:
        """For the few tokens of a decoding step, writing out the whole matrix takes longer than the product."""
        is_small = inputs.device.type in HAS_4_BIT_PRODUCTS and len(inputs) <= MOST_DECODED_ROWS
        return is_small and not self.module.training and type(self.base).__name__ == "Linear4bit"

    def forward(
        self, inputs: Tensor, down: Tensor | None, up: Tensor | None, dropped: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and the adapter's narrow activations for `backward`."""
        if self._multiplies_in_4_bits(inputs):
            from bitsandbytes import matmul_4bit

            outputs = matmul_4bit(inputs, self.base.weight, self.base.weight.quant_state)
            if down is None or up is None:
                return outputs, None
            narrow = (inputs if dropped is None else dropped) @ down.to(self.dtype).T * self.module.scaling["default"]
            return outputs.addmm_(narrow, up.to(self.dtype).T), narrow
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
    if eps is None or shapes != [1] or (offset := _gain_offset(module, eps)) is None:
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
    projections = (Projection.of(parts[name], dtype, onednn) for name in LAYERS)
    layers = [layer for layer in projections if layer and layer.base.bias is None]
    if len(layers) < len(LAYERS):
        return None

    def forward(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or any(layer.dropout for layer in layers):
            return type(module).forward(module, inputs, *args, **kwargs)
        factors = [factor for layer in layers for factor in layer.factors()]
        return _GatedMlp.apply(layers, inputs.flatten(0, -2).to(dtype), *factors).unflatten(0, inputs.shape[:-1])

    return forward
