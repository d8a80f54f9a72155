"""Rows with pictures: in columns of their own, or as parts of a message. The rest is read as any other row is."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from luthier.data.pictures import DATA_URL, SUFFIXES, Picture, is_image, pictures_in, read_picture
from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Conversation, Feedback, Sample
from luthier.data.shapes import names
from luthier.data.shapes.shape import Evidence, Fields, Shape, embedded_json, has_content
from luthier.data.shapes.turns import holds_turns
from luthier.display import counted
from luthier.errors import InputError
from luthier.recipe.schema import DEFAULT_PICTURE_MODEL
from luthier.storage import WORKSPACE, cache_root, lies_openly_in

MARK = "<image>"
"""Where a row's next picture goes, as LLaVA and LLaMA-Factory write it."""
PICTURE_WORDS = ("image", "img", "picture", "photo", "scan")
PART_TYPES = ("image", "image_url", "input_image")
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "value", "source")
CAPTIONS = ("text", "caption", "transcription", "transcript", "description", "groundtruth", "tags")
ADDRESS = re.compile(r"(https?|s3|gs|ftp)://", re.IGNORECASE)
FILE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*")
MOSTLY = 0.5


def _source_of(value: Any) -> Any:
    """What a cell or a part gives for its picture. `None` if it only marks the place."""
    if not isinstance(value, dict):
        return value
    if isinstance(encoded := value.get("base64") or value.get("data"), str):
        return encoded if DATA_URL.match(encoded) else f"data:image/any;base64,{encoded}"
    return next((_source_of(value[key]) for key in SOURCE_KEYS if value.get(key)), None)


def _sources_in(cell: Any) -> list[Any]:
    cell = embedded_json(cell)
    sources = map(_source_of, cell if isinstance(cell, list) else [cell])
    return [each.strip() if isinstance(each, str) else each for each in sources if has_content(each) and each == each]


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in PART_TYPES and "role" not in value


def with_parts_as_text(value: Any, read: Callable[[Any], str], is_content: bool = False) -> Any:
    """Turns, with a text part in the place of each picture. `read` makes that text of the picture's source."""
    if isinstance(value, list):
        return [with_parts_as_text(each, read, is_content) for each in value]
    if is_content and is_part(value):
        return {"type": "text", "text": MARK if (source := _source_of(value)) is None else read(source)}
    if isinstance(value, dict):
        return {key: with_parts_as_text(each, read, key in ("content", "parts")) for key, each in value.items()}
    return value


def _as_turns(cell: Any) -> Any:
    """A table holds turns as text."""
    may_have_parts = isinstance(cell, str) and cell[:2] == "[{" and "image" in cell
    return turns if may_have_parts and holds_turns(turns := embedded_json(cell)) else cell


def _may_be_read(path: Path) -> bool:
    """A file from the web page could otherwise name any picture on the machine, and the preview would show it."""
    if not (workspace := os.environ.get(WORKSPACE)):
        return True
    return lies_openly_in(path, Path(workspace)) or lies_openly_in(path, (cache_root() / "unpacked").resolve())


def _located(name: str, folder: Path) -> Path:
    name = name.removeprefix("file://").replace("\\", "/")
    places = [folder / name, folder / "images" / name, Path(name).absolute()]
    try:
        found = next((each for each in places if _may_be_read(each) and each.is_file()), places[0])
        if _may_be_read(found):
            return found
    except (OSError, ValueError):
        raise BadRow(f"{name!r:.60} is not a picture's path") from None
    raise BadRow(f"the picture {name:.80} is hidden or outside the workspace; copy it there")


