"""A Llama-shaped decoder on a GPU. Each block is one function for autograd, with as few launches as it can have.

It reads the weights of the Transformers model where they lie.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from luthier.kernels import varlen
from luthier.kernels.batch import Batch, Tree, to_device
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.gpu import rowwise
from luthier.kernels.gpu.attention import WIDEST_HEAD, Shape, attend_cached, make_room, table_of
from luthier.kernels.gpu.linear import Gradients, Projections, ProjectionsSource
from luthier.kernels.llama import Heads, parts_of


class Norm(NamedTuple):
    gain: Tensor
    eps: float

    def backward(self, grad: Tensor, inputs: Tensor, found: Gradients, *others: Tensor) -> Tensor:
        """In place. `others` are as `rowwise.norm_backward` takes them."""
        if self.gain.requires_grad:
            unit = rowwise.norm(inputs, torch.ones_like(self.gain), self.eps)
            found[id(self.gain)] = unit.mul_(grad).view(-1, len(self.gain)).sum(0, dtype=torch.float32)
        rowwise.norm_backward(grad, inputs, self.gain, self.eps, *others)
        return grad


class Pass(NamedTuple):
    """What the blocks of one pass share."""

    turns: Tensor
    keys: Tree | tuple[Tensor, Shape]
    """A pack's tree, or the table of the engine's cache."""
    recomputes: bool = False


class Kept(NamedTuple):
    """What a block keeps for its backward pass. The norms' and SwiGLU's backward kernels give their outputs again."""

    unnormed_heads: list[Tensor]
    attended: varlen.Attended | None
    middle: Tensor
    wide: Tensor
    narrows: tuple[Tensor | None, ...]


class DecoderBlock(NamedTuple):
    """A decoder block as one pass finds it."""

    number: int
    heads: Heads
    has_rope: bool
    norms: list[Norm]
    into_heads: Projections
    out_of_heads: Projections
    widening: Projections
    narrowing: Projections

    def trained(self) -> list[Tensor]:
        groups = self.into_heads, self.out_of_heads, self.widening, self.narrowing
        gains = [norm.gain for norm in self.norms if norm.gain.requires_grad]
        return [*gains, *(tensor for group in groups for tensor in group.trained())]

    def _turn(self, joined: Tensor, run: Pass, *, backward: bool) -> None:
        if self.has_rope:
            rowwise.rope(joined, run.turns, sum(self.into_heads.widths[:2]) // self.heads.width, backward=backward)

    def _on_tree(self, run: Pass) -> varlen.BranchAttention:
        assert isinstance(run.keys, Tree), "cached keys have no gradient"
        kernel = varlen.Flash(self.heads.scale, self.heads.window or None)
        return varlen.BranchAttention(run.keys, kernel, run.turns.device)

    def _attend(self, joined: Tensor, run: Pass) -> tuple[Tensor, varlen.Attended | None]:
        if not isinstance(run.keys, Tree):
            return attend_cached(joined, self.number, self.heads, *run.keys), None
        by_head, counts = joined.view(len(joined), -1, self.heads.width), self.into_heads.widths
        attended = self._on_tree(run).forward(*by_head.split_with_sizes([x // self.heads.width for x in counts], 1))
        return attended.output.flatten(1), attended

    def forward(self, hidden: Tensor, run: Pass) -> tuple[Tensor, Kept]:
        norms, is_decoding, unnormed_heads = self.norms, not isinstance(run.keys, Tree), []
        joined, first = self.into_heads.forward(rowwise.norm(hidden, *norms[0]), is_decoding=is_decoding)
        if norms[2:]:
            for norm, columns in zip(norms[2:], joined.split_with_sizes(self.into_heads.widths, 1), strict=False):
                unnormed_heads.append(columns.clone(memory_format=torch.contiguous_format))
                rowwise.norm(unnormed_heads[-1], *norm, out=columns)
        self._turn(joined, run, backward=False)
        mixed, attended = self._attend(joined, run)
        middle, second = self.out_of_heads.forward(mixed, is_decoding=is_decoding)

        wide, third = self.widening.forward(rowwise.norm(middle, *norms[1], added=hidden), is_decoding=is_decoding)
        out, fourth = self.narrowing.forward(rowwise.swiglu(wide), is_decoding=is_decoding)
        return out.add_(middle), Kept(unnormed_heads, attended, middle, wide, (first, second, third, fourth))

    def backward(self, hidden: Tensor, kept: Kept, grad: Tensor, run: Pass, found: Gradients) -> Tensor:
        """It overwrites what was kept."""
        norms, normed, attended = self.norms, torch.empty_like(hidden), kept.attended
        assert attended is not None
        grad_activated, grad_narrow = self.narrowing.backward(grad)
        activated, grad_wide = rowwise.swiglu(kept.wide, grad_activated), kept.wide
        self.narrowing.note_gradients(found, grad, activated, kept.narrows[3], grad_narrow)
        del activated, grad_activated
        grad_normed, grad_narrow = self.widening.backward(grad_wide)
        grad = norms[1].backward(grad_normed, kept.middle, found, grad, normed)
        self.widening.note_gradients(found, grad_wide, normed, kept.narrows[2], grad_narrow)

        grad_mixed, grad_narrow = self.out_of_heads.backward(grad)
        self.out_of_heads.note_gradients(found, grad, attended.output.flatten(1), kept.narrows[1], grad_narrow)
        grad_joined = torch.cat(self._on_tree(run).backward(attended, grad_mixed.view_as(attended.output)), 1).flatten(
            1
        )
        self._turn(grad_joined, run, backward=True)
        if norms[2:]:
            parts = grad_joined.split_with_sizes(self.into_heads.widths, 1)
            for norm, inputs, columns in zip(norms[2:], kept.unnormed_heads, parts, strict=False):
                columns.copy_(norm.backward(columns.contiguous(), inputs, found))
        grad_normed, grad_narrow = self.into_heads.backward(grad_joined)
        grad = norms[0].backward(grad_normed, hidden, found, grad, normed)
        self.into_heads.note_gradients(found, grad_joined, normed, kept.narrows[0], grad_narrow)
        return grad


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, block: DecoderBlock, run: Pass, *trained: Tensor) -> Tensor:
        out, kept = block.forward(hidden, run)
        ctx.save_for_backward(hidden)
        ctx.state = block, run, None if run.recomputes else kept, trained
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, run, kept, trained = ctx.state
        del ctx.state
        (hidden,), found = ctx.saved_tensors, Gradients()
        grad_hidden = block.backward(hidden, kept or block.forward(hidden, run)[1], grad.contiguous(), run, found)
        return grad_hidden, None, None, *(found[id(each)] for each in trained)


def _through(blocks: list[DecoderBlock], hidden: Tensor, run: Pass) -> Tensor:
    for block in blocks:
        if torch.is_grad_enabled():
            hidden = _Block.apply(hidden, block, run, *block.trained())
        else:
            hidden = block.forward(hidden, run)[0]
    return hidden


class GpuDecoder:
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        self._body, self._dtype = transformer.get_decoder(), dtype
        self._parts = [parts_of(block, WIDEST_HEAD) for block in self._body.layers]
        groups = slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7)
        self._sources = [ProjectionsSource([each.layers[group] for each in self._parts]) for group in groups]

    def _blocks(self, like: Tensor) -> list[DecoderBlock]:
        groups = zip(*(source.by_block(like) for source in self._sources), strict=True)
        return [
            DecoderBlock(
                number, parts.heads, parts.has_rope, [Norm(x.weight, x.variance_epsilon) for x in parts.norms], *own
            )
            for number, (parts, own) in enumerate(zip(self._parts, groups, strict=True))
        ]

    def _cached(self, hidden: Tensor, turns: Tensor, cached: CachedPass) -> Tensor:
        if self not in cached.memo:  # The adapters stay as they are while an engine lives.
            cached.memo[self] = self._blocks(hidden)
        blocks = cached.memo[self]
        make_room(cached.slabs[0].store, len(blocks), blocks[0].heads, hidden.dtype, hidden.device)
        query_width, key_width, _ = blocks[0].into_heads.widths
        table, shape = table_of(cached, query_width // key_width)
        return _through(blocks, hidden, Pass(turns, (to_device(table, hidden.device), shape)))

    def __call__(self, embedded: Tensor, batch: Batch | CachedPass, recomputes: bool) -> Tensor:
        """What the head takes at each of the batch's slots, from its tokens' embeddings: [tokens, width]."""
        with torch.cuda.device_of(embedded), torch.autocast(embedded.device.type, enabled=False):
            cosines, sines = self._body.rotary_emb(embedded.new_empty(0, dtype=torch.float32), batch.positions)
            half = cosines.shape[-1] // 2
            turns = torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)
            hidden = embedded.to(self._dtype).contiguous()
            if isinstance(batch, CachedPass):
                hidden = self._cached(hidden, turns, batch)
            else:
                assert batch.tree is not None
                hidden = _through(self._blocks(hidden), hidden, Pass(turns, batch.tree, recomputes))
        normed: Tensor = self._body.norm(hidden.index_select(0, batch.slots))
        return normed.to(self._dtype)
