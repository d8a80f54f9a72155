"""Linear layers on the CPU kernels, forward and backward, with or without LoRA.

A layer's output is one sum of products, rounded once: the adapter's, the bias's and the weight's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from luthier.hardware.devices import best_rate
from luthier.kernels.attention import Unsupported
from luthier.kernels.cpu.library import ARRAY_TYPES, Array, as_array, as_tensor, empty, empty_like, kernels
from luthier.kernels.layers import add_product, dense_weight, narrow_weight

Left = Array | tuple[Array, Array]
"""The left side of a product: floats, or integers and each row's scale."""
Gradients = dict[int, Array]
"""By the `id` of the tensor that each belongs to."""


class Arithmetic(NamedTuple):
    """How the products with a layer's weight are computed."""

    matmul: str = "luthier"
    """As `runtime.matmul`. Torch's libraries are faster where they reach a matrix unit, such as Intel's AMX."""
    int8_forward: bool = False
    int8_backward: bool = False


def quantized(rows: Array) -> Left:
    library = kernels()
    integers = empty(len(rows), -(-rows.shape[1] // library.ROTATED) * library.ROTATED, f"i{library.INTEGER_BYTES}")
    scales = np.empty(len(rows), np.float32)
    library.quantize(integers, scales, rows)
    return integers, scales


def _transposed(matrix: Array) -> Array:
    copy = empty(matrix.shape[1], len(matrix), matrix.dtype)
    kernels().copy(copy, matrix.T)
    return copy


def _product(left: Array, right: Array, dtype: Any, factor: float = 1.0) -> Array:
    out = empty(len(left), right.shape[1], dtype)
    kernels().multiply(out, [(left, right)], None, factor)
    return out


def _sum_of_products(
    out: Array, narrow: list[tuple[Left, Array]], wide: list[tuple[Left, Array]], added: Array | None, matmul: str
) -> Array:
    if matmul == "luthier" or isinstance(wide[0][0], tuple):
        kernels().multiply(out, narrow + wide, added)
        return out
    total = as_tensor(out)
    if narrow:
        kernels().multiply(out, narrow, added)
    else:
        out[:] = 0 if added is None else added
    with torch.autocast("cpu", enabled=False):
        for left, right in wide:
            assert not isinstance(left, tuple)
            total = add_product(total, as_tensor(left), as_tensor(right).to(total.dtype).T, matmul == "onednn")
    return as_array(total)


def _ones(rows: int, columns: int, dtype: Any) -> Array:
    return np.full((rows, columns), 1 if dtype == np.float32 else 0x3F80, dtype)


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

    def dropped(self, inputs: Array) -> Array:
        if not self.dropout:
            return inputs
        out = empty_like(inputs)
        kernels().dropout(out, inputs, self.dropout, self.seed)
        return out


class Linear(NamedTuple):
    """A layer as one pass finds it, so that its backward pass sees the same."""

    base: nn.Module
    weight: Value | None
    """`None` if it is stored in a form that the kernels do not read, and has to be widened for each use."""
    bias: Value | None
    adapter: Adapter | None

    def matrix(self) -> Array:
        """[out, in]"""
        return as_array(dense_weight(self.base)) if self.weight is None else self.weight.array

    def trained(self) -> list[Tensor]:
        values = (self.weight, self.bias, *(self.adapter[:2] if self.adapter else ()))
        return [each.tensor for each in values if each is not None and each.tensor.requires_grad]


class LinearSource:
    def __init__(self, module: Any) -> None:
        self._lora = module if hasattr(module, "lora_A") else None
        self._base = base = module.base_layer if self._lora else module
        if self._lora and (module.lora_variant or any(module.lora_bias.values()) or list(module.lora_A) != ["default"]):
            raise Unsupported("its adapter is not plain LoRA")
        kind = type_before_parametrizations(base)
        self._weight: Source | None = None
        if (narrow := narrow_weight(base)) is not None:
            self._weight = Source(base.parametrizations.weight, "original") if narrow.dtype in ARRAY_TYPES else None
        elif kind is nn.Linear:
            self._weight = Source(base)
        elif kind.__name__ != "Linear4bit":
            raise Unsupported(f"it has layers of the kind {kind.__name__}")
        self._bias = None if base.bias is None else Source(base, "bias")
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
        return Linear(self._base, weight, self._bias.read() if self._bias else None, self._adapter())


def project(
    layers: Sequence[Linear], inputs: Array, arithmetic: Arithmetic, added: Array | None = None
) -> tuple[list[Array], list[Array | None]]:
    """The outputs of layers that share their inputs, and their adapters' narrow activations for the backward pass."""
    left = quantized(inputs) if arithmetic.int8_forward else inputs
    outputs, narrows = [], []
    for layer in layers:
        terms: list[tuple[Left, Array]] = []
        narrow, adapter, matrix = None, layer.adapter, layer.matrix()
        if adapter:
            narrow = _product(adapter.dropped(inputs), adapter.down.array.T, inputs.dtype, adapter.scaling)
            terms.append((narrow, adapter.up.array.T))
        if layer.bias:
            terms.append((_ones(len(inputs), 1, inputs.dtype), layer.bias.array))
        out = empty(len(inputs), len(matrix), inputs.dtype)
        outputs.append(_sum_of_products(out, terms, [(left, matrix.T)], added, arithmetic.matmul))
        narrows.append(narrow)
    return outputs, narrows


def _adapter_backward(adapter: Adapter, grad: Array, inputs: Array, narrow: Array, found: Gradients) -> Array:
    """Note the factors' gradients, and return that of the narrow activations."""
    grad_narrow = _product(grad, adapter.up.array, grad.dtype, adapter.scaling)
    if adapter.down.tensor.requires_grad:
        found[id(adapter.down.tensor)] = _product(_transposed(grad_narrow), adapter.dropped(inputs), np.float32)
    if adapter.up.tensor.requires_grad:
        grad_up = found[id(adapter.up.tensor)] = empty(grad.shape[1], narrow.shape[1], np.float32)
        kernels().multiply(grad_up.T, [(_transposed(narrow), grad)])  # This way round, only the narrow side is copied.
    return grad_narrow


def project_backward(
    layers: Sequence[Linear],
    grads: Sequence[Array],
    inputs: Array,
    narrows: Sequence[Array | None],
    arithmetic: Arithmetic,
    found: Gradients,
) -> Array:
    """Note the gradients of what is trained in these layers, and return that of their inputs."""
    terms: list[tuple[Left, Array]] = []
    wide: list[tuple[Left, Array]] = []
    added = None
    for layer, grad, narrow in zip(layers, grads, narrows, strict=True):
        if layer.adapter and narrow is not None:
            term = _adapter_backward(layer.adapter, grad, inputs, narrow, found), layer.adapter.down.array
            if layer.adapter.dropout:
                dropped = layer.adapter.dropped(_product(*term, grad.dtype))
                added = dropped if added is None else as_array(as_tensor(added).add_(as_tensor(dropped)))
            else:
                terms.append(term)
        if layer.bias and layer.bias.tensor.requires_grad:
            found[id(layer.bias.tensor)] = _product(_ones(1, len(grad), grad.dtype), grad, np.float32)[0]
        if layer.weight and layer.weight.tensor.requires_grad:
            found[id(layer.weight.tensor)] = _product(_transposed(grad), inputs, np.float32)
        wide.append((quantized(grad) if arithmetic.int8_backward else grad, layer.matrix()))
    return _sum_of_products(empty_like(inputs), terms, wide, added, arithmetic.matmul)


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
        found: Gradients = {}
        grad_inputs = project_backward([layer], [as_array(grad.contiguous())], rows, narrows, arithmetic, found)
        return as_tensor(grad_inputs), None, None, *(as_tensor(found[id(each)]) for each in trained)


def linear(layer: Linear, inputs: Tensor, arithmetic: Arithmetic) -> Tensor:
    """One layer by itself, for autograd."""
    outputs: Tensor = _Projected.apply(inputs.contiguous(), layer, arithmetic, *layer.trained())
    return outputs


def product_rate(width: int, dtype: torch.dtype, *, int8: bool = False, tokens: int = 512) -> float:
    """FLOP/s of a frozen layer's forward and backward product, as `devices.product_rate` finds it for torch's."""
    inputs, weight = (as_array(torch.full((rows, width), 0.01, dtype=dtype)) for rows in (tokens, 3 * width))
    outputs = empty(tokens, 3 * width, inputs.dtype)

    def both_ways() -> None:
        kernels().multiply(outputs, [(quantized(inputs) if int8 else inputs, weight.T)])
        kernels().multiply(empty_like(inputs), [(quantized(outputs) if int8 else outputs, weight)])

    return best_rate(both_ways, 4 * tokens * weight.size)