def picture_from(source: Any, folder: Path | None, name: str) -> Picture:
    """Without a `folder`, a path is refused. `name` is for a picture that has no path."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if isinstance(source, str) and not DATA_URL.match(source):
        if folder is None:
            raise BadRow(f"the picture {name} should be a data URL, since no address is fetched and no file is read")
        if ADDRESS.match(source):
            raise BadRow(
                f"the picture {source:.80} is an address, which is not fetched; download it, and give its path"
            )
        return read_picture(_located(source, folder), source)
    if not (isinstance(source, str | bytes) or is_image(source)):
        raise BadRow(f"{source!r:.40} is not a picture")
    return read_picture(source, name)


def _looks_like_one(source: Any) -> bool:
    if isinstance(source, bytes):
        return source.startswith(FILE_STARTS) or source[8:12] in (b"WEBP", b"avif")
    if isinstance(source, str):
        is_a_name = len(source) < 1000 and "\n" not in source
        return bool(DATA_URL.match(source)) or (is_a_name and source.partition("?")[0].lower().endswith(SUFFIXES))
    return is_image(source)


def _is_at_hand(source: Any, folder: Path) -> bool:
    return not isinstance(source, str) or bool(DATA_URL.match(source)) or _located(source, folder).is_file()


def _holds_pictures(evidence: Evidence, column: str, *, is_needed: bool) -> bool:
    """Names of files that are not there are only notes about a row, unless it has nothing else to ask with."""
    try:
        sources = [each for value in evidence.values(column) for each in _sources_in(value)]
        found = list(filter(_looks_like_one, sources))
        if len(found) <= MOSTLY * len(sources):
            return False
        return is_needed or any(_is_at_hand(each, evidence.folder) for each in found)
    except BadRow:
        return False


def _has_marks(evidence: Evidence) -> bool:
    """Whether its conversations leave places for pictures."""
    cells = (with_parts_as_text(_as_turns(cell), str) for row in evidence.rows for cell in row.values())
    return any(holds_turns(cell) and MARK in str(cell) for cell in cells)


def picture_columns(evidence: Evidence, *, is_needed: bool = False) -> list[str]:
    settings = evidence.settings
    if settings.detection != "full" or settings.format in ("text", "tokens", "pairs"):
        return []
    named = [column for name in (settings.prompt or "").split(",") if name for column in evidence.find(name.strip())]
    answers = [column for name in (settings.answer or "").split(",") if name for column in evidence.find(name.strip())]
    columns = [column for column in evidence.columns if column not in answers]
    found = [column for column in columns if _holds_pictures(evidence, column, is_needed=True)]
    if named and not (found and _has_marks(evidence)):
        return [column for column in named if column in found]
    # An id, or the path that embedded bytes once had, names the same picture again.
    found = [each for each in found if _holds_pictures(evidence, each, is_needed=False)] or found
    found = [each for each in found if names.has_word(each, PICTURE_WORDS)] or found
    found = [each for each in found if names.ID_WORDS.isdisjoint(names.name_words(each))] or found
    if not found or _has_marks(evidence):
        return found
    texts = [column for column in evidence.columns if column not in found and not evidence.is_bookkeeping(column)]
    is_needed |= len(texts) < 2 and not any(holds_turns(evidence.typical(column)) for column in texts)
    return [
        column
        for column in found
        if names.plain_name(column) not in names.ANSWERS
        and _holds_pictures(evidence, column, is_needed=is_needed and names.has_word(column, (*PICTURE_WORDS, "file")))
    ]


def has_pictures(evidence: Evidence) -> bool:
    def has_parts(cell: Any) -> bool:
        return isinstance(cell := _as_turns(cell), list | dict) and with_parts_as_text(cell, str) != cell

    if evidence.settings.detection != "full":
        return False
    return any(has_parts(cell) for row in evidence.rows for cell in row.values()) or bool(picture_columns(evidence))


def _filled(conversation: Conversation, pictures: Sequence[Picture]) -> Conversation:
    """The pictures take the places that are marked for them, or else open the first question."""
    turns = list(conversation.turns)
    if pictures_in(turn.content for turn in turns if turn.role == "assistant"):
        raise BadRow("has a picture in an answer, and a model can only write text")
    if not pictures:
        return conversation
    asking = [at for at, turn in enumerate(turns) if turn.role != "assistant"]
    marks = sum(turns[at].content.count(MARK) for at in asking)
    first = next((at for at in asking if turns[at].role == "user"), None)
    if first is None or marks not in (0, len(pictures)):
        raise BadRow(f"has {counted(len(pictures), 'picture')}, and {counted(marks, 'place')} marked {MARK}")
    if not marks:
        turns[first] = replace(turns[first], content=MARK * len(pictures) + turns[first].content, parts=[])
    upcoming: Iterator[str] = map(str, pictures)
    for at in (at for at in asking if MARK in turns[at].content):
        turns[at] = replace(turns[at], content=re.sub(MARK, lambda _: next(upcoming), turns[at].content), parts=[])
    return Conversation(turns, conversation.tools)


class PictureReader:
    """Takes the pictures out of a file's rows, so that a shape sees only text, and puts them into its samples."""

    def __init__(self, evidence: Evidence, columns: list[str], *, are_alone: bool) -> None:
        """If they `are_alone`, with no text beside them, the first of the columns stands for the prompt."""
        self.columns, self.are_alone, self._folder = columns, are_alone and bool(columns), evidence.folder
        named = [name for name in (evidence.settings.prompt or "").split(",") if name]
        texts = [name for name in named if not set(evidence.find(name.strip())) & set(columns)]
        settings = evidence.settings.replace(prompt=columns[0] if self.are_alone else ",".join(texts) or None)
        rows = [self._as_text(fields, lambda _: MARK, 1) for fields in evidence.rows]
        self.evidence = replace(evidence, rows=rows, settings=settings)

    def _as_text(self, fields: Fields, read: Callable[[Any], str], count: int) -> Fields:
        texts = {key: with_parts_as_text(_as_turns(x), read) for key, x in fields.items() if key not in self.columns}
        return texts | ({self.columns[0]: MARK * count} if self.are_alone else {})

    def _read(self, source: Any, tally: Tally) -> Picture:
        tally.pictures.append(picture := picture_from(source, self._folder, f"in {tally.place}"))
        return picture

    def around(self, shape: Shape) -> Shape:
        def convert(fields: Fields, tally: Tally) -> list[Sample]:
            pictures = [self._read(each, tally) for name in self.columns for each in _sources_in(fields.get(name))]
            texts = self._as_text(fields, lambda source: str(self._read(source, tally)), len(pictures))
            if not pictures and self._has_empty_places(fields):
                raise BadRow("has a place for a picture, and no picture")
            return [filled(sample, pictures) for sample in shape.convert(texts, tally)]

        def filled(sample: Any, pictures: list[Picture]) -> Any:
            if isinstance(sample, Feedback):
                return replace(sample, sides=tuple(filled(side, pictures) for side in sample.sides))
            if pictures and not isinstance(sample, Conversation):
                raise BadRow("has a picture, which needs a prompt and an answer in the model's own chat template")
            return _filled(sample, pictures) if isinstance(sample, Conversation) else sample

        shown = f"pictures: {' + '.join(self.columns)}, " if self.columns and not self.are_alone else ""
        texts = [column for column in shape.trained.prompts if column not in self.columns]
        return replace(
            shape,
            description=shown + shape.description,
            columns=[*shape.columns, *self.columns],
            convert=convert,
            trained=shape.trained._replace(prompts=texts, pictures=self.columns),
        )

    def _has_empty_places(self, fields: Fields) -> bool:
        """Without a column of pictures, a mark that was typed is text, and only a part can be empty."""
        marks = str(self._as_text(fields, lambda _: "", 0)).count(MARK)
        return marks > (0 if self.columns else str(fields).count(MARK))


