"""One source's examples, tokenized once into memory-mapped files."""

import hashlib
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from luthier.data.chat.prompt_template import load_template
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Encoded, Kind
from luthier.data.corpus.feedback_encoding import encoder_for
from luthier.data.corpus.parsing import Reading, batches, parse
from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Tally
from luthier.display import Progress
from luthier.errors import RunError
from luthier.recipe.resolved import ResolvedData
from luthier.sequences.example import Example
from luthier.sequences.group import Asked
from luthier.storage import (
    atomic_folder,
    cache_folder,
    code_digest,
    digest,
    file_digest,
    files_digest,
    read_json,
    write_json,
    writing_to_cache,
)

FILES, CHECKSUM = ("about.json", "index", "tokens", "used", "weights"), "checksum"
FIRST_RELEASE_CODE = "710fa30f65c5dbe64fc0f3dc280cae1d"
INDEX = np.dtype(
    [
        ("offset", "<i8"),
        ("length", "<i4"),
        ("trained", "<i4"),
        ("kind", "u1"),
        ("starts_row", "?"),
        ("content", "<u8"),
        ("prompt", "<u8"),
    ]
)


class DamagedStore(RunError):
    """An example is no longer what was written."""


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")


def content_hash(example: Example) -> int:
    return _hash(example.tokens, example.weights)


def prompt_hash(example: Example) -> int:
    return _hash(example.tokens[: example.last_answer[0]])


def index_entry(item: Encoded, offset: int = 0) -> tuple[int, int, int, int, bool, int, int]:
    example = item.example
    content = content_hash(example)
    prompt = prompt_hash(example) if item.kind == Kind.ANSWERS and example.last_answer[0] > 1 else content
    prompt = prompt if item.prompt is None else _hash(item.prompt.encode())
    return offset, len(example), int(np.count_nonzero(example.weights)), item.kind, item.starts_row, content, prompt


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, about = folder, read_json(folder / "about.json")
        self.tally = Tally(**about["tally"])
        self.tally.dropped, self.tally.notes = Counter(self.tally.dropped), Counter(self.tally.notes)
        self.sort_keys: list[Any] = about["sort_keys"]
        self.asked = [Asked(*each) for each in about.get("asked", ())]
        self.index = np.fromfile(folder / "index", INDEX)
        self.used_tokens = np.fromfile(folder / "used", "<i4")
        size = int(self.index["length"].sum())
        if len(self.index) != about["examples"]:
            raise ValueError("the index is incomplete")
        self._tokens = np.memmap(folder / "tokens", "<i4", "r", shape=size) if size else np.empty(0, np.int32)
        self._weights = np.memmap(folder / "weights", "<f4", "r", shape=size) if size else np.empty(0, np.float32)

    def __getitem__(self, position: int) -> Example:
        start, length = int(self.index["offset"][position]), int(self.index["length"][position])
        example = Example(
            np.array(self._tokens[start : start + length]), np.array(self._weights[start : start + length])
        )
        if content_hash(example) != self.index["content"][position]:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise DamagedStore(
                f"{self.folder}: this cache was damaged while in use, and is removed. Resume to rebuild it."
            )
        return example


def _build(
    folder: Path, files: list[DataFile], settings: ResolvedData, vocabulary: Vocabulary, progress: Progress
) -> None:
    tally, encoder = Tally(), encoder_for(vocabulary, settings)
    asked: list[Asked] = []
    offset, count, sort_keys, used = 0, 0, [], np.zeros(vocabulary.size, bool)
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "weights").open("wb") as weights,
        (folder / "index").open("wb") as index,
    ):
        for batch in batches(parse(files, Reading.to_train(settings, vocabulary), tally)):
            entries, batch_tokens = [], [np.empty(0, np.int32)]
            for item in encoder.encode(batch, tally):
                entries.append(index_entry(item, offset))
                tokens.write(item.example.tokens.data)
                weights.write(item.example.weights.data)
                batch_tokens.append(item.example.tokens)
                offset += len(item.example)
                if settings.sort_field:
                    sort_keys.append(item.sort_key)
                if item.asked:
                    asked.append(item.asked)
            used[np.concatenate(batch_tokens)] = True
            index.write(np.array(entries, INDEX).tobytes())
            count += len(entries)
            progress(f"Preparing data: {tally.rows:,} rows, {offset:,} tokens")
    (folder / "used").write_bytes(np.flatnonzero(used).astype("<i4").tobytes())
    write_json(folder / "about.json", {"examples": count, "tally": vars(tally), "sort_keys": sort_keys, "asked": asked})


def _checksum(folder: Path) -> str:
    return files_digest([folder / name for name in FILES])


def _key(contents: list[Any], settings: ResolvedData, vocabulary: Vocabulary, *, as_released: bool = False) -> str:
    template = settings.prompt_template and repr(load_template(settings.prompt_template))
    later = {"detection", "header", "delimiter", "quote", "winners", "row_weights"} if as_released else set()
    relevant = settings.model_dump(exclude={"sources", "order", "pack_text", "template", *later})
    relevant |= settings.sources[0].model_dump(include={"columns", "turn_names"})
    if bounds := settings.sources[0].split_bounds:
        relevant["slice"] = bounds
    if settings.group_size > 1:
        relevant["group_size"] = settings.group_size
    if settings.feedback:
        relevant["feedback"] = settings.feedback
    if settings.is_asked:
        relevant["is_asked"] = True
    code = FIRST_RELEASE_CODE if as_released else code_digest("data")
    return digest([contents, template, relevant, settings.sort_field, vocabulary.fingerprint, code])


def _released_store(folder: Path) -> Store | None:
    """What the first release tokenized, with which its runs go on exactly, even where it misread the data."""
    with suppress(OSError, ValueError, KeyError, TypeError, DamagedStore):
        store = Store(folder)
        for position in range(len(store.index)):  # It has no checksum, but each example is checked as it is read.
            store[position]
        return store
    return None


def open_store(files: list[DataFile], settings: ResolvedData, vocabulary: Vocabulary, progress: Progress) -> Store:
    """The files' examples: from the cache if they are there and undamaged, and otherwise tokenized into it."""
    contents = [(file.name, file.sheet, file.fingerprint()) for file in files]
    examples = cache_folder("examples")
    reads_as_released = not settings.checks_values and settings.header is None
    if reads_as_released and (
        store := _released_store(examples / _key(contents, settings, vocabulary, as_released=True))
    ):
        return store
    folder = examples / _key(contents, settings, vocabulary)
    with suppress(OSError, ValueError):
        if (folder / CHECKSUM).read_text() == _checksum(folder):
            return Store(folder)
    was_damaged = folder.exists()
    shutil.rmtree(folder, ignore_errors=True)
    with writing_to_cache():
        try:
            with atomic_folder(folder) as staging:
                _build(staging, files, settings, vocabulary, progress)
                for file, (_, _, fingerprint) in zip(files, contents, strict=True):
                    file.require_unchanged(fingerprint)
                (staging / CHECKSUM).write_text(digest([(name, file_digest(staging / name)) for name in FILES]))
        except OSError:
            if not folder.exists():  # Otherwise another process has just built the same store.
                raise
    store = Store(folder)
    if was_damaged:
        store.tally.warn("The cached tokens were damaged, and have been made again.")
    return store
