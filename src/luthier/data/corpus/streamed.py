"""Sources that are read while training. Shuffling is within fixed blocks of rows, so a resumed run sees the same."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, pairwise

import numpy as np

from luthier.data.chat.prompt_template import load_template
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.blocks import block_of, block_starts
from luthier.data.corpus.encoding import Encoded, Parsed, group_of
from luthier.data.corpus.feed import Cursor
from luthier.data.corpus.feedback_encoding import encoder_for
from luthier.data.corpus.parsing import Reading, batches, parse
from luthier.data.corpus.store import content_hash
from luthier.data.corpus.stored import for_source, limit_share, require_examples
from luthier.data.rows import Tally
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData
from luthier.sequences.group import Group
from luthier.storage import digest

BATCHES_PER_BLOCK = 4


def _identity(item: Encoded) -> int | str:
    """What a trained example must not share with a held-out one."""
    return content_hash(item.example) if item.prompt is None else item.prompt


def _as_group(items: list[Encoded]) -> Group:
    return group_of((item.example for item in items), (item.kind for item in items), items[0].asked)


class StreamFeed:
    def __init__(self, settings: ResolvedData, vocabulary: Vocabulary, seed: int, tally: Tally) -> None:
        self.settings, self.vocabulary, self.seed = settings, vocabulary, seed
        self.files = [find_files(source, tally, stream=True) for source in settings.sources]
        self.held_out_rows = 0
        self.counted = False
        self._held_out_contents: set[int | str] = set()
        self._first_epoch = Tally()

    def fingerprint(self) -> str:
        """A digest of the files and settings. `bad_rows` is left out, so that a run may resume with `skip`."""
        settings = self.settings
        reading = settings.model_dump(
            exclude={"sources", "template", "bad_rows", "detection", "row_weights"},
            exclude_defaults=True,
        )
        sources = [
            source.model_dump(exclude={"path", "revision"}, exclude_defaults=True) for source in settings.sources
        ]
        contents = [file.fingerprint() for files in self.files for file in files]
        template = settings.prompt_template and load_template(settings.prompt_template).as_json()
        return digest([contents, reading, sources, template, self.vocabulary.fingerprint])

    def _source_rows(self, source: int, limit: int | None, tally: Tally) -> Iterator[Parsed]:
        settings = for_source(self.settings, self.settings.sources[source], limit)
        return parse(self.files[source], Reading.to_train(settings, self.vocabulary), tally)

    def _joined(self, tally: Tally) -> Iterator[Parsed]:
        for source in range(len(self.files)):
            limit = self.settings.limit and self.settings.limit - tally.rows
            if limit != 0:
                yield from self._source_rows(source, limit, tally)

    def _mixed(self, tally: Tally) -> Iterator[Parsed]:
        """The sources' rows, drawn by weight. Sources that run out start again, until each has been read once."""
        sources = range(len(self.files))
        readers = [self._source_rows(source, limit_share(self.settings, source), tally) for source in sources]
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
                readers[source] = self._source_rows(source, limit_share(self.settings, source), Tally())
                upcoming[source] = next(readers[source], None)

    def rows(self, tally: Tally) -> Iterator[Parsed]:
        return self._mixed(tally) if self.settings.mixed else self._joined(tally)

    def encode(self, rows: list[Parsed], tally: Tally) -> list[Encoded]:
        encoder = encoder_for(self.vocabulary, self.settings)
        return [item for batch in batches(rows) for item in encoder.encode(batch, tally)]

    def hold_out(self, rows: int, tally: Tally) -> list[Group]:
        items = self.encode(list(islice(self.rows(Tally()), rows)), tally)
        self.held_out_rows, self._held_out_contents = rows, set(map(_identity, items))
        return list(map(_as_group, self._grouped(items)))

    def _grouped(self, items: list[Encoded]) -> list[list[Encoded]]:
        starts: Sequence[int] = range(0, len(items), self.settings.group_size)
        if self.settings.feedback:
            starts = [at for at, item in enumerate(items) if item.starts_row]
        return [items[start:end] for start, end in pairwise([*starts, len(items)])]

    def without_held_out(self, items: list[Encoded]) -> list[Encoded]:
        kept = (group for group in self._grouped(items) if self._held_out_contents.isdisjoint(map(_identity, group)))
        return list(chain.from_iterable(kept))

    def as_groups(self, items: list[Encoded]) -> list[Group]:
        """The examples in their groups, or with short documents joined."""
        if self.settings.group_size > 1 or self.settings.feedback or self.settings.is_asked:
            return list(map(_as_group, self._grouped(items)))
        starts = block_starts((len(item.example) for item in items), (item.kind for item in items), self.settings)
        return [block_of([item.example for item in items[start:end]]) for start, end in pairwise([*starts, len(items)])]

    def blocks(self, tally: Tally, first: int = 0) -> Iterator[list[Group]]:
        """The training groups of one epoch, block by block. Blocks before `first` are read but not tokenized."""
        encoder = encoder_for(self.vocabulary, self.settings)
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
                for _ in range(len(self._grouped(items)) - len(self._grouped(kept))):
                    tally.drop("has a held-out row's prompt" if self.settings.feedback else "repeats a held-out row")
                yield self.as_groups(kept)

    def _epoch(self, cursor: Cursor) -> Iterator[tuple[Group, Cursor]]:
        tally = self._first_epoch if cursor.epoch == 0 else Tally()
        for number, block in enumerate(self.blocks(tally, cursor.block), cursor.block):
            order = np.arange(len(block))
            if self.settings.order == "shuffle":
                np.random.default_rng([self.seed, 2, cursor.epoch, number]).shuffle(order)
            for position in range(cursor.position if number == cursor.block else 0, len(block)):
                yield block[order[position]], Cursor(cursor.epoch, number, position + 1)

    def steps(self, batch_size: int, cursor: Cursor) -> Iterator[tuple[list[Group], Cursor]]:
        for start in chain([cursor], (Cursor(epoch) for epoch in count(cursor.epoch + 1))):
            groups, steps = self._epoch(start), 0
            while step := list(islice(groups, batch_size)):
                steps += 1
                yield [group for group, _ in step], step[-1][1]
            if start == Cursor(start.epoch):
                require_examples(steps, self.settings, self._first_epoch)

    def late_messages(self) -> list[str]:
        return [] if self.counted else self._first_epoch.messages()
