"""Linear layers on the CPU kernels, forward and backward, with or without LoRA.

A layer's output is one sum of products, rounded once: the adapter's, the bias's and the weight's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from luthier.kernels.attention import Unsupported
from luthier.kernels.cpu.library import ARRAY_TYPES, Array, as_array, as_tensor, empty, empty_like, kernels
from luthier.kernels.layers import add_product, dense_weight, narrow_weight
from luthier.kernels.llama import adapter_and_base

FEWEST_INT8_TOKENS = 32
"""With fewer, rounding a weight takes longer than the integers save."""
Gradients = list[tuple[Tensor, Array]]
"""Each beside the tensor that it belongs to."""


def in_order_of(tensors: Sequence[Tensor], found: Gradients) -> list[Tensor]:
    by_id = {id(tensor): grad for tensor, grad in found}
    return [as_tensor(by_id[id(each)]) for each in tensors]


class Arithmetic(NamedTuple):
    """How the products with a layer's weight are computed."""

    matmul: str = "luthier"
    """As `runtime.matmul`. Torch's libraries are faster where they reach a matrix unit, such as Intel's AMX."""
    int8_forward: bool = False
    int8_backward: bool = False
    sparse_backward: bool = False
    """For a frozen head. Its gradient is a few large numbers beside thousands of small ones, which int8 would lose."""


def _transposed_product(left: Array, right: Array) -> Array:
    """`left.T @ right`, in fp32."""
    across, out = empty(left.shape[1], len(left), left.dtype), empty(left.shape[1], right.shape[1], np.float32)
    kernels().copy(across, left.T)
    kernels().multiply(out, across, right)
    return out


def _add_by_torch(total: Array, left: Array, right: Array, matmul: str) -> Array:
    sums = as_tensor(total)
    with torch.autocast("cpu", enabled=False):
        return as_array(add_product(sums, as_tensor(left), as_tensor(right).to(sums.dtype).T, matmul == "onednn"))


class Value(NamedTuple):
    """A layer's tensor, and its memory as an array."""

    tensor: Tensor
    array: Array
    address: int


class Source:
    """Where a module keeps a tensor. The view of it is made again only if the tensor has been replaced or moved."""

    def __init__(self, module: nn.Module, name: str = "weight") -> None:
        self._module, self._name = module, name
        self._last: Value | None = None

    def read(self) -> Value:
        # Looking a parameter up through `getattr` takes longer than a small product.
        tensor = self._module._parameters.get(self._name)
        if tensor is None:  # It is computed from others, as a stacked adapter's is.
            tensor = getattr(self._module, self._name)
            return Value(tensor, as_array(tensor), 0)
        last = self._last
        if last is None or last.tensor is not tensor or last.address != tensor.data_ptr():
            last = self._last = Value(tensor, as_array(tensor), tensor.data_ptr())
        return last


class Adapter(NamedTuple):
    down: Value
    up: Value
    scaling: float
    dropout: float
    seed: int


class Linear(NamedTuple):
    """A layer as one pass finds it, so that its backward pass sees the same."""

    base: Any
    weight: Value | None
    """`None` if it is stored in a form that the kernels do not read, and has to be widened for each use."""
    bias: Value | None
    adapter: Adapter | None
    ranges: tuple[Array, Array]
    """Where the kernels note what they find of a frozen weight when they first round it, forward and backward."""

    def matrix(self) -> Array:
        """[out, in]"""
        return as_array(dense_weight(self.base)) if self.weight is None else self.weight.array

    def trained(self) -> list[Tensor]:
        values = (self.weight, self.bias, *(self.adapter[:2] if self.adapter else ()))
        return [each.tensor for each in values if each is not None and each.tensor.requires_grad]

    def for_kernel(self, with_weight: bool, ranges: Array) -> tuple[Any, ...]:
        weight, bias = self.matrix() if with_weight else None, self.bias and self.bias.array
        if self.adapter is None:
            return weight, ranges, bias, None, None, 0, 0, 0
        down, up, *settings = self.adapter
        return weight, ranges, bias, down.array, up.array, *settings


def _blank_ranges(inputs: int, outputs: int) -> tuple[Array, Array]:
    count = kernels().count_ranges
    return np.zeros(count(inputs, outputs), np.float32), np.zeros(count(outputs, inputs), np.float32)


class LinearSource:
    def __init__(self, module: Any) -> None:
        self._lora, self._base = adapter_and_base(module)
        base = self._base
        kind = type_before_parametrizations(base)
        self._weight: Source | None = None
        if (narrow := narrow_weight(base)) is not None:
            self._weight = Source(base.parametrizations.weight, "original") if narrow.dtype in ARRAY_TYPES else None
        elif kind is nn.Linear:
            self._weight = Source(base)
        elif kind.__name__ != "Linear4bit":
            raise Unsupported(f"it has layers of the kind {kind.__name__}")
        self._bias = None if base.bias is None else Source(base, "bias")
        self._ranges = _blank_ranges(base.in_features, base.out_features)
        if self._lora:
            self._factors = Source(module.lora_A["default"]), Source(module.lora_B["default"])
            self._dropout = module.lora_dropout["default"]

    def _adapter(self) -> Adapter | None:
        lora, rate = self._lora, 0.0
        if lora is None or lora.disable_adapters or lora.merged_adapters:
            return None
        if self._dropout.training and isinstance(self._dropout, nn.Dropout):
            rate = self._dropout.p
        seed = int(torch.randint(2**32, ())) if rate else 0
        return Adapter(self._factors[0].read(), self._factors[1].read(), lora.scaling["default"], rate, seed)

    def read(self) -> Linear:
        weight = self._weight.read() if self._weight else None
        return Linear(self._base, weight, self._bias.read() if self._bias else None, self._adapter(), self._ranges)


