"""The rows that are being answered: their cache, and the passes that move them on."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from luthier.generation.drawing import hand_out
from luthier.generation.jobs import Job
from luthier.hardware.devices import memory_in_use, memory_limit
from luthier.kernels.batch import to_device
from luthier.kernels.cached_attention import CachedPass, KeyValues, SharedPart, Slab, round_size
from luthier.model.root import Model
from luthier.sequences.packs import Indices, shared_length
from luthier.sequences.pictures import after_picture

LONGEST_OWN_PROMPT = {"cpu": 256, "mps": math.inf, "cuda": math.inf}
"""A longer one is stored as a prefix, so that the batch's rows need not all have room for it. Each prefix adds its own
operations to every pass, and launching those would take a GPU longer than the rest of the pass."""
SHORTEST_SHARED = 12
FEWEST_SAVED = {"cpu": 40, "mps": 40, "cuda": 1024}
"""Attending to one more prefix costs every pass about as much as a token or two. Storing it takes a pass of its own,
in which a GPU could have read a thousand."""
IDLE_TOKENS, IDLE_PREFIXES, RECENT_PROMPTS = 8192, 16, 8


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: Indices
    """From the prompt's first. The store holds those from `origin` on, and `before` the others."""
    before: "Chain"
    store: KeyValues

    @property
    def origin(self) -> int:
        return end_of(self.before)


class Link(NamedTuple):
    prefix: Prefix
    end: int
    """Where the row leaves the prefix, which may be before that ends."""


Chain = tuple[Link, ...]


def end_of(chain: Chain) -> int:
    return chain[-1].end if chain else 0


class Prefixes:
    def __init__(self, device: str) -> None:
        self.longest_own, self.fewest_saved = LONGEST_OWN_PROMPT[device], FEWEST_SAVED[device]
        self.stored: list[Prefix] = []
        """The one that was used last is last."""
        self._recent: deque[Indices] = deque(maxlen=RECENT_PROMPTS)

    def find(self, tokens: Indices) -> Chain:
        """The stored prefixes that cover most of these tokens."""
        chain: Chain = ()
        for prefix in sorted(self.stored, key=lambda each: len(each.before)):
            common = shared_length(prefix.tokens, tokens)
            if common >= max(prefix.origin, end_of(chain)) + SHORTEST_SHARED:
                chain = (*prefix.before, Link(prefix, common))
        return chain

    def end_worth_storing(self, tokens: Indices, chain: Chain, waiting: Iterable[Indices]) -> int | None:
        """Up to where to store more of these tokens, judged by the prompts that wait and those that came lately."""
        start = end_of(chain)
        if len(tokens) - start < SHORTEST_SHARED:
            return None
        shared = sorted((shared_length(tokens, other) - start for other in (*waiting, *self._recent)), reverse=True)
        savings = [(size * count, size) for count, size in enumerate(shared, 1) if size >= SHORTEST_SHARED]
        saved, size = max(savings, default=(0, 0))
        if saved >= self.fewest_saved:
            return start + size
        return len(tokens) if len(tokens) - start > self.longest_own else None

    def note_use(self, tokens: Indices, chain: Chain) -> None:
        self._recent.append(tokens)
        for link in reversed(chain):  # A prefix then outlasts those that build on it.
            self.stored = [*(each for each in self.stored if each is not link.prefix), link.prefix]

    def forget_idle(self, chains: Sequence[Chain]) -> None:
        """Drop the oldest of those that none of the chains uses."""
        in_use = {link.prefix for chain in chains for link in chain}
        idle = [prefix for prefix in self.stored if prefix not in in_use]
        while len(idle) > IDLE_PREFIXES or (len(idle) > 1 and sum(each.store.length for each in idle) > IDLE_TOKENS):
            self.stored.remove(idle.pop(0))


