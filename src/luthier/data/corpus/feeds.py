"""From a table's examples to the steps of training: in the order of a seed for a store, block by block for a stream."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from luthier import migrations
from luthier.data.chat.prompt_template import load_template
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Kind, Parsed, encoder_for
from luthier.data.corpus.parsing import Reading, batches, parse
from luthier.data.corpus.split import Keys, keys_of
from luthier.data.corpus.store import Stores, Table, for_source, require_examples, row_limit
from luthier.data.rows import Tally
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData
from luthier.sequences.rows import Demonstration, Group, Pair, Prompt, TextBlock
from luthier.storage import digest

Positions = NDArray[np.int64]
BATCHES_PER_BLOCK = 4


class Cursor(NamedTuple):
    """Where the next step begins."""

    epoch: int = 0
    block: int = 0
    position: int = 0


Steps = Iterator[tuple[list[Group], Cursor]]
"""Endless steps, each with the cursor after it. The last step of an epoch may be smaller."""


def _block_starts(index: NDArray[Any], settings: ResolvedData) -> list[int]:
    """Short documents are gathered, so that steps are of a size. Only whole ones follow other text."""
    limit = settings.text_length if settings.pack_text else 0
    starts, room = [], 0
    for at, (length, kind) in enumerate(index[["length", "kind"]].tolist()):
        if kind != Kind.TEXT or length > room:
            starts.append(at)
            room = 0 if kind == Kind.ANSWERS else limit
        room -= length
    return starts


class Selection(Sequence[Group]):
    """Some of a table's examples as groups, which are read on demand. This is the only place that makes them."""

    def __init__(self, table: Table, positions: Positions, *, as_blocks: bool = False) -> None:
        self.table, self.positions, self.entries = table, positions, table.index[positions]
        self.starts: NDArray[Any] = np.arange(len(positions))
        self.lengths = self.entries["length"]
        if table.settings.is_feedback:
            self.starts = np.flatnonzero(self.entries["starts_row"])
        elif as_blocks and (self.entries["kind"] == Kind.TEXT).any():
            self.starts = np.array(_block_starts(self.entries, table.settings))
            self.lengths = np.add.reduceat(self.lengths, self.starts)

    @classmethod
    def whole(cls, table: Table, *, as_blocks: bool = False) -> "Selection":
        return cls(table, np.arange(len(table.index)), as_blocks=as_blocks)

    @classmethod
    def by_keys(cls, table: Table, keys: Keys, among: int | None = None) -> "Selection":
        """The rows with these keys, in the keys' order, and repeated ones once. They come from the first `among`."""
        rank = {key: at for at, key in enumerate(keys.tolist())}
        found = cls(table, np.flatnonzero(np.isin(table.index["key"][:among], keys)))
        distinct: dict[bytes, Positions] = {}
        contents = table.contents
        for positions in np.split(found.positions, found.starts[1:]) if len(found) else ():
            distinct.setdefault(contents[positions].tobytes(), positions)
        ordered = sorted(distinct.values(), key=lambda positions: rank[int(table.index["key"][positions[0]])])
        return cls(table, np.concatenate([np.empty(0, np.int64), *ordered]))

    def first(self, groups: int) -> "Selection":
        return Selection(self.table, self.positions[: self.starts[groups] if groups < len(self) else None])

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, at: int) -> Group: ...
    @overload
    def __getitem__(self, at: slice) -> list[Group]: ...
    def __getitem__(self, at: int | slice) -> Group | list[Group]:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        at = range(len(self))[at]
        own = slice(self.starts[at], self.starts[at + 1] if at + 1 < len(self) else None)
        examples, key = tuple(map(self.table.example, self.positions[own])), int(self.entries["key"][own.start])
        if self.table.settings.is_feedback:
            return Pair(examples, tuple((self.entries["kind"][own] == Kind.GOOD).tolist()), key=key)
        if self.table.asked:
            return Prompt.of(examples[0].tokens[:-1], self.table.asked[self.positions[own.start]], key)
        return (TextBlock if len(examples) > 1 else Demonstration)(examples, key=key)


