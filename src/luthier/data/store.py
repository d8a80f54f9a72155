"""One source's examples, tokenized once into memory-mapped files."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from luthier.data.encoding import Encoded, Encoder, Kind
from luthier.data.example import Example
from luthier.data.parsing import batches, parse
from luthier.data.prompt_template import load_template
from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Tally
from luthier.data.vocabulary import Vocabulary
from luthier.recipe.schema import Data
from luthier.storage import atomic_folder, cache_folder, digest, file_digest, read_json, write_json

Progress = Callable[[str], None]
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


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")


def content_hash(example: Example) -> int:
    return _hash(example.tokens, example.weights)


def index_entry(item: Encoded, offset: int = 0) -> tuple[int, int, int, int, bool, int, int]:
    example = item.example
    content = content_hash(example)
    start = example.last_answer[0]
    prompt = _hash(example.tokens[:start]) if item.kind == Kind.ANSWERS and start > 1 else content
    return offset, len(example), int(np.count_nonzero(example.weights)), item.kind, item.starts_row, content, prompt


class Store:
    def __init__(self, folder: Path) -> None:
        about = read_json(folder / "about.json")
        self.tally = Tally(**about["tally"])
        self.tally.dropped, self.tally.notes = Counter(self.tally.dropped), Counter(self.tally.notes)
        self.sort_keys: list[Any] = about["sort_keys"]
        self.index = np.fromfile(folder / "index", INDEX)
        self.used_tokens = np.fromfile(folder / "used", "<i4")
        size = int(self.index["length"].sum())
        if len(self.index) != about["examples"]:
            raise ValueError("the index is incomplete")
        self._tokens = np.memmap(folder / "tokens", "<i4", "r", shape=size) if size else np.empty(0, np.int32)
        self._weights = np.memmap(folder / "weights", "<f4", "r", shape=size) if size else np.empty(0, np.float32)

    def __getitem__(self, position: int) -> Example:
        start, length = int(self.index["offset"][position]), int(self.index["length"][position])
        return Example(np.array(self._tokens[start : start + length]), np.array(self._weights[start : start + length]))


def _build(folder: Path, files: list[DataFile], settings: Data, vocabulary: Vocabulary, progress: Progress) -> None:
    tally, encoder = Tally(), Encoder(vocabulary, settings)
    offset, count, sort_keys, used = 0, 0, [], np.zeros(vocabulary.size, bool)
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "weights").open("wb") as weights,
        (folder / "index").open("wb") as index,
    ):
        for batch in batches(parse(files, settings, vocabulary, tally)):
            entries = []
            for item in encoder.encode(batch, tally):
                entries.append(index_entry(item, offset))
                tokens.write(item.example.tokens.data)
                weights.write(item.example.weights.data)
                used[item.example.tokens] = True
                offset += len(item.example)
                if settings.sort_field:
                    sort_keys.append(item.sort_key)
            index.write(np.array(entries, INDEX).tobytes())
            count += len(entries)
            progress(f"Preparing data: {tally.rows:,} rows, {offset:,} tokens")
    (folder / "used").write_bytes(np.flatnonzero(used).astype("<i4").tobytes())
    write_json(folder / "about.json", {"examples": count, "tally": vars(tally), "sort_keys": sort_keys})


@cache
def _code_fingerprint() -> str:
    """Any change to how rows are read makes old caches miss, without a version number to remember."""
    return digest([file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def open_store(files: list[DataFile], settings: Data, vocabulary: Vocabulary, progress: Progress) -> Store:
    contents = [(file.name, file.sheet, file.fingerprint()) for file in files]
    template = settings.template and repr(load_template(settings.template))
    relevant = settings.model_dump(exclude={"sources", "order", "pack_text", "template"})
    relevant |= settings.sources[0].model_dump(include={"columns", "turn_names"})
    key = [contents, template, relevant, settings.sort_field, vocabulary.fingerprint, _code_fingerprint()]
    folder = cache_folder("examples") / digest(key)
    with suppress(OSError, ValueError, KeyError):
        return Store(folder)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with atomic_folder(folder) as staging:
            _build(staging, files, settings, vocabulary, progress)
    except OSError:
        if not folder.exists():  # Otherwise another process has just built the same store.
            raise
    return Store(folder)
