"""Files to samples: read rows, recognise their shape, and convert each one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Parsed, reject
from luthier.data.readers.any_file import prompt_rows, read_rows
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.documents import LAID_OUT
from luthier.data.readers.text import MARKUP
from luthier.data.rows import BadRow, Drop, Row, ShownCell, Tally
from luthier.data.samples import Conversation, Feedback, OpenPrompt, Sample, TokenRow
from luthier.data.shapes import nested, threads
from luthier.data.shapes.detection import announce, recognise
from luthier.data.shapes.feedback import gathered_by_prompt, recognise_feedback
from luthier.data.shapes.names import named_columns
from luthier.data.shapes.nested import with_columns_asked_for
from luthier.data.shapes.pictures import has_pictures, with_pictures
from luthier.data.shapes.prompts import as_json, recognise_asked
from luthier.data.shapes.shape import Evidence, Fields, Shape, UnknownColumns, field, has_content
from luthier.data.sources.files import sliced
from luthier.recipe.resolved import ResolvedData
from luthier.recipe.schema import Data

EVIDENCE_ROWS = 200
EVIDENCE_CHARACTERS = 4_000_000
ROWS_SEARCHED_FOR_A_COLUMN = 100_000
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
MOST_LATE_COLUMNS = 50
"""Past these, a file's new columns are only named. Some files have another key in every row."""
DEEPEST_NESTING = 3
BATCH_ROWS = 512
BATCH_CHARACTERS = 500_000


@dataclass(frozen=True)
class Reading:
    """How to read one source."""

    settings: Data
    vocabulary: Vocabulary
    read_rows: Callable[[DataFile, Data, Tally], Iterator[Row]] = read_rows
    recognise: Callable[[Evidence], Shape] = recognise
    regroup: Callable[[Evidence, Iterable[Row]], Iterator[Row] | None] = lambda *_: None
    """Makes other rows of a file's, if it has to."""

    @classmethod
    def to_train(cls, settings: ResolvedData, vocabulary: Vocabulary) -> "Reading":
        if settings.row_type == "prompts":
            return cls(settings, vocabulary, prompt_rows, recognise_asked)
        if settings.row_type == "demonstrations":
            return cls(settings, vocabulary, read_rows, partial(with_pictures, recognise=recognise))
        takes_thumbs = settings.row_type == "thumbs"
        regroup = partial(gathered_by_prompt, takes_thumbs=takes_thumbs)
        in_text = partial(recognise_feedback, takes_thumbs=takes_thumbs)
        return cls(settings, vocabulary, read_rows, partial(with_pictures, recognise=in_text), regroup)

    def rows(self, file: DataFile, tally: Tally) -> Iterator[Row]:
        return with_columns_asked_for(self.read_rows(file, self.settings, tally), file.name, self.settings, tally)

    def evidence(self, file: DataFile, rows: Iterable[Row]) -> Evidence:
        sound = [row.fields for row in rows if not row.problem]
        return Evidence(file.name, sound, self.settings, self.vocabulary, file.folder)

    def begins_with_pictures(self, file: DataFile) -> bool:
        if file.suffix in (*LAID_OUT, *MARKUP) and not file.listed_pictures:
            return False
        return has_pictures(self.evidence(file, _top(self.rows(file, Tally()), self.settings, Tally())))


def _sort_key(value: Any, column: str) -> float | str:
    """What a row is sorted by. Numbers sort as numbers, also where a table holds them as text."""
    value = value.value if isinstance(value, ShownCell) else value
    if not isinstance(value, str | int | float) and hasattr(value, "isoformat"):
        return str(value.isoformat())
    if not isinstance(value, str | int | float) or value == "" or value != value:
        raise BadRow(f"cannot be sorted by {column}, which is {value!r:.40}")
    try:
        return float(value) if math.isfinite(float(value)) else str(value)
    except (ValueError, OverflowError):
        return str(value)