class StoredFeed:
    """The order of an epoch is a function of the seed and the epoch's number."""

    def __init__(self, stores: Stores, positions: Positions, seed: int) -> None:
        settings = stores.settings
        self.stores, self.positions, self.seed = stores, positions, seed
        parts = np.split(positions, np.searchsorted(positions, stores.bounds[1:-1])) if settings.mixed else [positions]
        self.parts = [Selection(stores, self._sorted(part), as_blocks=True) for part in parts]
        self.counts = [len(part) for part in self.parts]
        if settings.mixed:
            weights, total = settings.weights, sum(self.counts)
            self.counts = [max(1, round(total * weight / sum(weights))) for weight in weights]
            for source, part in zip(settings.sources, self.parts, strict=True):
                if not len(part):
                    raise InputError(source.path, "has nothing to train on, so it cannot be mixed in.", "Remove it.")

    def _sorted(self, positions: Positions) -> Positions:
        if (column := self.stores.settings.sort_field) is None:
            return positions
        keys = [key for store in self.stores.stores for key in store.sort_keys]
        if len({isinstance(key, str) for key in keys}) > 1:
            self.stores.tally.warn(f"{column} holds numbers and text. The numbers are sorted first.")
        return np.array(sorted(positions.tolist(), key=lambda at: (isinstance(keys[at], str), keys[at])), np.int64)

    def trained_keys(self) -> Keys:
        return keys_of(self.stores.index["key"][self.positions], self.stores.earlier_keys)

    def _drawn(self, part: int, epoch: int) -> Positions:
        """A source's rows for an epoch. They follow on from the last, so a light weight loses none."""
        size, wanted, shuffle = len(self.parts[part]), self.counts[part], self.stores.settings.order == "shuffle"
        first, skipped = divmod(epoch * wanted, size)
        orders = [
            np.random.default_rng([self.seed, 1, part, cycle]).permutation(size) if shuffle else np.arange(size)
            for cycle in range(first, first + math.ceil((skipped + wanted) / size))
        ]
        return np.concatenate(orders)[skipped : skipped + wanted]

    def steps(self, batch_size: int, cursor: Cursor) -> Steps:
        evenly = np.argsort(np.concatenate([(np.arange(size) + 0.5) / size for size in self.counts]), kind="stable")
        parts = np.repeat(np.arange(len(self.parts)), self.counts)[evenly]
        epoch, _, position = cursor
        while True:
            drawn = np.concatenate([self._drawn(part, epoch) for part in range(len(self.parts))])[evenly]
            for start in range(position, len(drawn), batch_size):
                members = range(start, min(start + batch_size, len(drawn)))
                yield [self.parts[parts[at]][drawn[at]] for at in members], Cursor(epoch, 0, members.stop)
            epoch, position = epoch + 1, 0