def answer_to_pictures_alone(evidence: Evidence, columns: list[str]) -> tuple[bool, str | None]:
    """Whether the pictures are all of the prompt, and the column with the answer if so and if there is just one."""
    settings = evidence.settings
    if not columns or columns == evidence.columns:
        return bool(columns), None
    others = [each for each in evidence.columns if each not in columns and not evidence.is_bookkeeping(each)]
    known = evidence.named((*names.ANSWERS, *names.LABELS, *CAPTIONS))
    answer = settings.answer or next((each[0] for each in (others, known) if len(each) == 1), None)
    if settings.prompt:
        return all(set(evidence.find(name.strip())) <= set(columns) for name in settings.prompt.split(",")), answer
    if evidence.named((*names.PROMPTS, *names.INPUTS)) or any(holds_turns(evidence.typical(x)) for x in others):
        return False, None
    if evidence.named(names.CHOSEN):
        return True, settings.answer
    rest = [each for each in others if answer is None or each not in evidence.find(answer)]
    return not any(map(evidence.holds_prose, rest)), answer


def reads_only_text(evidence: Evidence) -> InputError:
    fix = f"Use one that sees them, such as {DEFAULT_PICTURE_MODEL}, or name the text columns with --prompt."
    return InputError(evidence.file, "has pictures, and the model reads only text.", fix, key="model.name")


def with_pictures(evidence: Evidence, recognise: Callable[[Evidence], Shape]) -> Shape:
    """The shape that `recognise` finds in the rows' text, with their pictures."""
    if not evidence.vocabulary.sees_pictures and picture_columns(evidence):  # One in a turn makes only its row bad.
        raise reads_only_text(evidence)
    if not evidence.vocabulary.sees_pictures or evidence.settings.detection != "full":
        return recognise(evidence)
    columns = picture_columns(evidence)
    if columns and columns == evidence.columns:
        fix = "Put the pictures into a subfolder for each label, or list them with their answers in a metadata.csv."
        raise InputError(evidence.file, "has pictures, and no answers to learn.", fix)
    are_alone, answer = answer_to_pictures_alone(evidence, columns)
    if are_alone:
        evidence = replace(evidence, settings=evidence.settings.replace(answer=answer))
    reader = PictureReader(evidence, columns, are_alone=are_alone)
    return reader.around(recognise(reader.evidence))
