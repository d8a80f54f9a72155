"""The blocks of a BERT-shaped encoder on the CPU kernels. Texts are not padded, and a block is one autograd function.

Only a block's matrices can be trained here. Its norms, and the bias on attention, have to be frozen.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from luthier.kernels.attention import Unsupported
from luthier.kernels.cpu.attention import Attended, TextAttention
from luthier.kernels.cpu.library import Array, as_array, as_tensor, empty_like, kernels, use_torch_threads
from luthier.kernels.cpu.linear import (
    Arithmetic,
    Gradients,
    Linear,
    LinearSource,
    in_order_of,
    project,
    project_backward,
)
from luthier.kernels.llama import Heads

FAMILIES = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")


def is_bert_shaped(config: Any) -> bool:
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    return config.model_type in FAMILIES and activation == "gelu"


def _normed(norm: nn.LayerNorm, inputs: Array) -> Array:
    out = empty_like(inputs)
    kernels().layer_norm(out, inputs, as_array(norm.weight), norm.eps, as_array(norm.bias))
    return out


def _through_norm(norm: nn.LayerNorm, inputs: Array, grad: Array) -> Array:
    out = empty_like(inputs)
    kernels().layer_norm_backward(out, inputs, as_array(norm.weight), norm.eps, grad)
    return out


def _add_to(total: Array, other: Array) -> Array:
    return as_array(as_tensor(total).add_(as_tensor(other)))


class Kept(NamedTuple):
    """What a block keeps for its backward pass."""

    attended: Attended
    after_attention: Array
    middle: Array
    wide: Array
    activated: Array
    after_mlp: Array


class EncoderBlock(NamedTuple):
    heads: Heads
    layers: list[Linear]
    """Query, key, value, output, and the MLP's two."""
    norms: list[nn.LayerNorm]
    attention: TextAttention
    arithmetic: Arithmetic

    def forward(self, hidden: Array) -> tuple[Array, Kept]:
        layers, arithmetic = self.layers, self.arithmetic
        attended = self.attention.forward(0, self.heads, *project(layers[:3], hidden, arithmetic)[0])
        (after_attention,), _ = project(layers[3:4], attended.out, arithmetic, hidden)
        middle = _normed(self.norms[0], after_attention)
        (wide,), _ = project(layers[4:5], middle, arithmetic)
        activated = empty_like(wide)
        kernels().gelu(activated, wide)
        (after_mlp,), _ = project(layers[5:], activated, arithmetic, middle)
        return _normed(self.norms[1], after_mlp), Kept(attended, after_attention, middle, wide, activated, after_mlp)

    def backward(self, hidden: Array, kept: Kept, grad: Array, found: Gradients) -> Array:
        def back(part: slice, grads: list[Array], inputs: Array) -> Array:
            return project_backward(self.layers[part], grads, inputs, [None] * len(grads), self.arithmetic, found)

        grad = _through_norm(self.norms[1], kept.after_mlp, grad)
        grad_wide = back(slice(5, 6), [grad], kept.activated)
        kernels().gelu_backward(grad_wide, kept.wide)
        grad_middle = _add_to(back(slice(4, 5), [grad_wide], kept.middle), grad)
        grad = _through_norm(self.norms[0], kept.after_attention, grad_middle)
        grads = self.attention.backward(self.heads, kept.attended, back(slice(3, 4), [grad], kept.attended.out))
        return _add_to(back(slice(0, 3), grads, hidden), grad)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, block: EncoderBlock, *trained: Tensor) -> Tensor:
        out, kept = block.forward(as_array(hidden))
        ctx.state = block, trained
        # As saved tensors, gradient checkpointing can drop them.
        ctx.save_for_backward(hidden, *map(as_tensor, (*kept.attended, *kept[1:])))
        return as_tensor(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, trained = ctx.state
        hidden, *saved = map(as_array, ctx.saved_tensors)
        kept = Kept(Attended(*saved[: len(Attended._fields)]), *saved[len(Attended._fields) :])
        found: Gradients = []
        grad_hidden = block.backward(hidden, kept, as_array(grad.contiguous()), found)
        return as_tensor(grad_hidden), None, *in_order_of(trained, found)


class NativeEncoder:
    def __init__(self, network: Any, blocks: Sequence[nn.Module], dtype: torch.dtype, matmul: str) -> None:
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and kernels().HAS_BF16):
            raise Unsupported("this processor has no instructions for products in that precision")
        config = network.config
        width = config.hidden_size // config.num_attention_heads
        if width > kernels().WIDEST_HEAD:
            raise Unsupported(f"its heads are wider than {kernels().WIDEST_HEAD}")
        self._network, self._dtype, self.arithmetic = network, dtype, Arithmetic(matmul)
        self._heads = Heads(config.num_attention_heads, width, width**-0.5, 0)
        self._layers = [[LinearSource(x) for x in block.modules() if isinstance(x, nn.Linear)] for block in blocks]
        self._norms = [[each for each in block.modules() if isinstance(each, nn.LayerNorm)] for block in blocks]

    def _relative_bias(self, distances: Array) -> Array:
        encoder = self._network.encoder
        buckets = encoder.relative_position_bucket(torch.from_numpy(distances))
        return as_array(encoder.relative_attention_bias(buckets).T.float().contiguous())

    def embedded(self, windows: Sequence[Sequence[int]]) -> Tensor:
        """The first block's inputs for the windows' tokens, one after another."""
        embeddings = self._network.embeddings
        padding = embeddings.position_embeddings.padding_idx  # RoBERTa and MPNet count from the position after it.
        positions = np.concatenate([np.arange(len(each)) for each in windows]) + (0 if padding is None else padding + 1)
        tokens = torch.from_numpy(np.concatenate(windows).astype(np.int64))
        hidden: Tensor = embeddings(input_ids=tokens[None], position_ids=torch.from_numpy(positions)[None])
        return hidden[0].to(self._dtype).contiguous()

    def through(self, hidden: Tensor, lengths: Sequence[int], blocks: slice, *, in_int8: bool = False) -> Tensor:
        """Run some of the blocks on windows of these lengths. Only frozen ones can be `in_int8`."""
        use_torch_threads()
        arithmetic = self.arithmetic._replace(int8_forward=True, int8_backward=True) if in_int8 else self.arithmetic
        has_bias = self._network.config.model_type == "mpnet"
        attention = TextAttention(np.array(lengths), self._relative_bias if has_bias else None)
        for sources, norms in zip(self._layers[blocks], self._norms[blocks], strict=True):
            block = EncoderBlock(self._heads, [each.read() for each in sources], norms, attention, arithmetic)
            trained = [tensor for layer in block.layers for tensor in layer.trained()]
            if torch.is_grad_enabled() and (trained or hidden.requires_grad):
                hidden = _Block.apply(hidden, block, *trained)
            else:
                hidden = as_tensor(block.forward(as_array(hidden))[0])
        return hidden
