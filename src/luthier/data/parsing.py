"""Files to samples: read rows, recognise their shape, and convert each one."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from luthier.data.encoding import Parsed, reject
from luthier.data.readers.any_file import read_rows
from luthier.data.readers.data_file import DataFile
from luthier.data.rows import BadRow, Drop, Row, Tally
from luthier.data.samples import Conversation, TokenRow
from luthier.data.shapes.detection import detect
from luthier.data.shapes.shape import Evidence, Shape, field
from luthier.data.shapes.turns import ROLE_KEYS
from luthier.data.vocabulary import Vocabulary
from luthier.recipe.schema import Data, Source

EVIDENCE_ROWS = 200
EVIDENCE_CHARACTERS = 4_000_000
BATCH_ROWS = 512
BATCH_CHARACTERS = 500_000


def _sort_key(value: Any, column: str) -> float | str:
    """Numbers sort as numbers, also where a table holds them as text."""
    if not isinstance(value, str | int | float) and hasattr(value, "isoformat"):
        return str(value.isoformat())
    if not isinstance(value, str | int | float) or value == "" or value != value:
        raise BadRow(f"cannot be sorted by {column}, which is {value!r:.40}")
    try:
        return float(value) if math.isfinite(float(value)) else str(value)
    except (ValueError, OverflowError):
        return str(value)


def _renamed(row: Row, source: Source) -> Row:
    def rename_turn(turn: Any) -> Any:
        if not isinstance(turn, dict):
            return turn
        turn = {source.turn_names.get(key, key): value for key, value in turn.items()}
        return turn | {key: source.turn_names.get(str(turn[key]), turn[key]) for key in ROLE_KEYS if key in turn}

    fields = {new: row.fields[old] for new, old in source.columns.items() if old in row.fields} or row.fields
    return row._replace(
        fields={
            key: list(map(rename_turn, value)) if isinstance(value, list) else value for key, value in fields.items()
        }
    )


def _top(rows: Iterator[Row], settings: Data, tally: Tally) -> list[Row]:
    top: list[Row] = []
    size = 0
    for row in islice(rows, EVIDENCE_ROWS):
        if row.problem and settings.bad_rows == "error" and not top:
            tally.place = row.place
            reject(BadRow(row.problem), settings, tally)
        top.append(row)
        size += sum(len(value) for value in row.fields.values() if isinstance(value, str))
        if size > EVIDENCE_CHARACTERS:
            break
    return top


def _parse_file(file: DataFile, settings: Data, vocabulary: Vocabulary, tally: Tally) -> Iterator[Parsed | None]:
    rows = read_rows(file, settings, tally)
    if (source := settings.sources[0]).columns or source.turn_names:
        rows = (_renamed(row, source) for row in rows)
    top = _top(rows, settings, tally)
    if not top:
        tally.warn(f"{file.name} has no rows.")
    shape: Shape | None = None
    sort_column = None
    for row in chain(top, rows):
        tally.rows += 1
        tally.place = row.place
        try:
            if row.problem:
                raise BadRow(row.problem)
            if shape is None:
                evidence = Evidence(
                    file.name,
                    [each.fields for each in top if not each.problem] or [row.fields],
                    settings,
                    vocabulary.encode,
                )
                shape = detect(evidence, tally)
                sort_column = settings.sort_field and evidence.chosen(settings.sort_field, "--order")
            key = _sort_key(field(row.fields, sort_column), sort_column) if sort_column else None
            yield Parsed(row.place, shape.convert(row.fields, tally), key)
        except (BadRow, Drop) as error:
            reject(error, settings, tally)
            yield None


def parse(files: Iterable[DataFile], settings: Data, vocabulary: Vocabulary, tally: Tally) -> Iterator[Parsed]:
    rows = chain.from_iterable(_parse_file(file, settings, vocabulary, tally) for file in files)
    return filter(None, islice(rows, settings.limit))


def _size(row: Parsed) -> int:
    return sum(
        sum(len(turn.content) for turn in sample.turns)
        if isinstance(sample, Conversation)
        else len(sample.tokens if isinstance(sample, TokenRow) else sample.text)
        for sample in row.samples
    )


def batches(rows: Iterable[Parsed]) -> Iterator[list[Parsed]]:
    batch: list[Parsed] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += _size(row)
        if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