MOST_ROWS = {"cpu": 128, "mps": 64, "cuda": 256}
PASS_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 8192}
MOST_SCORES = 2**27
"""Of one layer's attention in one pass. Prompts are read in parts, so memory does not grow with a prompt's square."""
SHARE_OF_FREE_MEMORY, LENGTH_STEP, SHORT_ROW, FEW_TOKENS = 0.3, 32, 96, 8
CPU_TOKENS, LIKELY_ANSWER, ROW_STEP = 12_000, 256, 16
"""Past this many tokens a CPU's step is mostly attention, so more rows would take memory and gain no speed."""
SCORES_SHARE, BYTES_PER_SCORE = 0.15, 12
"""Of the free memory. A score is in fp32, beside its mask and its probability."""


def _free_bytes(model: Model) -> float:
    return max(0, memory_limit(model.runtime, model.device) - memory_in_use(model.device))


def cache_tokens(model: Model) -> int:
    """How many tokens' keys and values to make room for."""
    per_token = model.model_spec.cached_per_token * model.compute_dtype.itemsize
    return int(SHARE_OF_FREE_MEMORY * _free_bytes(model) / per_token)


@dataclass
class RunningRow:
    job: Job
    chain: Chain
    room: int
    """The most tokens that it can come to have of its own, after those of its prefixes."""
    length: int = 0
    """Those that it has."""

    @property
    def has_left(self) -> bool:
        return bool(self.job.finish) and not self.job.keeps_cache

    @property
    def likely_length(self) -> int:
        return max(self.length, self.room - max(0, self.job.most_new_tokens - LIKELY_ANSWER))


