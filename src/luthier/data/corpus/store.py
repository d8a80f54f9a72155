"""Tokenized rows with an index: in memory for a part of a stream, and in memory-mapped files for a whole source."""

import hashlib
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from luthier import migrations, storage
from luthier.data.chat.prompt_template import load_template
from luthier.data.chat.vision import PictureVocabulary
from luthier.data.chat.vocabulary import TextBytes, Vocabulary
from luthier.data.corpus.encoding import About, Encoded, Kind, Parsed, about, encoder_for
from luthier.data.corpus.parsing import Reading, batches, parse
from luthier.data.pictures import Picture, remember
from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Tally
from luthier.data.samples import Conversation
from luthier.data.sources.files import find_files
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.recipe.resolved import ResolvedData, TaughtSource
from luthier.recipe.schema import Data, Source
from luthier.sequences.rows import Asked, Example
from luthier.storage import bytes_key, cache_folder, digest

FILES, CHECKSUM = ("about.json", "index", "rows", "tokens", "used", "weights"), "checksum"
INDEX = np.dtype(
    [
        ("offset", "<i8"),
        ("length", "<i4"),
        ("trained", "<i4"),
        ("kind", "u1"),
        ("starts_row", "?"),
        ("content", "<u8"),  # A hash of the tokens and their weights.
        ("prompt", "<u8"),  # Of the tokens before the answer.
        ("key", "<u8"),  # Of the prompt as the user wrote it, by which rows are split.
        ("answer", "<u8"),  # Of the answer's text.
        ("row", "<i8"),  # Where to find the row as it was read.
    ]
)
MOST_ANSWERS, MOST_ANSWER_CHARACTERS = 20_000, 2_000_000
"""Of the different answers that are kept to decide the task."""
Settings = TypeVar("Settings", bound=Data)


class DamagedStore(RunError):
    """An example is no longer what was written."""


def answer_key(text: str) -> int:
    return bytes_key(text.encode(errors="replace"))


class Table:
    """Examples by their position, and what the split and the task need to know of them."""

    def __init__(self, settings: ResolvedData, items: Sequence[Encoded] = ()) -> None:
        self.settings, self.items = settings, items
        self.answers: Counter[str] = Counter()
        self.answer_room, self.has_all_answers = MOST_ANSWER_CHARACTERS, True
        self.earlier_keys: list[int] = []
        """The prompts of a conversation's earlier answers, which are trained as well."""
        self._first_keys: dict[str, int] = {}
        """By picture, that of the first row with it."""
        self.asked: list[Asked] = [item.asked for item in items if item.asked]
        self.index = np.array([self.entry(item) for item in items], INDEX)

    def entry(self, item: Encoded, offset: int = 0, row: int = 0) -> tuple[Any, ...]:
        """Take note of an example, and return its line of the index."""
        example, (key, earlier_keys, answers, pictures) = item.example, item.about
        self.earlier_keys += earlier_keys
        for other in {self._first_keys.setdefault(picture, key) for picture in pictures} - {key}:
            self.earlier_keys += [key, other]  # Rows that share only some of their pictures are all trained.
        for answer in answers:
            if answer not in self.answers:
                self.answer_room -= len(answer)
                if self.answer_room < 0 or len(self.answers) >= MOST_ANSWERS:
                    self.has_all_answers = False
                    continue
            self.answers[answer] += 1
        content = prompt = bytes_key(example.tokens, example.weights)
        if item.prompt is not None:
            prompt = bytes_key(item.prompt.encode())
        elif item.kind == Kind.ANSWERS and (start := example.last_answer[0]) > 1:
            prompt = bytes_key(example.tokens[:start])
        sizes = len(example), int(np.count_nonzero(example.weights))
        hashes = content, prompt, key or prompt, answer_key(answers[-1]) if answers else 0
        return offset, *sizes, item.kind, item.starts_row, *hashes, row

    @property
    def contents(self) -> Any:
        """Equal for examples that repeat each other. An environment may make different problems of equal prompts."""
        return self.index["content"] ^ self.index["key"] if self.settings.has_environment else self.index["content"]

    @property
    def labelled(self) -> int:
        """How many examples come before a teacher's. If there are no others, those count."""
        return len(self.index)

    def used_tokens(self) -> Any:
        return np.unique(np.concatenate([np.empty(0, np.int32), *(item.example.tokens for item in self.items)]))

    def example(self, position: int) -> Example:
        return self.items[position].example

    def source_row(self, position: int) -> str:
        """The example's row as it was read, in JSON. Empty for plain text."""
        return self.items[position].source_row()


