"""Sources that are read while training. Shuffling is within fixed blocks of rows, so a resumed run sees the same."""

from collections.abc import Iterator
from itertools import chain, count, islice

import numpy as np

from luthier.data.blocks import block_starts, join
from luthier.data.encoding import Encoded, Encoder, Parsed
from luthier.data.example import Example
from luthier.data.feed import Cursor
from luthier.data.parsing import Reading, batches, parse
from luthier.data.prompt_template import load_template
from luthier.data.rows import Tally
from luthier.data.sources import find_files
from luthier.data.store import content_hash
from luthier.data.stored import for_source, limit_share, require_examples
from luthier.data.vocabulary import Vocabulary
from luthier.errors import InputError
from luthier.recipe.schema import Data
from luthier.storage import digest

BATCHES_PER_BLOCK = 4


class StreamFeed:
    def __init__(self, settings: Data, vocabulary: Vocabulary, seed: int, tally: Tally) -> None:
        self.settings, self.vocabulary, self.seed = settings, vocabulary, seed
        self.files = [find_files(source, tally, stream=True) for source in settings.sources]
        self.held_out_rows = 0
        self.counted = False
        self._held_out_contents: set[int] = set()
        self._first_epoch = Tally()

    def fingerprint(self) -> str:
        """Skipping bad rows changes nothing before the first one, so it may be switched on to get past it."""
        settings = self.settings
        reading = settings.model_dump(exclude={"sources", "template", "bad_rows", "detection"}, exclude_defaults=True)
        sources = [
            source.model_dump(exclude={"path", "revision"}, exclude_defaults=True) for source in settings.sources
        ]
        contents = [file.fingerprint() for files in self.files for file in files]
        template = settings.prompt_template and load_template(settings.prompt_template).as_json()
        return digest([contents, reading, sources, template, self.vocabulary.fingerprint])

    def _source_rows(self, source: int, limit: int | None, tally: Tally) -> Iterator[Parsed]:
        settings = for_source(self.settings, self.settings.sources[source], limit)
        return parse(self.files[source], Reading(settings, self.vocabulary), tally)

    def _joined(self, tally: Tally) -> Iterator[Parsed]:
        for source in range(len(self.files)):
            limit = self.settings.limit and self.settings.limit - tally.rows
            if limit != 0:
                yield from self._source_rows(source, limit, tally)

    def _mixed(self, tally: Tally) -> Iterator[Parsed]:
        """Sources that run out start again, until each has been read once."""
        sources = range(len(self.files))
        readers = [self._source_rows(source, limit_share(self.settings, source), tally) for source in sources]
        upcoming = [next(reader, None) for reader in readers]
        drawn, unfinished = [0] * len(readers), set(sources)
        while unfinished:
            source = min(sources, key=lambda each: (drawn[each] + 0.5) / (self.settings.sources[each].weight or 1))
            if (row := upcoming[source]) is None:
                raise InputError(f"{self.settings.sources[source].path}: has nothing to mix in. Remove it.")
            yield row
            drawn[source] += 1
            upcoming[source] = next(readers[source], None)
            if upcoming[source] is None:
                unfinished.discard(source)
                readers[source] = self._source_rows(source, limit_share(self.settings, source), Tally())
                upcoming[source] = next(readers[source], None)

    def rows(self, tally: Tally) -> Iterator[Parsed]:
        return self._mixed(tally) if self.settings.mixed else self._joined(tally)

    def encode(self, rows: list[Parsed], tally: Tally) -> list[Encoded]:
        encoder = Encoder(self.vocabulary, self.settings)
        return [item for batch in batches(rows) for item in encoder.encode(batch, tally)]

    def hold_out(self, rows: int, tally: Tally) -> list[Example]:
        items = self.encode(list(islice(self.rows(Tally()), rows)), tally)
        self.held_out_rows, self._held_out_contents = rows, {content_hash(item.example) for item in items}
        return [item.example for item in items]

    def without_held_out(self, items: list[Encoded]) -> list[Encoded]:
        return [item for item in items if content_hash(item.example) not in self._held_out_contents]

    def as_blocks(self, items: list[Encoded]) -> list[Example]:
        starts = block_starts((len(item.example) for item in items), (item.kind for item in items), self.settings)
        return [
            join([item.example for item in items[start:end]])
            for start, end in zip(starts, [*starts[1:], None], strict=False)
        ]

    def blocks(self, tally: Tally, first: int = 0) -> Iterator[list[Example]]:
        """The training examples of one epoch, block by block. Blocks before `first` are read but not tokenized."""
        encoder = Encoder(self.vocabulary, self.settings)
        pending = batches(islice(self.rows(tally), self.held_out_rows, None))
        for number in count():
            block = list(islice(pending, BATCHES_PER_BLOCK))
            if not block:
                return
            if number == first - 1:  # A long document may go on in the next block.
                list(encoder.encode(block[-1][-1:], Tally()))
            if number >= first:
                items = [item for batch in block for item in encoder.encode(batch, tally)]
                kept = self.without_held_out(items)
                for _ in range(len(items) - len(kept)):
                    tally.drop("repeats a held-out row")
                yield self.as_blocks(kept)

    def _epoch(self, cursor: Cursor) -> Iterator[tuple[Example, Cursor]]:
        tally = self._first_epoch if cursor.epoch == 0 else Tally()
        for number, block in enumerate(self.blocks(tally, cursor.block), cursor.block):
            order = np.arange(len(block))
            if self.settings.order == "shuffle":
                np.random.default_rng([self.seed, 2, cursor.epoch, number]).shuffle(order)
            for position in range(cursor.position if number == cursor.block else 0, len(block)):
                yield block[order[position]], Cursor(cursor.epoch, number, position + 1)

    def steps(self, batch_size: int, cursor: Cursor) -> Iterator[tuple[list[Example], Cursor]]:
        for start in chain([cursor], (Cursor(epoch) for epoch in count(cursor.epoch + 1))):
            examples, steps = self._epoch(start), 0
            while step := list(islice(examples, batch_size)):
                steps += 1
                yield [example for example, _ in step], step[-1][1]
            if start == Cursor(start.epoch):
                require_examples(steps, self.settings, self._first_epoch)

    def late_messages(self) -> list[str]:
        return [] if self.counted else self._first_epoch.messages()