def _top(rows: Iterator[Row], settings: Data, tally: Tally) -> list[Row]:
    """The first rows. One that will stop the run does so now, since reading past it may take long."""
    top: list[Row] = []
    size = 0
    for row in islice(rows, EVIDENCE_ROWS):
        if row.problem and settings.bad_rows == "error" and len(top) < (settings.limit or EVIDENCE_ROWS):
            tally.place = row.place
            reject(BadRow(row.problem), settings, tally)
        top.append(row)
        size += sum(len(value) for value in row.fields.values() if isinstance(value, str))
        if size > EVIDENCE_CHARACTERS:
            break
    return top


def _lists_to_unnest(file: DataFile, top: list[Row], reading: Reading, depth: int = 0) -> list[str] | None:
    """The columns whose lists lead from these rows to ones that have a shape; `None` if none do."""
    evidence = reading.evidence(file, top)
    lists = nested.lists_of_objects(evidence) if depth < DEEPEST_NESTING else []
    if not lists and not depth:
        return None
    with suppress(UnknownColumns):
        reading.recognise(evidence)
        return []
    for column in lists:
        inner = _lists_to_unnest(file, list(islice(nested.unnested(top, column), EVIDENCE_ROWS)), reading, depth + 1)
        if inner is not None:
            return [column, *inner]
    return None


def _one_example_a_row(
    file: DataFile, rows: Iterator[Row], reading: Reading, tally: Tally
) -> tuple[list[Row], Iterator[Row]]:
    """The first rows and the rest, after gathering single messages or opening lists of examples."""
    settings = reading.settings
    top = _top(rows, settings, tally)
    if has_pictures(reading.evidence(file, top)):  # Rows with equal words may have different pictures.
        return top, rows
    may_be_messages = settings.format in ("auto", "chat") and not named_columns(settings)
    if may_be_messages and (table := threads.find_message_table(reading.evidence(file, top))):
        tally.warn(f"{file.name} has one message a row. They are joined by {table.parent or table.identity}.")
        rows = threads.as_conversations(chain(top, rows), table)
    elif top and (gathered := reading.regroup(reading.evidence(file, top), chain(top, rows))):
        tally.warn(f"{file.name} has one answer a row. Those to one prompt are joined, and count as one row.")
        rows = gathered
    elif columns := _lists_to_unnest(file, top, reading):
        tally.warn(f"{file.name}: each of the {' of the '.join(reversed(columns))} is a row.")
        rows = chain(top, rows)
        for column in columns:
            rows = nested.unnested(rows, column)
    else:
        return top, rows
    return _top(rows, settings, tally), rows


def _with_columns_found_later(evidence: Evidence, file: DataFile, reading: Reading) -> Evidence:
    """The evidence, with a row for each column that the user named and the first rows lack."""
    settings = evidence.settings
    wanted = named_columns(settings.replace(prompt=None) if settings.prompt in evidence.columns else settings)
    missing = [name for name in wanted if not evidence.find(name)]
    seen = set(evidence.columns)
    for row in islice(reading.rows(file, Tally()), ROWS_SEARCHED_FOR_A_COLUMN) if missing else ():
        if not seen.issuperset(row.fields):
            seen.update(row.fields)
            if any(replace(evidence, rows=[row.fields]).find(name) for name in missing):
                evidence = replace(evidence, rows=[*evidence.rows, row.fields])
                if not (missing := [name for name in missing if not evidence.find(name)]):
                    break
    return evidence


def _is_a_row_of_totals(fields: Fields, evidence: Evidence) -> bool:
    """Whether "Total" stands beside numbers. Where those are other rows' too, they are labels, and it is a text."""
    first = next(iter(fields.values()), None)
    if not isinstance(first, str) or first[:20].strip(": ").lower() not in TOTALS:
        return False
    figures = {column: str(value) for column, value in islice(fields.items(), 1, None)}
    if not figures or any(character.isalpha() for figure in figures.values() for character in figure):
        return False
    others = [row for row in evidence.rows if row != fields]
    return any(all(str(row.get(column)) != figure for row in others) for column, figure in figures.items())