def _stamps(pictures: Iterable[Any]) -> str:
    return digest([((stat := each.source.stat()).st_size, stat.st_mtime_ns) for each in pictures])


class Store(Table):
    def __init__(self, settings: ResolvedData, folder: Path) -> None:
        super().__init__(settings)
        self.folder, stored = folder, storage.read_json(folder / "about.json")
        self.tally = Tally(**stored["tally"])
        self.tally.dropped, self.tally.notes = Counter(self.tally.dropped), Counter(self.tally.notes)
        self.tally.pictures = [remember(Picture.load(each)) for each in self.tally.pictures]
        self._picture_stamps = stored["picture_stamps"]
        self.sort_keys: list[Any] = stored["sort_keys"]
        self.asked = [Asked(*each) for each in stored["asked"]]
        self.answers, self.has_all_answers = Counter(stored["answers"]), stored["has_all_answers"]
        self.earlier_keys = stored["earlier_keys"]
        self.index, self.used = np.fromfile(folder / "index", INDEX), np.fromfile(folder / "used", "<i4")
        if size := int(self.index["length"].sum()):
            self._tokens = np.memmap(folder / "tokens", "<i4", "r", shape=size)
            self._weights = np.memmap(folder / "weights", "<f4", "r", shape=size)

    @property
    def has_its_pictures(self) -> bool:
        """Whether their files are as they were. One that was skipped may have been mended since."""
        was_any_skipped = self.tally.pictures and self.tally.dropped["bad row"]
        return _stamps(self.tally.pictures) == self._picture_stamps and not was_any_skipped

    def example(self, position: int) -> Example:
        start = int(self.index["offset"][position])
        part = slice(start, start + int(self.index["length"][position]))
        example = Example(np.array(self._tokens[part]), np.array(self._weights[part]))
        if bytes_key(example.tokens, example.weights) != self.index["content"][position]:
            shutil.rmtree(self.folder, ignore_errors=True)
            cause = "this cache was damaged while in use, and is removed. Resume to rebuild it."
            raise DamagedStore(f"{self.folder}: {cause}")
        return example

    def source_row(self, position: int) -> str:
        with (self.folder / "rows").open("rb") as rows:
            rows.seek(int(self.index["row"][position]))
            return rows.readline().decode().strip()


def _build(folder: Path, items: Iterable[list[Encoded]], table: Table, tally: Tally, vocabulary: Vocabulary) -> None:
    offset, sort_keys, used = 0, [], np.zeros(vocabulary.size, bool)
    pictures: list[Picture] = []
    with ExitStack() as stack:
        names = "tokens", "weights", "index", "rows"
        tokens, weights, index, rows = (stack.enter_context((folder / name).open("wb")) for name in names)
        for batch in items:
            entries, last_row, row_start = [], None, 0
            for item in batch:
                if item.row is not last_row:
                    last_row, row_start = item.row, rows.tell()
                    rows.write(f"{item.source_row()}\n".encode(errors="backslashreplace"))
                entries.append(table.entry(item, offset, row_start))
                tokens.write(item.example.tokens.data)
                weights.write(item.example.weights.data)
                offset += len(item.example)
            sort_keys += [item.row.sort_key for item in batch] if table.settings.sort_field else []
            table.asked += [item.asked for item in batch if item.asked]
            ids = np.concatenate([np.empty(0, np.int32), *(item.example.tokens for item in batch)])
            used[ids[ids >= 0]] = True
            while tally.pictures:
                picture = tally.pictures.pop()
                is_embedded = isinstance(picture.source, bytes)
                pictures.append(remember(picture.copied_to(cache_folder("pictures"))) if is_embedded else picture)
            index.write(np.array(entries, INDEX).tobytes())
    (folder / "used").write_bytes(np.flatnonzero(used).astype("<i4").tobytes())
    noted = {name: getattr(table, name) for name in ("asked", "answers", "has_all_answers", "earlier_keys")}
    noted |= {"tally": vars(tally) | {"pictures": [each.stored() for each in pictures]}, "sort_keys": sort_keys}
    storage.write_json(folder / "about.json", noted | {"picture_stamps": _stamps(pictures)})


