"""Stored sources as one corpus: hold-out, order, blocks and mixing."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.blocks import block_of, block_starts
from luthier.data.corpus.encoding import Kind, group_of
from luthier.data.corpus.feed import Cursor
from luthier.data.corpus.holdout import choose_held_out
from luthier.data.corpus.store import INDEX, Store, open_store
from luthier.data.rows import Tally
from luthier.data.sources.files import find_files
from luthier.display import Progress
from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData, TaughtSource
from luthier.recipe.schema import Data, Source
from luthier.sequences.example import Example
from luthier.sequences.group import Group

Positions = NDArray[np.int64]
Settings = TypeVar("Settings", bound=Data)


def limit_share(settings: ResolvedData, source: int) -> int | None:
    """The share of the row limit that a mix takes from one source."""
    weights = settings.weights
    return settings.limit and math.ceil(settings.limit * weights[source] / sum(weights))


def for_source(settings: Settings, source: Source, limit: int | None) -> Settings:
    if isinstance(source, TaughtSource):
        unset = dict.fromkeys(("prompt", "answer", "system", "limit", "split", "encoding", "header"))
        return settings.replace(sources=(source,), format="chat", **unset)
    limit = min(filter(None, (limit, source.limit)), default=None)
    return settings.replace(sources=(source,), limit=limit, split=source.split_name)


class Stores:
    """The examples of all sources, numbered through."""

    def __init__(
        self, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress, *, held_out: bool = False
    ) -> None:
        self.settings, self.tally = settings, Tally()
        self.stores: list[Store] = []
        for number, source in enumerate(settings.sources):
            limit = (
                limit_share(settings, number) if settings.mixed else settings.limit and settings.limit - self.tally.rows
            )
            if limit == 0 and not isinstance(source, TaughtSource):
                self.tally.warn(f"{source.path} is not read: the row limit is reached before it.")
                continue
            files = find_files(source, self.tally, held_out=held_out)
            own = for_source(settings, source, limit)
            self.stores.append(open_store(files, own, vocabulary, progress))
            self.tally.add(self.stores[-1].tally)
        self.index = np.concatenate([np.empty(0, INDEX), *(store.index for store in self.stores)])
        self.asked = [each for store in self.stores for each in store.asked]
        self.bounds = np.cumsum([0, *(len(store.index) for store in self.stores)])
        require_examples(len(self.index), settings, self.tally)

    @property
    def labelled(self) -> int:
        """How many examples come before a teacher's. If there are no others, those count."""
        has_both = len(self.stores) > 1 and isinstance(self.settings.sources[-1], TaughtSource)
        return int(self.bounds[-2 if has_both else -1])

    def example(self, position: int) -> Example:
        source = int(np.searchsorted(self.bounds, position, side="right")) - 1
        return self.stores[source][position - self.bounds[source]]

    def fingerprint(self) -> str:
        keys = repr([store.sort_keys for store in self.stores]).encode()
        keys += self.index["kind"].tobytes() if self.settings.feedback else b""
        keys += repr([each[1:] for each in self.asked]).encode() if self.asked else b""  # Files may move.
        return hashlib.sha256(self.index["content"].tobytes() + keys).hexdigest()[:32]

    def sorted(self, positions: Positions) -> Positions:
        if self.settings.sort_field is None:
            return positions
        keys = [key for store in self.stores for key in store.sort_keys]
        if len({isinstance(key, str) for key in keys}) > 1:
            self.tally.warn(f"{self.settings.sort_field} holds numbers and text. The numbers are sorted first.")
        return np.array(sorted(positions.tolist(), key=lambda at: (isinstance(keys[at], str), keys[at])), np.int64)


def require_examples(count: int, settings: ResolvedData, tally: Tally) -> None:
    if not count:
        names = ", ".join(source.path for source in settings.sources)
        causes = " ".join(tally.messages()) or "It has no rows."
        raise InputError(names, f"nothing is left to train on. {causes}", "Check the data and its settings.")