class _Converter:
    """Converts one file's rows. Its shape is recognised again whenever a column first has something in it."""

    def __init__(self, evidence: Evidence, reading: Reading, tally: Tally) -> None:
        self.reading, self.tally, self.evidence = reading, tally, evidence
        self.filled = {column for column in evidence.columns if evidence.values(column)}
        self.late_columns, self.shape = 0, reading.recognise(evidence)
        self.listed_at = len(tally.shapes)
        announce(self.shape, evidence, tally)
        sort_field = evidence.settings.sort_field
        self.sort_column = sort_field and evidence.chosen(sort_field, "--order")

    def _notice_new_columns(self, fields: Fields) -> None:
        new = [column for column, value in fields.items() if column not in self.filled and has_content(value)]
        if not new:
            return
        with suppress(Drop):
            self.shape.convert(fields, Tally())  # A bad row is no evidence.
        self.late_columns += len(new)
        if self.late_columns > MOST_LATE_COLUMNS:
            self.tally.note(f"The file has over {MOST_LATE_COLUMNS} late columns, and this row's new ones are not used")
            return
        self.filled.update(new)
        self.evidence = replace(self.evidence, rows=[*self.evidence.rows, fields])
        self.shape = self.reading.recognise(self.evidence)
        del self.tally.shapes[self.listed_at :]
        announce(self.shape, self.evidence, self.tally)

    def convert(self, row: Row) -> Parsed:
        if _is_a_row_of_totals(row.fields, self.evidence):
            raise Drop("a row of totals")
        if not self.filled.issuperset(row.fields):
            self._notice_new_columns(row.fields)
        key = _sort_key(field(row.fields, self.sort_column), self.sort_column) if self.sort_column else None
        samples = self.shape.convert(row.fields, self.tally)
        for sample in samples:
            # A reward also gets the columns that a path led through.
            if isinstance(sample, OpenPrompt) and row.original:
                sample.asked = sample.asked._replace(columns=as_json(row.original) | sample.asked.columns)
        weight = self.shape.weight(row.fields) if self.shape.weight else 1.0
        variables = self.shape.trained.prompts if self.shape.name == "template" else ()
        typed = " ".join(str(row.fields.get(column) or "") for column in variables)
        return Parsed(row.place, samples, key, weight, row.original or row.fields, typed)


def _parse_file(file: DataFile, rows: Iterator[Row], reading: Reading, tally: Tally) -> Iterator[Parsed | None]:
    settings = reading.settings
    top, rest = _one_example_a_row(file, rows, reading, tally)
    if not top and not settings.sources[0].split_bounds:
        tally.warn(f"{file.name} has no rows.")
    converter: _Converter | None = None
    for row in chain(top, rest):
        tally.rows += 1
        tally.place = row.place
        try:
            if row.problem:
                raise BadRow(row.problem)
            if converter is None:
                evidence = reading.evidence(file, top if any(not each.problem for each in top) else [row])
                converter = _Converter(_with_columns_found_later(evidence, file, reading), reading, tally)
            yield converter.convert(row)
        except (BadRow, Drop) as error:
            reject(error, settings, tally)
            yield None


def parse(files: Sequence[DataFile], reading: Reading, tally: Tally) -> Iterator[Parsed]:
    per_file = zip(files, sliced(reading.settings.sources[0], files, reading.rows, tally), strict=True)
    parsed = chain.from_iterable(_parse_file(file, rows, reading, tally) for file, rows in per_file)
    return filter(None, islice(parsed, reading.settings.limit))


def _size(sample: Sample) -> int:
    if isinstance(sample, OpenPrompt):
        return len(str(sample.asked))
    if isinstance(sample, Feedback):
        return sum(map(_size, sample.sides))
    if isinstance(sample, Conversation):
        return sum(len(turn.content) for turn in sample.turns)
    return len(sample.tokens if isinstance(sample, TokenRow) else sample.text)


def batches(rows: Iterable[Parsed]) -> Iterator[list[Parsed]]:
    batch: list[Parsed] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(map(_size, row.samples))
        if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