def project(
    layers: Sequence[Linear], inputs: Array, arithmetic: Arithmetic, added: Array | None = None
) -> tuple[list[Array], list[Array | None]]:
    """The outputs of layers that share their inputs, and their adapters' narrow activations for the backward pass."""
    tokens = len(inputs)
    is_int8 = arithmetic.int8_forward and tokens >= FEWEST_INT8_TOKENS
    is_own = is_int8 or arithmetic.matmul == "luthier"
    outputs = [empty(tokens, each.base.out_features, inputs.dtype) for each in layers]
    narrows = [empty(tokens, len(each.adapter.down.array), inputs.dtype) if each.adapter else None for each in layers]
    described = [
        (*each.for_kernel(is_own, each.ranges[0]), *own) for each, *own in zip(layers, outputs, narrows, strict=True)
    ]
    kernels().project(described, inputs, added, is_int8)
    if not is_own:
        outputs = [
            _add_by_torch(out, inputs, each.matrix().T, arithmetic.matmul)
            for each, out in zip(layers, outputs, strict=True)
        ]
    return outputs, narrows


def _room_for_gradient(value: Value, found: Gradients) -> Array | None:
    if not value.tensor.requires_grad:
        return None
    found.append((value.tensor, grad := np.empty(value.array.shape, np.float32)))
    return grad


def project_backward(
    layers: Sequence[Linear],
    grads: Sequence[Array],
    inputs: Array,
    narrows: Sequence[Array | None],
    arithmetic: Arithmetic,
    found: Gradients,
) -> Array:
    """Note the gradients of what is trained in these layers, and return that of their inputs."""
    grad_inputs = empty_like(inputs)
    if arithmetic.sparse_backward:
        (layer,), (grad,) = layers, grads
        kernels().multiply_sparse(grad_inputs, grad, layer.matrix())
        return grad_inputs
    is_int8 = arithmetic.int8_backward and len(inputs) >= FEWEST_INT8_TOKENS
    is_own, described = is_int8 or arithmetic.matmul == "luthier", []
    for layer, grad, narrow in zip(layers, grads, narrows, strict=True):
        factor_grads = [_room_for_gradient(each, found) for each in layer.adapter[:2]] if layer.adapter else []
        described.append((*layer.for_kernel(is_own, layer.ranges[1]), grad, narrow, *factor_grads))
        if layer.bias and layer.bias.tensor.requires_grad:
            found.append((layer.bias.tensor, as_array(as_tensor(grad).sum(0, dtype=torch.float32))))
        if layer.weight and layer.weight.tensor.requires_grad:
            assert not is_int8, "the ranges that were noted of a weight hold only while it is frozen"
            found.append((layer.weight.tensor, _transposed_product(grad, inputs)))
    kernels().project_backward(described, inputs, grad_inputs, is_int8)
    if not is_own:
        for layer, grad in zip(layers, grads, strict=True):
            grad_inputs = _add_by_torch(grad_inputs, grad, layer.matrix(), arithmetic.matmul)
    return grad_inputs


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Linear, arithmetic: Arithmetic, *trained: Tensor) -> Tensor:
        rows = as_array(inputs)
        (outputs,), narrows = project([layer], rows, arithmetic)
        ctx.kept = layer, rows, narrows, arithmetic, trained
        return as_tensor(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, rows, narrows, arithmetic, trained = ctx.kept
        found: Gradients = []
        grad_inputs = project_backward([layer], [as_array(grad.contiguous())], rows, narrows, arithmetic, found)
        return as_tensor(grad_inputs), None, None, *in_order_of(trained, found)


def linear(layer: Linear, inputs: Tensor, arithmetic: Arithmetic) -> Tensor:
    """One layer by itself, for autograd."""
    outputs: Tensor = _Projected.apply(inputs.contiguous(), layer, arithmetic, *layer.trained())
    return outputs


def own_products(width: int, dtype: torch.dtype, *, int8: bool = False, tokens: int = 512) -> Callable[[], None]:
    """The same work as `devices.torchs_products`, on the kernels."""
    inputs, weight = (as_array(torch.full((rows, width), 0.01, dtype=dtype)) for rows in (tokens, 3 * width))
    outputs, (forward, backward) = empty(tokens, 3 * width, inputs.dtype), _blank_ranges(width, 3 * width)
    others = None, None, None, 0, 0, 0, outputs, None

    def both_ways() -> None:
        kernels().project([(weight, forward, *others)], inputs, None, int8)
        kernels().project_backward([(weight, backward, *others)], inputs, empty_like(inputs), int8)

    return both_ways
