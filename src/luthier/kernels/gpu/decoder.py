"""A Llama-shaped decoder on a GPU. Each block is one function for autograd, with as few launches as it can have.

It reads the weights of the Transformers model where they lie.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from luthier.kernels.batch import Batch, to_device
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.gpu import rowwise, tree_attention
from luthier.kernels.gpu.attention import WIDEST_HEAD, Shape, attend_cached, make_room, table_of
from luthier.kernels.gpu.graphs import Recordings, Replay, recorded_size
from luthier.kernels.gpu.linear import Gradients, Joined, Projections, ProjectionsSource
from luthier.kernels.llama import Heads, adapter_and_base, parts_of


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


def _through(blocks: list[DecoderBlock], hidden: Tensor, run: Pass) -> Tensor:
    for block in blocks:
        if torch.is_grad_enabled():
            hidden = _Block.apply(hidden, block, run, *block.trained())
        else:
            hidden = block.forward(hidden, run)[0]
    return hidden


def _in_place(blocks: list[DecoderBlock], hidden: Tensor, run: Pass) -> Callable[[], None] | None:
    """The pass as it is recorded. Its backward pass turns `hidden` and the adapters into their gradients."""
    if run.cached:
        hidden.copy_(_through(blocks, hidden, run))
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


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, begin: Callable[[Sequence[Tensor]], Replay], *inputs: Tensor) -> Tensor:
        replay = begin(inputs)
        ctx.replay = replay
        return replay.buffers[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        buffers, (backward,) = ctx.replay.buffers, ctx.replay.later_parts
        del ctx.replay
        buffers[0].copy_(grad)
        backward()
        return None, *(
            x.clone() if is_needed else None for x, is_needed in zip(buffers, ctx.needs_input_grad[1:], strict=True)
        )


class Weights(NamedTuple):
    """The model as one pass finds it."""

    joined: list[Joined]
    addresses: list[int]
    """Of the weights that are read where they lie."""
    suit_a_recording: bool


MOST_RECORDED_PRODUCTS = 4e11
"""Tokens times one block's weights. Beyond this, the fastest GPU takes longer over a block than the host does."""
MOST_RECORDED_ANSWERS, RECORDED_MEMORY = 512, 0.1
"""In tokens, and as a share of the GPU's. Passes that are not recorded cannot use the recordings' memory."""


class GpuDecoder:
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        self._body, self._dtype = transformer.get_decoder(), dtype
        self._parts = [parts_of(block, WIDEST_HEAD) for block in self._body.layers]
        groups = slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7)
        self._sources = [ProjectionsSource([each.layers[group] for each in self._parts]) for group in groups]
        self._windows = sorted({each.heads.window for each in self._parts})
        self._bases = [adapter_and_base(layer)[1] for each in self._parts for layer in each.layers]
        self._training: Recordings | None = None
        self._answering: Recordings | None = None

    def use_graphs(self, wanted: bool) -> None:
        self._training, self._answering = (Recordings(), Recordings()) if wanted else (None, None)

    def _most_recorded(self, device: torch.device) -> float:
        """The tokens of the largest pass that is worth recording."""
        block = self._bases[: len(self._parts[0].layers)]
        kept = (
            (sum(each.out_features for each in block) + block[3].in_features) * len(self._parts) * self._dtype.itemsize
        )
        memory = RECORDED_MEMORY * torch.cuda.get_device_properties(device).total_memory
        return float(min(memory / kept, MOST_RECORDED_PRODUCTS / sum(x.in_features * x.out_features for x in block)))

    def _weights(self, like: Tensor) -> Weights:
        joined = [source.joined(like) for source in self._sources]
        in_place = [each.weight for each in (*self._bases, *(norm for parts in self._parts for norm in parts.norms))]
        is_trained = any(x.requires_grad for x in (*in_place, *(each.bias for each in joined)) if x is not None)
        has_dropout = any(source.dropout_rates() for source in self._sources)  # A recording would repeat its masks.
        suits = not (has_dropout or (is_trained and torch.is_grad_enabled()))
        return Weights(joined, [each.data_ptr() for each in in_place], suits)

    def _blocks(self, joined: Sequence[Joined]) -> list[DecoderBlock]:
        groups = zip(*(source.by_block(own) for source, own in zip(self._sources, joined, strict=True)), strict=True)
        return [
            DecoderBlock(
                number,
                parts.heads,
                self._windows.index(parts.heads.window),
                parts.has_rope,
                [Norm(x.weight, x.variance_epsilon) for x in parts.norms],
                *own,
            )
            for number, (parts, own) in enumerate(zip(self._parts, groups, strict=True))
        ]

    def _replayed(self, recordings: Recordings, weights: Weights, hidden: Tensor, run: Pass) -> Tensor:
        """The tables are for `recorded_size` tokens. Those that fill the pass up are zeros, and have no gradient."""
        is_there = tuple(tuple(each is not None for each in joined) for joined in weights.joined)

        def work(hidden: Tensor, turns: Tensor, *others: Tensor) -> Callable[[], None] | None:
            rest = iter(others)
            tables = [next(rest) for _ in run.tables]
            joined = [Joined(*(next(rest) if has else None for has in own)) for own in is_there]
            return _in_place(self._blocks(joined), hidden, Pass(turns, tables, run.cached))

        filled = (pad(each, (0, 0, 0, recorded_size(len(each)) - len(each))) for each in (hidden, run.turns))
        inputs = *filled, *run.tables, *(each for joined in weights.joined for each in joined if each is not None)
        begin = partial(recordings.replay, work, settings=(is_there, run.cached), addresses=weights.addresses)
        return _Replayed.apply(begin, *inputs)

    def _cached(self, hidden: Tensor, turns: Tensor, cached: CachedPass) -> Tensor:
        if self not in cached.memo:  # The adapters stay as they are while an engine lives.
            cached.memo[self] = (weights := self._weights(hidden)), self._blocks(weights.joined)
        weights, blocks = cached.memo[self]
        make_room(cached.slabs[0].store, len(blocks), blocks[0].heads, hidden.dtype, hidden.device)
        query_width, key_width, _ = blocks[0].into_heads.widths
        recordings = self._answering if weights.suit_a_recording and len(hidden) <= MOST_RECORDED_ANSWERS else None
        table, shape = table_of(cached, query_width // key_width, recorded_size(len(hidden)) if recordings else None)
        run = Pass(turns, [to_device(table, hidden.device)], shape)
        return self._replayed(recordings, weights, hidden, run) if recordings else _through(blocks, hidden, run)

    def _packed(self, hidden: Tensor, turns: Tensor, batch: Batch, recomputes: bool) -> Tensor:
        assert batch.tree is not None
        weights, size = self._weights(hidden), recorded_size(len(hidden))
        recordings = self._training if torch.is_grad_enabled() and weights.suit_a_recording and not recomputes else None
        if not (recordings and recordings.are_free and size <= self._most_recorded(hidden.device)):
            recordings, size = None, len(hidden)
        tables = [to_device(tree_attention.table_of(batch.tree, each, size), hidden.device) for each in self._windows]
        run = Pass(turns, tables, None, recomputes)
        if recordings:
            return self._replayed(recordings, weights, hidden, run)
        return _through(self._blocks(weights.joined), hidden, run)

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
                hidden = self._packed(hidden, turns, batch, recomputes)
        normed: Tensor = self._body.norm(hidden.index_select(0, batch.slots))
        return normed.to(self._dtype)
