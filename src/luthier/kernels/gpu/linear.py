"""Linear layers that share their inputs, such as the gate and the up projection, with their adapters joined into one.

A GPU's step is bound by its launches as much as by its arithmetic. So the adapters of all blocks are joined, scaled and
rounded together, once a pass, and autograd takes their gradients apart again.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from luthier.kernels.attention import Unsupported
from luthier.kernels.layers import MOST_DECODED_ROWS, dense_weight
from luthier.kernels.llama import adapter_and_base

Gradients = dict[int, Tensor]
"""By the `id` of the tensor that each belongs to."""


class Dropout(NamedTuple):
    """Each adapter drops inputs of its own."""

    ranks: slice
    rate: float
    seed: int

    def of(self, values: Tensor) -> Tensor:
        """The seed gives the same mask each time, which therefore need not be kept."""
        generator = torch.Generator(values.device).manual_seed(self.seed)
        is_kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - self.rate, generator=generator)
        return (values * is_kept).mul_(1 / (1 - self.rate) if self.rate < 1 else 0)


class Projections(NamedTuple):
    """One block's, as one pass finds them. The outputs stand side by side."""

    bases: list[Any]
    widths: list[int]
    down: Tensor | None
    """[ranks, in]"""
    up: Tensor | None
    """[out, ranks], scaled. An adapter's outputs have zeros for the other adapters' ranks."""
    bias: Tensor | None
    dropouts: list[Dropout]

    def trained(self) -> list[Tensor]:
        tensors = self.down, self.up, self.bias, *(base.weight for base in self.bases)
        return [each for each in tensors if each is not None and each.requires_grad]

    def _columns(self, matrix: Tensor) -> Sequence[Tensor]:
        return matrix.split_with_sizes(self.widths, 1) if len(self.widths) > 1 else [matrix]

    def _narrowed(self, inputs: Tensor, down: Tensor) -> Tensor:
        if not self.dropouts:
            return torch.mm(inputs, down.t())
        return torch.cat([each.of(inputs) @ down[each.ranks].t() for each in self.dropouts], 1)

    def forward(self, inputs: Tensor, *, is_decoding: bool) -> tuple[Tensor, Tensor | None]:
        """The outputs, and the adapters' narrow activations. The update comes first, so the sum is rounded once."""
        if self.down is None or self.up is None:
            narrow, outputs = None, inputs.new_empty(inputs.shape[0], sum(self.widths))
        else:
            narrow = self._narrowed(inputs, self.down)
            outputs = torch.mm(narrow, self.up.t())
        for base, columns in zip(self.bases, self._columns(outputs), strict=True):
            if is_decoding and type(base) is not nn.Linear and len(inputs) <= MOST_DECODED_ROWS:
                from bitsandbytes import matmul_4bit

                found = matmul_4bit(inputs, base.weight, base.weight.quant_state)
                (columns.copy_ if narrow is None else columns.add_)(found)
            else:
                columns.addmm_(inputs, dense_weight(base).to(inputs.dtype).t(), beta=int(narrow is not None))
        return outputs if self.bias is None else outputs.add_(self.bias), narrow

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs and of the narrow activations."""
        total = grad_narrow = None
        if self.down is not None and self.up is not None:
            grad_narrow = torch.mm(grad, self.up)
            for dropout in self.dropouts:
                part = dropout.of(grad_narrow[:, dropout.ranks] @ self.down[dropout.ranks])
                total = part if total is None else total.add_(part)
            total = torch.mm(grad_narrow, self.down) if total is None else total
        for base, columns in zip(self.bases, self._columns(grad), strict=True):
            weight = dense_weight(base).to(grad.dtype)
            total = torch.mm(columns, weight) if total is None else total.addmm_(columns, weight)
        assert total is not None
        return total, grad_narrow

    def note_gradients(
        self, found: Gradients, grad: Tensor, inputs: Tensor, narrow: Tensor | None, grad_narrow: Tensor | None
    ) -> None:
        """Of what is trained. It is apart from `backward`, since the kernel after that gives the inputs back."""
        if narrow is not None and grad_narrow is not None:
            found[id(self.up)] = torch.mm(grad.t(), narrow)
            parts = [grad_narrow[:, each.ranks].t() @ each.of(inputs) for each in self.dropouts]
            found[id(self.down)] = torch.cat(parts) if parts else torch.mm(grad_narrow.t(), inputs)
        if self.bias is not None and self.bias.requires_grad:
            found[id(self.bias)] = grad.sum(0)
        for base, first in zip(self.bases, accumulate(self.widths, initial=0), strict=False):
            if base.weight.requires_grad:
                found[id(base.weight)] = torch.mm(grad[:, first : first + base.out_features].t(), inputs)


class Joined(NamedTuple):
    """As in `Projections`, with the blocks along the first dimension."""

    down: Tensor | None
    up: Tensor | None
    bias: Tensor | None


def _kind(lora: Any, base: Any) -> tuple[Any, ...]:
    adapter = lora and (lora.r["default"], lora.scaling["default"])
    return (
        adapter,
        base.in_features,
        base.out_features,
        base.bias is None,
        base.bias is not None and base.bias.requires_grad,
    )


class ProjectionsSource:
    """The same group of layers in every block."""

    def __init__(self, layers_by_block: Sequence[Sequence[Any]]) -> None:
        found = [[adapter_and_base(layer) for layer in layers] for layers in layers_by_block]
        self._bases = [[base for _, base in layers] for layers in found]
        for base in (base for bases in self._bases for base in bases):
            if type(base) is not nn.Linear and type(base).__name__ != "Linear4bit":
                raise Unsupported(f"it has layers of the kind {type(base).__name__}")
        if len({tuple(_kind(*layer) for layer in layers) for layers in found}) > 1:
            raise Unsupported("its blocks do not all have the same adapters")
        self._widths, self._loras = [base.out_features for base in self._bases[0]], [lora for lora, _ in found[0]]
        self._factors = [
            [(lora.lora_A["default"], lora.lora_B["default"]) for lora, _ in of_all_blocks if lora]
            for of_all_blocks in zip(*found, strict=True)
        ]

    def _ranks(self) -> list[int]:
        """Of each layer's adapter, or 0 if it has none that is on."""
        return [
            len(factors[0][0].weight) if lora and not (lora.disable_adapters or lora.merged_adapters) else 0
            for lora, factors in zip(self._loras, self._factors, strict=True)
        ]

    def _joined_bias(self, like: Tensor) -> Tensor | None:
        if all(base.bias is None for base in self._bases[0]):
            return None
        parts = [
            like.new_zeros(len(bases), width) if bases[0].bias is None else torch.stack([each.bias for each in bases])
            for bases, width in zip(zip(*self._bases, strict=True), self._widths, strict=True)
        ]
        return torch.cat([each.to(like.dtype) for each in parts], 1)

    def joined(self, like: Tensor) -> Joined:
        ranks, downs, ups = self._ranks(), [], []
        if not any(ranks):
            return Joined(None, None, self._joined_bias(like))
        for at, (lora, factors, rank) in enumerate(zip(self._loras, self._factors, ranks, strict=True)):
            if not rank:
                ups.append(like.new_zeros(len(self._bases), self._widths[at], sum(ranks)))
                continue
            downs.append(torch.stack([down.weight for down, _ in factors]).to(like.dtype))
            scaled = (torch.stack([up.weight for _, up in factors]) * lora.scaling["default"]).to(like.dtype)
            ups.append(scaled if len(ranks) == 1 else pad(scaled, (sum(ranks[:at]), sum(ranks[at + 1 :]))))
        down, up = (parts[0] if len(parts) == 1 else torch.cat(parts, 1) for parts in (downs, ups))
        return Joined(down, up, self._joined_bias(like))

    def dropout_rates(self) -> list[tuple[slice, float]]:
        ranks, rates = self._ranks(), []
        for lora, rank, end in zip(self._loras, ranks, accumulate(ranks), strict=True):
            if rank:
                dropout = lora.lora_dropout["default"]
                rates.append((slice(end - rank, end), getattr(dropout, "p", 0.0) if dropout.training else 0.0))
        return rates if any(rate for _, rate in rates) else []

    def by_block(self, joined: Joined) -> list[Projections]:
        rates = self.dropout_rates()
        parts = [[None] * len(self._bases) if each is None else each.unbind() for each in joined]
        return [
            Projections(
                bases, self._widths, down, up, bias, [Dropout(*rate, int(torch.randint(2**62, ()))) for rate in rates]
            )
            for bases, down, up, bias in zip(self._bases, *parts, strict=True)
        ]