def _encoded(
    files: list[DataFile], settings: ResolvedData, vocabulary: Vocabulary, tally: Tally, progress: Progress
) -> Iterator[list[Encoded]]:
    encoder = encoder_for(vocabulary, settings)
    for batch in batches(parse(files, Reading.to_train(settings, vocabulary), tally)):
        yield list(encoder.encode(batch, tally))
        progress(f"Preparing data: {tally.rows:,} rows")


def _from_tokens(stored: dict[str, Any], examples: Iterable[Any], vocabulary: Vocabulary) -> Iterator[list[Encoded]]:
    for at, (tokens, weights, kind, starts_row, content, _) in enumerate(examples):
        if bytes_key(tokens, weights) != content:
            raise DamagedStore(f"The tokens that Luthier 0.1 cached are damaged. Remove {cache_folder('examples')}.")
        turns = vocabulary.split_chat(vocabulary.decode(tokens))
        row = Parsed("", [], stored["sort_keys"][at] if stored["sort_keys"] else None)
        facts = about(Conversation(turns)) if turns else About()
        yield [Encoded(Example(tokens, weights), kind, starts_row, row, facts)]


def open_store(files: list[DataFile], settings: ResolvedData, vocabulary: Vocabulary, progress: Progress) -> Store:
    """The files' examples: from the cache if they are there and undamaged, and otherwise tokenized into it."""
    contents = [(file.name, file.sheet, file.fingerprint()) for file in files]
    template = settings.prompt_template and repr(load_template(settings.prompt_template))
    relevant = settings.model_dump(exclude={"sources", "order", "pack_text", "template"})
    relevant |= settings.sources[0].model_dump(include={"columns", "turn_names"})
    if isinstance(vocabulary, TextBytes):  # The rows are the same for every encoder.
        del relevant["max_length"], relevant["text_length"]
    if bounds := settings.sources[0].split_bounds:
        relevant["slice"] = bounds
    parts, cache = [contents, template, settings.sort_field, vocabulary.fingerprint], cache_folder("examples")
    first = migrations.first_tokens(cache, parts, relevant) if settings.row_type == "demonstrations" else None
    known = [settings.known_tags, settings.known_labels, settings.known_size, settings.tools, settings.has_environment]
    reading: list[Any] = [relevant, settings.row_type, known, bool(first), storage.code_digest("data")]
    if isinstance(vocabulary, PictureVocabulary):
        reading += [vocabulary.vision.identity, [str(file.folder.absolute()) for file in files]]
    folder = cache / digest([parts, reading])
    was_damaged, tally = folder.exists(), Tally(**first[0]["tally"]) if first else Tally()
    with suppress(OSError, ValueError):
        if (folder / CHECKSUM).read_text() == storage.files_digest([folder / name for name in FILES]):
            was_damaged = False
            if (store := Store(settings, folder)).has_its_pictures:
                return store
    items = _from_tokens(*first, vocabulary) if first else _encoded(files, settings, vocabulary, tally, progress)
    shutil.rmtree(folder, ignore_errors=True)
    with storage.writing_to_cache():
        try:
            with storage.atomic_folder(folder) as staging:
                _build(staging, items, Table(settings), tally, vocabulary)
                for file, (_, _, fingerprint) in zip(files, contents, strict=True):
                    file.require_unchanged(fingerprint)
                (staging / CHECKSUM).write_text(storage.files_digest([staging / name for name in FILES]))
        except OSError:
            if not folder.exists():  # Otherwise another process has just built the same store.
                raise
    store = Store(settings, folder)
    if was_damaged:
        store.tally.warn("The cached tokens were damaged, and have been made again.")
    return store


