"""A Llama-shaped block on a GPU, as one function for autograd with as few launches as it can have."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from luthier.kernels.gpu import rowwise, tree_attention
from luthier.kernels.gpu.attention import Shape, attend_cached
from luthier.kernels.gpu.linear import Gradients, Projections
from luthier.kernels.llama import Heads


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
    tables: Sequence[Tensor]
    """Of a pack's tree, one for each window that the blocks have. Or the one of the engine's cache."""
    cached: Shape | None = None
    recomputes: bool = False


class Kept(NamedTuple):
    """What a block keeps for its backward pass. The norms' and SwiGLU's backward kernels give their outputs again."""

    unnormed_heads: list[Tensor]
    attended: tuple[Tensor, Tensor, Tensor]
    """Attention's outputs, the logarithms of its sums, and its inputs."""
    middle: Tensor
    wide: Tensor
    narrows: tuple[Tensor | None, ...]


class DecoderBlock(NamedTuple):
    """A decoder block as one pass finds it."""

    number: int
    heads: Heads
    table: int
    """Which of a tree's tables has its window."""
    has_rope: bool
    norms: list[Norm]
    into_heads: Projections
    out_of_heads: Projections
    widening: Projections
    narrowing: Projections

    @property
    def groups(self) -> tuple[Projections, ...]:
        return self.into_heads, self.out_of_heads, self.widening, self.narrowing

    def trained(self) -> list[Tensor]:
        gains = [norm.gain for norm in self.norms if norm.gain.requires_grad]
        return [*gains, *(tensor for group in self.groups for tensor in group.trained())]

    def _turn(self, joined: Tensor, run: Pass, *, backward: bool) -> None:
        if self.has_rope:
            rowwise.rope(joined, run.turns, sum(self.into_heads.widths[:2]) // self.heads.width, backward=backward)

    def _attend(self, joined: Tensor, run: Pass) -> tuple[Tensor, Tensor, Tensor]:
        if run.cached:
            return attend_cached(joined, self.number, self.heads, run.tables[0], run.cached), joined, joined
        return *tree_attention.attend(joined, self.heads, run.tables[self.table]), joined

    def forward(self, hidden: Tensor, run: Pass) -> tuple[Tensor, Kept]:
        norms, is_decoding, unnormed_heads = self.norms, run.cached is not None, []
        joined, first = self.into_heads.forward(rowwise.norm(hidden, *norms[0]), is_decoding=is_decoding)
        if norms[2:]:
            for norm, columns in zip(norms[2:], joined.split_with_sizes(self.into_heads.widths, 1), strict=False):
                unnormed_heads.append(columns.clone(memory_format=torch.contiguous_format))
                rowwise.norm(unnormed_heads[-1], *norm, out=columns)
        self._turn(joined, run, backward=False)
        attended = self._attend(joined, run)
        middle, second = self.out_of_heads.forward(attended[0], is_decoding=is_decoding)

        wide, third = self.widening.forward(rowwise.norm(middle, *norms[1], added=hidden), is_decoding=is_decoding)
        out, fourth = self.narrowing.forward(rowwise.swiglu(wide), is_decoding=is_decoding)
        return out.add_(middle), Kept(unnormed_heads, attended, middle, wide, (first, second, third, fourth))

    def backward(self, hidden: Tensor, kept: Kept, grad: Tensor, run: Pass, found: Gradients) -> Tensor:
        """It overwrites what was kept."""
        norms, normed, attended = self.norms, torch.empty_like(hidden), kept.attended
        grad_activated, grad_narrow = self.narrowing.backward(grad)
        activated, grad_wide = rowwise.swiglu(kept.wide, grad_activated), kept.wide
        self.narrowing.note_gradients(found, grad, activated, kept.narrows[3], grad_narrow)
        del activated, grad_activated
        grad_normed, grad_narrow = self.widening.backward(grad_wide)
        grad = norms[1].backward(grad_normed, kept.middle, found, grad, normed)
        self.widening.note_gradients(found, grad_wide, normed, kept.narrows[2], grad_narrow)

        grad_mixed, grad_narrow = self.out_of_heads.backward(grad)
        self.out_of_heads.note_gradients(found, grad, attended[0], kept.narrows[1], grad_narrow)
        grad_joined = tree_attention.attend_backward(grad_mixed, *attended, self.heads, run.tables[self.table])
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


def through(blocks: list[DecoderBlock], hidden: Tensor, run: Pass) -> Tensor:
    for block in blocks:
        if torch.is_grad_enabled():
            hidden = _Block.apply(hidden, block, run, *block.trained())
        else:
            hidden = block.forward(hidden, run)[0]
    return hidden


def in_place(blocks: list[DecoderBlock], hidden: Tensor, run: Pass) -> Callable[[], None] | None:
    """The pass as it is recorded. Its backward pass turns `hidden` and the adapters into their gradients."""
    if run.cached:
        hidden.copy_(through(blocks, hidden, run))
        return None
    inputs, kept = [hidden.clone()], []
    for block in blocks:
        out, own = block.forward(inputs[-1], run)
        inputs.append(out)
        kept.append(own)
    hidden.copy_(inputs.pop())

    def backward() -> None:
        grad = hidden
        for block in reversed(blocks):
            grad = block.backward(inputs.pop(), kept.pop(), grad, run, found := Gradients())
            if adapters := [x for group in block.groups for x in (group.down, group.up) if x is not None]:
                torch._foreach_copy_(adapters, [found[id(each)] for each in adapters])
        hidden.copy_(grad)

    return backward
