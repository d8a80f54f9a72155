"""Documents, cut into passages that a small model can take in."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from luthier.data.readers.any_file import naming_damage
from luthier.data.readers.data_file import DataFile, data_suffix, shown
from luthier.data.readers.documents import DOCUMENTS, Paragraph, blocks_of
from luthier.data.rows import Tally
from luthier.data.sources.files import HIDDEN, natural_order
from luthier.display import Progress, counted
from luthier.errors import InputError, nearest_neighbour
from luthier.storage import glob_matches

LONGEST, SHORTEST = 900, 40
"""In characters."""
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")


class Passage(NamedTuple):
    file: str
    page: int | None
    headings: str
    text: str

    @property
    def place(self) -> str:
        return ", ".join(filter(None, [self.file, f"page {self.page}" if self.page else "", self.headings]))


def _paths(name: str, tally: Tally) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_file():
        found = [path]
    elif path.is_dir():
        found = [x for x in path.rglob("*") if not HIDDEN.search(x.relative_to(path).as_posix())]
    elif not (found := list(map(Path, glob_matches(str(path))))):
        raise InputError(name, "no such file or folder.", nearest_neighbour(path))
    files = sorted((each for each in found if each.is_file()), key=lambda each: natural_order(str(each)))
    documents = [each for each in files if data_suffix(each.name) in DOCUMENTS]
    if not documents:
        fix = f"These can be read: {', '.join(DOCUMENTS)}. pandoc converts others."
        raise InputError(name, "is no document, and holds none.", fix)
    if others := [each for each in files if data_suffix(each.name) not in DOCUMENTS]:
        tally.warn(f"{name}: left out {counted(len(others), 'file')} of another type, such as {shown(others[0])}.")
    return documents


def find_documents(names: Sequence[str], tally: Tally) -> list[DataFile]:
    paths = {path.resolve(): path for name in names for path in _paths(name, tally)}
    return [DataFile.local(path) for path in paths.values()]


def _pieces(blocks: Sequence[Paragraph]) -> Iterator[str]:
    """Paragraphs, or the sentences of one that is too long, each with what joins it to the one before."""
    for block in blocks:
        sentences = SENTENCE_END.split(block.text) if len(block.text) > LONGEST else [block.text]
        parts = [part for sentence in sentences for part in textwrap.wrap(sentence, LONGEST, break_on_hyphens=False)]
        yield from (("\n" if at == 0 else " ") + part for at, part in enumerate(parts))


def _joined(blocks: Sequence[Paragraph]) -> list[str]:
    texts: list[str] = []
    for piece in _pieces(blocks):
        if texts and (len(texts[-1] + piece) <= LONGEST or min(len(piece), len(texts[-1])) < SHORTEST):
            texts[-1] += piece
        else:
            texts.append(piece[1:])
    return texts


def _passages(name: str, blocks: Sequence[Paragraph]) -> Iterator[Passage]:
    above: dict[int, str] = {}
    for (level, page), run in groupby(blocks, lambda block: (block.level, block.page)):
        if level:
            above = {key: text for key, text in above.items() if key < level} | {level: list(run)[-1].text}
        else:
            yield from (Passage(name, page, " > ".join(above.values()), text) for text in _joined(list(run)))


def read_passages(files: Sequence[DataFile], encoding: str | None, tally: Tally, progress: Progress) -> list[Passage]:
    passages: dict[tuple[str, str], Passage] = {}
    for file in files:
        progress(f"Reading: {file.name}")
        with naming_damage(file):
            found = list(_passages(file.name, blocks_of(file, encoding, tally)))
        if not found:
            tally.warn(f"{file.name} has no text.")
        for passage in found:
            tally.place = passage.place
            if len(passage.text) < SHORTEST:
                tally.note(f"A passage of under {SHORTEST} characters is not asked about")
            elif passages.setdefault((passage.headings, passage.text), passage) is not passage:
                tally.note("A passage that repeats another is not asked about")
    return list(passages.values())
