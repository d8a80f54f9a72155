"""A Llama-shaped decoder on a GPU: its blocks are launched one by one, or replayed as a CUDA graph.

It reads the weights of the Transformers model where they lie.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from luthier.kernels.batch import Batch, to_device
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.gpu import tree_attention
from luthier.kernels.gpu.attention import WIDEST_HEAD, make_room, table_of
from luthier.kernels.gpu.block import DecoderBlock, Norm, Pass, in_place, through
from luthier.kernels.gpu.graphs import Recordings, Replayed, recorded_size
from luthier.kernels.gpu.linear import Joined, ProjectionsSource
from luthier.kernels.llama import adapter_and_base, parts_of

MOST_RECORDED_PRODUCTS = 4e11
"""Tokens times one block's weights. Beyond this, even a fast GPU should take longer over a block than the host."""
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

    def _joined(self, like: Tensor) -> list[Joined]:
        return [source.joined(like) for source in self._sources]

    def _addresses(self, joined: Sequence[Joined]) -> list[int] | None:
        """Of the weights that a recording reads where they lie. `None` if the model cannot be recorded as it is."""
        weights = [each.weight for each in (*self._bases, *(norm for parts in self._parts for norm in parts.norms))]
        is_trained = any(x.requires_grad for x in (*weights, *(each.bias for each in joined)) if x is not None)
        has_dropout = any(source.dropout_rates() for source in self._sources)  # A recording would repeat its masks.
        if has_dropout or (is_trained and torch.is_grad_enabled()):
            return None
        return [each.data_ptr() for each in weights]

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

    def _replayed(
        self, recordings: Recordings, joined: Sequence[Joined], addresses: list[int], hidden: Tensor, run: Pass
    ) -> Tensor:
        """The tables are for `recorded_size` tokens. Those that fill the pass up are zeros, and have no gradient."""
        is_there = tuple(tuple(each is not None for each in own) for own in joined)

        def work(hidden: Tensor, turns: Tensor, *others: Tensor) -> Callable[[], None] | None:
            rest = iter(others)
            tables = [next(rest) for _ in run.tables]
            copies = [Joined(*(next(rest) if has else None for has in own)) for own in is_there]
            return in_place(self._blocks(copies), hidden, Pass(turns, tables, run.cached))

        filled = (pad(each, (0, 0, 0, recorded_size(len(each)) - len(each))) for each in (hidden, run.turns))
        inputs = *filled, *run.tables, *(each for own in joined for each in own if each is not None)
        begin = partial(recordings.replay, work, settings=(is_there, run.cached), addresses=addresses)
        return Replayed.apply(begin, *inputs)

    def _cached(self, hidden: Tensor, turns: Tensor, cached: CachedPass) -> Tensor:
        if self not in cached.memo:  # The adapters stay as they are while an engine lives.
            joined = self._joined(hidden)
            cached.memo[self] = joined, self._addresses(joined), self._blocks(joined)
        joined, addresses, blocks = cached.memo[self]
        make_room(cached.slabs[0].store, len(blocks), blocks[0].heads, hidden.dtype, hidden.device)
        query_width, key_width, _ = blocks[0].into_heads.widths
        recordings = self._answering if addresses and len(hidden) <= MOST_RECORDED_ANSWERS else None
        table, shape = table_of(cached, query_width // key_width, recorded_size(len(hidden)) if recordings else None)
        run = Pass(turns, [to_device(table, hidden.device)], shape)
        return (
            self._replayed(recordings, joined, addresses, hidden, run) if recordings else through(blocks, hidden, run)
        )

    def _tables(self, batch: Batch, tokens: int, device: torch.device) -> list[Tensor]:
        assert batch.tree is not None
        return [to_device(tree_attention.table_of(batch.tree, each, tokens), device) for each in self._windows]

    def _packed(self, hidden: Tensor, turns: Tensor, batch: Batch, recomputes: bool) -> Tensor:
        joined, size, device = self._joined(hidden), recorded_size(len(hidden)), hidden.device
        recordings = self._training if torch.is_grad_enabled() and not recomputes else None
        may_replay = recordings and recordings.are_free and size <= self._most_recorded(device)
        if recordings and may_replay and (addresses := self._addresses(joined)):
            return self._replayed(recordings, joined, addresses, hidden, Pass(turns, self._tables(batch, size, device)))
        run = Pass(turns, self._tables(batch, len(hidden), device), None, recomputes)
        return through(self._blocks(joined), hidden, run)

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
