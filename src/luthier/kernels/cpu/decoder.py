"""A Llama-shaped decoder on the CPU kernels. Its blocks are one function for autograd, scheduled by hand.

It reads the weights of the Transformers model where they lie, so there is nothing to keep in step with them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from luthier.kernels.attention import Unsupported
from luthier.kernels.batch import Batch
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.cpu.attention import Attended, CacheAttention, TreeAttention
from luthier.kernels.cpu.library import (
    ARRAY_TYPES,
    Array,
    as_array,
    as_tensor,
    empty_like,
    kernels,
    use_torch_threads,
    why_missing,
)
from luthier.kernels.cpu.linear import (
    Arithmetic,
    Gradients,
    Linear,
    LinearSource,
    Source,
    Value,
    project,
    project_backward,
)
from luthier.kernels.llama import Heads, parts_of


class Norm(NamedTuple):
    """RMSNorm, of each part of a row that is as wide as the gain."""

    gain: Value
    eps: float

    def _parts(self, rows: Array) -> Array:
        return rows.reshape(-1, len(self.gain.array))

    def forward(self, inputs: Array) -> Array:
        out = empty_like(inputs)
        kernels().norm(self._parts(out), self._parts(inputs), self.gain.array, self.eps)
        return out

    def backward(self, inputs: Array, grad: Array, found: Gradients, added: Array | None = None) -> Array:
        out, inputs, grad = empty_like(inputs), self._parts(inputs), self._parts(grad)
        if self.gain.tensor.requires_grad:
            unit = empty_like(inputs)
            kernels().norm(unit, inputs, np.ones(inputs.shape[1], np.float32), self.eps)
            found.append((self.gain.tensor, as_array(as_tensor(unit).float().mul_(as_tensor(grad)).sum(0))))
        kernels().norm_backward(self._parts(out), inputs, self.gain.array, self.eps, grad, added)
        return out


class NormSource:
    def __init__(self, module: Any) -> None:
        self._gain, self._eps = Source(module), module.variance_epsilon

    def read(self) -> Norm:
        return Norm(self._gain.read(), self._eps)


class Pass(NamedTuple):
    """What the blocks of one pass share."""

    attention: TreeAttention | CacheAttention
    cosines: Array
    sines: Array
    arithmetic: Arithmetic
    recomputes: bool


class Kept(NamedTuple):
    """What a block keeps for its backward pass. The norms' and SwiGLU's outputs are cheaper to compute again."""

    unnormed_heads: list[Array]
    attended: Attended
    middle: Array
    gate: Array
    up: Array
    narrows: list[Array | None]


class DecoderBlock(NamedTuple):
    """A decoder block as one pass finds it."""

    number: int
    heads: Heads
    has_rope: bool
    layers: list[Linear]
    """Query, key, value, output, gate, up and down."""
    norms: list[Norm]
    """Before attention, before the MLP, and those of the queries and the keys if it has them."""
    rows: Array | None = None
    """In the last block, only the positions that are scored go on from attention."""

    def trained(self) -> list[Tensor]:
        gains = [norm.gain.tensor for norm in self.norms if norm.gain.tensor.requires_grad]
        return [*gains, *(tensor for layer in self.layers for tensor in layer.trained())]

    def _wanted(self, matrix: Array) -> Array:
        return matrix if self.rows is None else matrix[self.rows]

    def _among_all(self, grad: Array, count: int) -> Array:
        if self.rows is None:
            return grad
        whole = np.zeros((count, grad.shape[1]), grad.dtype)
        whole[self.rows] = grad
        return whole

    def forward(self, hidden: Array, run: Pass) -> tuple[Array, Kept]:
        layers, norms, arithmetic = self.layers, self.norms, run.arithmetic
        (queries, keys, values), narrows = project(layers[:3], norms[0].forward(hidden), arithmetic)
        unnormed_heads = [queries, keys] if norms[2:] else []
        if unnormed_heads:
            queries, keys = norms[2].forward(queries), norms[3].forward(keys)
        if self.has_rope:
            kernels().rope(queries, run.cosines, run.sines)
            kernels().rope(keys, run.cosines, run.sines)
        attended = run.attention.forward(self.number, self.heads, queries, keys, values)
        (middle,), out_narrows = project(layers[3:4], self._wanted(attended.out), arithmetic, self._wanted(hidden))

        (gate, up), wide_narrows = project(layers[4:6], norms[1].forward(middle), arithmetic)
        activated = empty_like(gate)
        kernels().swiglu(activated, gate, up)
        (out,), down_narrows = project(layers[6:], activated, arithmetic, middle)
        return out, Kept(
            unnormed_heads, attended, middle, gate, up, narrows + out_narrows + wide_narrows + down_narrows
        )

    def backward(self, hidden: Array, kept: Kept, grad: Array, run: Pass, found: Gradients) -> Array:
        """It overwrites what was kept."""

        def back(part: slice, grads: list[Array], inputs: Array) -> Array:
            return project_backward(self.layers[part], grads, inputs, kept.narrows[part], run.arithmetic, found)

        norms, attended = self.norms, kept.attended
        activated = empty_like(kept.gate)
        kernels().swiglu(activated, kept.gate, kept.up)
        kernels().swiglu_backward(back(slice(6, 7), [grad], activated), kept.gate, kept.up)
        grad_normed = back(slice(4, 6), [kept.gate, kept.up], norms[1].forward(kept.middle))
        grad = norms[1].backward(kept.middle, grad_normed, found, grad)

        assert isinstance(run.attention, TreeAttention), "cached keys have no gradient"
        grad_attended = self._among_all(back(slice(3, 4), [grad], self._wanted(attended.out)), len(hidden))
        grads = run.attention.backward(self.heads, attended, grad_attended)
        if self.has_rope:
            kernels().rope(grads[0], run.cosines, run.sines, True)
            kernels().rope(grads[1], run.cosines, run.sines, True)
        for at, inputs in enumerate(kept.unnormed_heads):
            grads[at] = norms[2 + at].backward(inputs, grads[at], found)
        grad_normed = back(slice(0, 3), grads, norms[0].forward(hidden))
        return norms[0].backward(hidden, grad_normed, found, self._among_all(grad, len(hidden)))


def _add_gradient(tensor: Tensor, grad: Tensor) -> None:
    if not tensor.is_leaf:  # It is computed from others, as a stacked adapter's is.
        torch.autograd.backward(tensor, grad.to(tensor.dtype))
    elif tensor.grad is None:
        tensor.grad = grad.to(tensor.dtype)
    else:
        tensor.grad += grad


class _Blocks(torch.autograd.Function):
    """It adds its parameters' gradients to their `grad` itself. Autograd is slow to pass on hundreds of small ones."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, blocks: Sequence[DecoderBlock], run: Pass) -> Tensor:
        ctx.run, ctx.passed, inputs = run, [], as_array(hidden)
        for block in blocks:
            out, kept = block.forward(inputs, run)
            ctx.passed.append((block, inputs, None if run.recomputes else kept))
            inputs = out
            del kept
        return as_tensor(inputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        run, grad = ctx.run, as_array(grad_out.contiguous())
        assert ctx.passed, "a backward pass overwrites what the next would need"
        while ctx.passed:
            block, inputs, kept = ctx.passed.pop()
            found: Gradients = []
            grad = block.backward(inputs, kept or block.forward(inputs, run)[1], grad, run, found)
            for tensor, own in found:
                _add_gradient(tensor, as_tensor(own))
        return as_tensor(grad), None, None


class BlockSource:
    def __init__(self, number: int, module: Any) -> None:
        layers, norms, self.heads, self._has_rope = parts_of(module, kernels().WIDEST_HEAD)
        self._layers, self._norms = list(map(LinearSource, layers)), list(map(NormSource, norms))
        self._number = number

    def read(self) -> DecoderBlock:
        layers, norms = [each.read() for each in self._layers], [each.read() for each in self._norms]
        return DecoderBlock(self._number, self.heads, self._has_rope, layers, norms)


class NativeDecoder:
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        if reason := why_missing():
            raise Unsupported(reason)
        if dtype not in ARRAY_TYPES or (dtype == torch.bfloat16 and not kernels().HAS_BF16):
            raise Unsupported("this processor has no instructions for products in that precision")
        self._body, self.dtype = transformer.get_decoder(), dtype
        self._blocks = [BlockSource(number, module) for number, module in enumerate(self._body.layers)]

    def __call__(self, embedded: Tensor, batch: Batch | CachedPass, arithmetic: Arithmetic, recomputes: bool) -> Tensor:
        """What the head takes at each of the batch's slots, from its tokens' embeddings: [tokens, width]."""
        use_torch_threads()
        attention: TreeAttention | CacheAttention
        if isinstance(batch, CachedPass):
            attention = CacheAttention(batch, self._blocks[0].heads.key_heads)
        else:
            assert batch.tree is not None
            attention = TreeAttention(batch.tree)
        turns = self._body.rotary_emb(torch.empty(0), batch.positions)  # In fp32, since that is the argument's type.
        cosines, sines = (as_array(each[0, :, : each.shape[-1] // 2]) for each in turns)
        run = Pass(attention, cosines, sines, arithmetic, recomputes)
        hidden = embedded.to(self.dtype).contiguous()
        memo = batch.memo if isinstance(batch, CachedPass) else {}
        if self not in memo:
            memo[self] = [source.read() for source in self._blocks]
        blocks = [*memo[self][:-1], memo[self][-1]._replace(rows=batch.slots.numpy())]
        for at, block in enumerate(blocks):
            if torch.is_grad_enabled() and (hidden.requires_grad or block.trained()):
                hidden = _Blocks.apply(hidden.requires_grad_(), blocks[at:], run)
                break
            hidden = as_tensor(block.forward(as_array(hidden), run)[0])
        normed: Tensor = self._body.norm(hidden)
        return normed.to(self.dtype)