def with_sources(settings: Settings, sources: tuple[Source, ...], split: str | None) -> Settings:
    def filled(source: Source) -> Source:
        if isinstance(source, TaughtSource):
            return source
        return source.replace(subset=source.subset or settings.subset, split=source.split or split)

    return settings.replace(sources=tuple(map(filled, sources)))


def for_source(settings: Settings, source: Source, limit: int | None) -> Settings:
    if isinstance(source, TaughtSource):
        unset = dict.fromkeys(("prompt", "answer", "task", "system", "limit", "split", "encoding", "header"))
        return settings.replace(sources=(source,), format="chat", **unset)
    limit = min(filter(None, (limit, source.limit)), default=None)
    return settings.replace(sources=(source,), limit=limit, split=source.split_name)


def row_limit(settings: ResolvedData, source: int, rows_read: int) -> int | None:
    """What the row limit leaves for one source: its share of a mix, or else the rest."""
    if settings.limit and settings.mixed:
        return math.ceil(settings.limit * settings.weights[source] / sum(settings.weights))
    return settings.limit and settings.limit - rows_read


def require_examples(count: int, settings: ResolvedData, tally: Tally) -> None:
    if not count:
        names = ", ".join(source.path for source in settings.sources)
        causes = " ".join(tally.messages()) or "It has no rows."
        raise InputError(names, f"nothing is left to train on. {causes}", "Check the data and its settings.")


class Stores(Table):
    """The stores of all sources, numbered through."""

    def __init__(
        self, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress, *, held_out: bool = False
    ) -> None:
        super().__init__(settings)
        self.tally = Tally()
        self.stores: list[Store] = []
        for number, source in enumerate(settings.sources):
            limit = row_limit(settings, number, self.tally.rows)
            if limit == 0 and not isinstance(source, TaughtSource):
                self.tally.warn(f"{source.path} is not read: the row limit is reached before it.")
                continue
            files = find_files(source, self.tally, held_out=held_out)
            self.stores.append(store := open_store(files, for_source(settings, source, limit), vocabulary, progress))
            self.tally.add(store.tally)
            self.asked += store.asked
            self.answers += store.answers
            self.earlier_keys += store.earlier_keys
            self.has_all_answers &= store.has_all_answers
        self.index = np.concatenate([self.index, *(store.index for store in self.stores)])
        self.bounds = np.cumsum([0, *(len(store.index) for store in self.stores)])
        require_examples(len(self.index), settings, self.tally)

    @property
    def labelled(self) -> int:
        has_both = len(self.stores) > 1 and isinstance(self.settings.sources[-1], TaughtSource)
        return int(self.bounds[-2 if has_both else -1])

    def used_tokens(self) -> Any:
        return np.unique(np.concatenate([store.used for store in self.stores]))

    def _in_store(self, position: int) -> tuple[Store, int]:
        source = int(np.searchsorted(self.bounds, position, side="right")) - 1
        return self.stores[source], position - self.bounds[source]

    def example(self, position: int) -> Example:
        return Store.example(*self._in_store(position))

    def source_row(self, position: int) -> str:
        return Store.source_row(*self._in_store(position))

    def fingerprint(self) -> str:
        keys = repr([store.sort_keys for store in self.stores]).encode()
        keys += self.index["kind"].tobytes() if self.settings.is_feedback else b""
        if self.asked:  # Not their places, since files may move. Their turns are in their tokens.
            keys += repr([(each.prompt, each.expected, each.columns) for each in self.asked]).encode()
        return hashlib.sha256(self.index["content"].tobytes() + keys).hexdigest()[:32]