class StreamFeed:
    """Rows are read while training. Shuffling is within fixed blocks of rows, so a resumed run sees the same."""

    def __init__(self, settings: ResolvedData, vocabulary: Vocabulary, seed: int, tally: Tally) -> None:
        self.settings, self.vocabulary, self.seed = settings, vocabulary, seed
        self.files = [find_files(source, tally, stream=True) for source in settings.sources]
        self.skipped_rows, self.left_out = 0, keys_of()
        self.keys_read: list[Keys] = []
        self.first_epoch = Tally()

    def fingerprint(self) -> str:
        """A digest of the files and settings. `bad_rows` is left out, so that a run may resume with `skip`."""
        settings, unimportant = self.settings, {"sources", "template", "bad_rows", *migrations.NOT_IN_STREAM_DIGEST}
        reading = settings.model_dump(exclude=unimportant, exclude_defaults=True)
        sources = [each.model_dump(exclude={"path", "revision"}, exclude_defaults=True) for each in settings.sources]
        contents = [file.fingerprint() for files in self.files for file in files]
        template = settings.prompt_template and load_template(settings.prompt_template).as_json()
        return digest([contents, reading, sources, template, self.vocabulary.fingerprint, *(settings.tools or ())])

    def trained_keys(self) -> Keys:
        """Those that have been read so far."""
        return np.setdiff1d(keys_of(*self.keys_read), self.left_out)

    def _source_rows(self, source: int, tally: Tally) -> Iterator[Parsed]:
        limit = row_limit(self.settings, source, tally.rows)
        settings = for_source(self.settings, self.settings.sources[source], limit)
        return parse(self.files[source], Reading.to_train(settings, self.vocabulary), tally) if limit != 0 else iter(())

    def _mixed(self, tally: Tally) -> Iterator[Parsed]:
        """The sources' rows, drawn by weight. Sources that run out start again, until each has been read once."""
        sources = range(len(self.files))
        readers = [self._source_rows(source, tally) for source in sources]
        upcoming = [next(reader, None) for reader in readers]
        drawn, unfinished = [0] * len(readers), set(sources)
        while unfinished:
            source = min(sources, key=lambda each: (drawn[each] + 0.5) / self.settings.weights[each])
            if (row := upcoming[source]) is None:
                raise InputError(self.settings.sources[source].path, "has nothing to mix in.", "Remove it.")
            yield row
            drawn[source] += 1
            upcoming[source] = next(readers[source], None)
            if upcoming[source] is None:
                unfinished.discard(source)
                readers[source] = self._source_rows(source, Tally())
                upcoming[source] = next(readers[source], None)

    def rows(self, tally: Tally) -> Iterator[Parsed]:
        """Those of one epoch, numbered."""
        joined = (row for source in range(len(self.files)) for row in self._source_rows(source, tally))
        rows = self._mixed(tally) if self.settings.mixed else joined
        return (row._replace(number=number) for number, row in enumerate(rows))

    def table_of(self, rows: Iterator[Parsed]) -> Table:
        encoder = encoder_for(self.vocabulary, self.settings)
        return Table(self.settings, [item for batch in batches(rows) for item in encoder.encode(batch, Tally())])

    def first_rows(self, count: int) -> Table:
        return self.table_of(islice(self.rows(Tally()), count))

    def blocks(self, tally: Tally, first: int = 0) -> Iterator[Table]:
        """One epoch, block by block. Blocks before `first` are read but not tokenized."""
        encoder = encoder_for(self.vocabulary, self.settings)
        pending = batches(islice(self.rows(tally), self.skipped_rows, None))
        for number in count():
            if not (block := list(islice(pending, BATCHES_PER_BLOCK))):
                return
            if number == first - 1:  # A long document may go on in the next block.
                list(encoder.encode(block[-1][-1:], Tally()))
            if number >= first:
                yield Table(self.settings, [item for batch in block for item in encoder.encode(batch, tally)])

    def trained_in(self, table: Table) -> Selection:
        return Selection(table, np.flatnonzero(~np.isin(table.index["key"], self.left_out)), as_blocks=True)

    def _epoch(self, cursor: Cursor) -> Iterator[tuple[Group, Cursor]]:
        tally = self.first_epoch if cursor.epoch == 0 else Tally()
        for number, table in enumerate(self.blocks(tally, cursor.block), cursor.block):
            if cursor.epoch == 0:
                self.keys_read.append(keys_of(table.index["key"], table.earlier_keys))
            groups = self.trained_in(table)
            order = np.arange(len(groups))
            if self.settings.order == "shuffle":
                np.random.default_rng([self.seed, 2, cursor.epoch, number]).shuffle(order)
            for position in range(cursor.position if number == cursor.block else 0, len(groups)):
                yield groups[order[position]], Cursor(cursor.epoch, number, position + 1)

    def steps(self, batch_size: int, cursor: Cursor) -> Steps:
        for start in chain([cursor], (Cursor(epoch) for epoch in count(cursor.epoch + 1))):
            groups, steps = self._epoch(start), 0
            while step := list(islice(groups, batch_size)):
                steps += 1
                yield [group for group, _ in step], step[-1][1]
            if start == Cursor(start.epoch):
                require_examples(steps, self.settings, self.first_epoch)