class Selection(Sequence[Group]):
    """Some of the stored examples as groups, read on demand, with short documents joined if `as_blocks`."""

    def __init__(self, stores: Stores, positions: Positions, *, as_blocks: bool = False) -> None:
        self.stores, self.positions = stores, positions
        index, settings = stores.index[positions], stores.settings
        self.starts, self.lengths = np.arange(0, len(positions), settings.group_size), index["length"]
        self.kinds = index["kind"]
        if settings.feedback:
            self.starts = np.flatnonzero(index["starts_row"])
        self._joins = as_blocks and settings.group_size == 1 and (index["kind"] == Kind.TEXT).any()
        if self._joins:
            self.starts = np.array(block_starts(index["length"].tolist(), index["kind"].tolist(), settings))
            self.lengths = np.add.reduceat(index["length"], self.starts)
        self.trained_tokens = int(index["trained"].sum())

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, at: int) -> Group: ...
    @overload
    def __getitem__(self, at: slice) -> list[Group]: ...
    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        at = range(len(self))[at]
        end = self.starts[at + 1] if at + 1 < len(self) else None
        examples = [self.stores.example(position) for position in self.positions[self.starts[at] : end]]
        if self._joins:
            return block_of(examples)
        asked = self.stores.asked[self.positions[self.starts[at]]] if self.stores.asked else None
        return group_of(examples, self.kinds[self.starts[at] : end].tolist(), asked)


class StoredFeed:
    """Steps of stored groups. The order of an epoch is a function of the seed and the epoch's number."""

    def __init__(self, stores: Stores, positions: Positions, seed: int) -> None:
        settings = stores.settings
        self.stores, self.positions = stores, positions
        self.seed, self.shuffle = seed, settings.order == "shuffle"
        parts = np.split(positions, np.searchsorted(positions, stores.bounds[1:-1])) if settings.mixed else [positions]
        self.parts = [Selection(stores, stores.sorted(part), as_blocks=True) for part in parts]
        self.counts = [len(part) for part in self.parts]
        if settings.mixed:
            weights, total = settings.weights, sum(self.counts)
            self.counts = [max(1, round(total * weight / sum(weights))) for weight in weights]
            for source, part in zip(settings.sources, self.parts, strict=True):
                if not len(part):
                    raise InputError(source.path, "has nothing to train on, so it cannot be mixed in.", "Remove it.")

    def report_mix(self, tally: Tally) -> None:
        sources = self.stores.settings.sources if self.stores.settings.mixed else ()
        for source, part, count in zip(sources, self.parts, self.counts, strict=False):
            tally.warn(f"An epoch of the mix draws {count:,} examples from the {len(part):,} of {source.path}.")

    def split_off(self, rows: int) -> tuple["StoredFeed", Selection]:
        """A feed without some rows, and those rows. They are chosen as held-out rows are."""
        stores, size = self.stores, self.stores.settings.group_size
        chosen = choose_held_out(stores.index[self.positions], rows, self.seed).reshape(-1, size).all(1).repeat(size)
        return StoredFeed(stores, self.positions[~chosen], self.seed), Selection(stores, self.positions[chosen])

    def _drawn(self, part: int, epoch: int) -> Positions:
        """A source's rows for an epoch. They follow on from the last, so a light weight loses none."""
        size, count = len(self.parts[part]), self.counts[part]
        first, skipped = divmod(epoch * count, size)
        cycles = range(first, first + math.ceil((skipped + count) / size))
        orders = [
            np.random.default_rng([self.seed, 1, part, cycle]).permutation(size) if self.shuffle else np.arange(size)
            for cycle in cycles
        ]
        return np.concatenate(orders)[skipped : skipped + count]

    def steps(self, batch_size: int, cursor: Cursor) -> Iterator[tuple[list[Group], Cursor]]:
        evenly = np.argsort(np.concatenate([(np.arange(count) + 0.5) / count for count in self.counts]), kind="stable")
        parts = np.repeat(np.arange(len(self.parts)), self.counts)[evenly]
        epoch, _, position = cursor
        while True:
            drawn = np.concatenate([self._drawn(part, epoch) for part in range(len(self.parts))])[evenly]
            for start in range(position, len(drawn), batch_size):
                members = range(start, min(start + batch_size, len(drawn)))
                yield [self.parts[parts[at]][drawn[at]] for at in members], Cursor(epoch, 0, members.stop)
            epoch, position = epoch + 1, 0

    def late_messages(self) -> list[str]:
        return []