class RunningBatch:
    """Rows keep to the front of one store: the last take the places of those that finish, and new ones join behind."""

    def __init__(self, model: Model) -> None:
        self.model, self.prefixes, self.store = model, Prefixes(model.device.type), KeyValues(0, 0)
        self.rows: list[RunningRow] = []
        self.most_rows, self.pass_tokens = MOST_ROWS[model.device.type], PASS_TOKENS[model.device.type]
        self.cache_tokens, self.computed_tokens = cache_tokens(model), 0
        self.most_scores = min(MOST_SCORES, int(SCORES_SHARE * _free_bytes(model) / BYTES_PER_SCORE))
        self._prompts: dict[Job, Indices] = {}
        self._memo: dict[object, Any] = {}

    def smaller(self) -> "RunningBatch | None":
        """An empty batch that takes half of this one's memory, unless this is the least that can answer."""
        if len(self.rows) <= 1 and self.most_scores < MOST_SCORES // 100:
            return None
        batch = RunningBatch(self.model)
        batch.most_rows = max(1, (len(self.rows) or self.most_rows) // 2)
        batch.pass_tokens, batch.most_scores = max(LENGTH_STEP, self.pass_tokens // 2), self.most_scores // 2
        return batch

    def _tokens_within_scores(self, context: int, rows: int = 1) -> int:
        if self.model.paths.gpu_blocks:  # Its scores never leave the kernel.
            return self.pass_tokens
        heads = self.model.model_spec.width // self.model.model_spec.head_width or 1
        return max(FEW_TOKENS, self.most_scores // (heads * context * rows))

    def _filler(self, rows: int) -> int:
        takes_any_shape = self.model.paths.native and self.model.runtime.matmul == "luthier"
        return 0 if takes_any_shape or self.model.paths.gpu_blocks else round_size(rows) - rows

    def _forward(
        self,
        feeds: Sequence[Sequence[int]],
        slabs: list[Slab],
        chains: list[Chain],
        slots: list[int],
        contexts: Sequence[Indices],
    ) -> Tensor:
        """What the head takes at `slots`, after reading each row's feed. `contexts` are as `CachedPass` takes them."""
        uses: dict[Prefix, tuple[list[int], list[int]]] = {}
        start, device = 0, self.model.device
        for feed, chain in zip(feeds, chains, strict=True):
            for link in chain:
                tokens, ends = uses.setdefault(link.prefix, ([], []))
                tokens += range(start, start + len(feed))
                ends += [link.end] * len(feed)
            start += len(feed)
        shared = [SharedPart(each.store, each.origin, *map(np.array, used)) for each, used in uses.items()]
        self.computed_tokens += start
        inputs = to_device(np.concatenate(feeds).astype(np.int64).clip(0), device)
        places = to_device(np.array(slots, np.int64), device)
        seeing = contexts, self.model.pictures_attend_both_ways
        return self.model.head_inputs(
            CachedPass(inputs, slabs, shared, places, self._filler(start), self._memo, *seeing)
        )[0]

    def _store_prefix(self, tokens: Indices, before: Chain) -> Chain:
        origin = end_of(before)
        prefix = Prefix(tokens, before, KeyValues(1, len(tokens) - origin))
        size = min(self.pass_tokens, self._tokens_within_scores(len(tokens)))
        start = origin
        while start < len(tokens):
            end = after_picture(tokens, start + size)
            feed = tokens[start:end].tolist()
            slab = Slab(prefix.store, 0, np.array([origin]), np.array([start - origin]), np.array([len(feed)]))
            self._forward([feed], [slab], [before], [], [tokens[:end]] if tokens.min() < 0 else [])
            start = end
        self.prefixes.stored.append(prefix)
        return (*before, Link(prefix, len(tokens)))

    def _sharable(self, job: Job) -> Indices:
        """A prompt without its last token, whose scores the row needs itself."""
        if job not in self._prompts:
            self._prompts[job] = np.array(job.prompt[:-1], np.int64)
        return self._prompts[job]

    def _chain_for(self, job: Job, waiting: deque[Job]) -> Chain:
        tokens = self._sharable(job)
        chain, others = self.prefixes.find(tokens), islice(waiting, 1, self.most_rows)
        prompts = [self._sharable(other) for other in others]
        while end := self.prefixes.end_worth_storing(tokens, chain, prompts):
            chain = self._store_prefix(tokens[:end], chain)
        return chain

    def _has_room_for(self, row: RunningRow) -> bool:
        rows = [*self.rows, row]
        may_stop = self.model.device.type == "cpu" and len(self.rows) % ROW_STEP == 0  # Products are padded to these.
        if may_stop and sum(each.likely_length for each in self.rows) > CPU_TOKENS:
            return False
        prefixes = {link.prefix for each in rows for link in each.chain}
        own = len(rows) * max(each.room for each in rows)
        return not self.rows or own + sum(prefix.store.length for prefix in prefixes) <= self.cache_tokens

    def _admit(self, waiting: deque[Job]) -> None:
        limit = self.computed_tokens + self.pass_tokens
        feeds = sum(max(0, len(row.job.prompt) - end_of(row.chain) - row.length) for row in self.rows)
        while waiting and len(self.rows) < self.most_rows and self.computed_tokens + feeds < limit:
            if not (job := waiting[0]).finish:
                chain = self._chain_for(job, waiting)
                row = RunningRow(job, chain, len(job.prompt) - end_of(chain) + job.most_new_tokens)
                if not self._has_room_for(row):
                    break
                self.prefixes.note_use(self._sharable(job), chain)
                self.rows.append(row)
                feeds += len(job.context) - end_of(chain)
            self._prompts.pop(waiting.popleft(), None)
        room = max((row.room for row in self.rows), default=0)
        if len(self.rows) > self.store.rows or room > self.store.length:
            length = -(-(room + room // 4) // LENGTH_STEP) * LENGTH_STEP
            wanted = min(self.most_rows, 2 * len(self.rows) + len(waiting), self.cache_tokens // length)
            lengths = [row.length for row in self.rows if row.length]
            self.store = self.store.resized(max(wanted, len(self.rows)), length, lengths)

    def hand_over(self, earlier: Job, job: Job) -> bool:
        """Give a job the row of an earlier one, if that is still there and the two share its prefixes."""
        row = next((each for each in self.rows if each.job is earlier), None)
        shared = shared_length(np.array(earlier.context), np.array(job.prompt[:-1]))
        if row is None or shared < (origin := end_of(row.chain)):
            return False
        row.job, row.length = job, min(row.length, shared - origin)
        row.room = len(job.prompt) - origin + job.most_new_tokens
        return True

    def _retire(self) -> None:
        """Let finished rows leave. The memory of a long one is given back, and what a failed one left is wiped."""
        rows, count = self.rows, sum(not row.has_left for row in self.rows)
        if count == len(rows):
            return
        holes = [at for at in range(count) if rows[at].has_left]
        movers = [at for at in range(count, len(rows)) if not rows[at].has_left]
        stale = [at for at, row in enumerate(rows) if row.length > SHORT_ROW or row.job.finish == "failed"]
        self.store.clear([at for at in stale if at in holes])
        if movers:
            self.store.move(movers, holes, max(rows[at].length for at in movers))
        self.store.clear([at for at in stale if at >= count])
        for hole, mover in zip(holes, movers, strict=True):
            rows[hole] = rows[mover]
        del rows[count:]
        self.prefixes.forget_idle([row.chain for row in rows])

    def _slabs(self, feeds: list[list[int]]) -> list[Slab]:
        """Rows that read a prompt are kept apart from those that read a few tokens, which would be padded to them."""
        slabs = []
        for _, run in groupby(range(len(feeds)), key=lambda at: (bool(feeds[at]), len(feeds[at]) > FEW_TOKENS)):
            if not feeds[(places := list(run))[0]]:
                continue
            columns = [(end_of(self.rows[at].chain), self.rows[at].length, len(feeds[at])) for at in places]
            slabs.append(Slab(self.store, places[0], *np.array(columns).T))
        return slabs

    def _feeds(self) -> list[list[int]]:
        """What each row reads in this pass: all that it lacks, or a part that ends before its wanted positions."""
        feeds: list[list[int]] = []
        for row in self.rows:
            job, origin = row.job, end_of(row.chain)
            if job.finish:  # It waits for the job that goes on from it, or has just been cancelled.
                feeds.append([])
                continue
            row.length = min(row.length, job.kept - origin, len(job.context) - job.wanted - origin)
            feeds.append(job.context[origin + row.length :])
        readers = sum(len(feed) > FEW_TOKENS for feed in feeds) or 1
        most = self._tokens_within_scores(max(len(row.job.context) for row in self.rows), readers)
        rows = zip(feeds, self.rows, strict=True)
        return [feed if len(feed) - row.job.wanted < most else feed[: after_picture(feed, most)] for feed, row in rows]

    def _contexts(self, feeds: list[list[int]]) -> list[Indices]:
        if not any(row.job.pictures for row in self.rows):
            return []
        rows = zip(self.rows, feeds, strict=True)
        return [np.array(row.job.context[: end_of(row.chain) + row.length + len(feed)]) for row, feed in rows if feed]

    def step(self, waiting: deque[Job]) -> None:
        """Let waiting jobs join, and move every row on by one pass."""
        self._retire()
        self._admit(waiting)
        if not self.rows:
            return
        feeds, scored, slots, end = self._feeds(), list[Job](), list[int](), 0
        if not any(feeds):
            return
        for row, feed in zip(self.rows, feeds, strict=True):
            end += len(feed)
            if feed and end_of(row.chain) + row.length + len(feed) == len(row.job.context):
                scored.append(row.job)
                slots += range(end - row.job.wanted, end)
        filler = [0] * self._filler(len(slots))
        chains = [row.chain for row, feed in zip(self.rows, feeds, strict=True) if feed]
        hidden = self._forward(
            [*filter(None, feeds)], self._slabs(feeds), chains, slots + filler, self._contexts(feeds)
        )
        for row, feed in zip(self.rows, feeds, strict=True):
            row.length += len(feed)
        if scored:
            hand_out(scored, self.model.head(hidden)[: len(slots)], is_native=self.model.paths.native)
        self._retire()
