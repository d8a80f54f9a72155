"""Rows with a set of tags: in a list, in one cell with separators, or as a 0/1 column for each tag."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from luthier.data.rows import BadRow, Tally, as_text
from luthier.data.samples import Sample
from luthier.data.shapes import names
from luthier.data.shapes.shape import Evidence, Fields, Shape, embedded_json, has_content
from luthier.data.shapes.spellings import commonest_spellings, note_respelling
from luthier.data.shapes.values import is_false, is_number, is_true
from luthier.tasks.labels import folded_name
from luthier.tasks.tags import NO_TAGS, tags_text

TAG_NAMES = ("tags", "labels", "categories", "topics", "genres", "emotions", "intents", "classes")
SEPARATOR = re.compile(r"[,;|\n、，；｜،؛]|(?<=>)(?=<)")
BEFORE_HASH, BRACKETS = re.compile(r"\s+(?=#)"), ("{}", "[]")
DOUBTFUL_SEPARATORS = ("/", " ")
"""They may also be part of a tag, as in CI/CD."""
MOST_WORDS, MOST_SEEN_ONCE, FEWEST_JOINED = 5, 0.1, 3


class Tagging(NamedTuple):
    columns: list[str]
    read: Callable[[Fields, Tally], list[str]]


def _as_tag(name: object) -> str:
    """Commas stand between tags, so none can have one."""
    return " ".join(str(name).replace(",", " ").split())


def _is_on(cell: Any) -> bool:
    return is_true(cell) or str(cell).strip().lower() == "x"


def _is_a_flag(cell: Any) -> bool:
    return _is_on(cell) or is_false(cell) or not str(cell or "").strip()


def flag_columns(evidence: Evidence) -> list[str]:
    """The columns that hold only 0 and 1, or yes and no."""
    filled = (column for column in evidence.columns if evidence.values(column) and not evidence.is_bookkeeping(column))
    return [column for column in filled if all(map(_is_a_flag, evidence.values(column)))]


def in_flag_columns(columns: list[str]) -> Tagging:
    def read(fields: Fields, tally: Tally) -> list[str]:
        for column in columns:
            if not _is_a_flag(fields.get(column)):
                raise BadRow(f"{column} should be 0 or 1, as the column of a tag, but is {fields[column]!r:.40}")
        return [_as_tag(column) for column in columns if _is_on(fields.get(column))]

    return Tagging(columns, read)


def _split(text: str) -> list[str]:
    if text[:1] + text[-1:] in BRACKETS:  # As PostgreSQL writes an array, and Python a set.
        return [part.strip(" '\"") for part in SEPARATOR.split(text[1:-1])]
    parts = [part.strip() for part in SEPARATOR.split(text)]
    return [tag for part in parts for tag in (BEFORE_HASH.split(part) if part.startswith("#") else [part])]


def _value_in(cell: Any) -> Any:
    """An empty object is how PostgreSQL writes an empty array."""
    value = embedded_json(cell)
    return [] if value == {} else value


def _parts(cell: Any, separator: str | None = None) -> list[str]:
    value = _value_in(cell)
    if not isinstance(value, dict | list):
        value = _split(as_text(value, "the cell of tags", Tally()).strip())
        value = [tag for part in value for tag in part.split(separator)] if separator else value
    if isinstance(value, dict) or any(isinstance(item, dict | list) for item in value):
        raise BadRow(f"its tags should be a list of words, but are {cell!r:.60}")
    parts = (_as_tag(item) for item in value if item is not None)
    return [part for part in parts if part not in ("", NO_TAGS)]


def holds_tags(evidence: Evidence, column: str) -> bool:
    """Whether a column's cells are sets from a small vocabulary, and neither labels with a comma nor ordered lists."""
    cells, name = evidence.values(column), names.plain_name(column)
    try:
        values = list(map(_value_in, cells))
        rows = [[tag.casefold() for tag in _parts(cell)] for cell in cells]
    except BadRow:
        return False
    counts = Counter(tag for row in rows for tag in row)
    if any(len(tag.split()) > MOST_WORDS for tag in counts):
        return False
    if 2 * sum(counts[tag.casefold()] for tag in evidence.resolved.known_tags) > counts.total():
        return True
    if sum(len(set(row)) < len(row) for row in rows) > len(rows) / 20:
        return False  # As a tag for each word, or a one-hot vector, has.
    are_lists = any(isinstance(value, list) for value in values)
    sizes = set(map(len, rows))
    if name == "tags" or (name in TAG_NAMES and (are_lists or len(sizes) > 1) and not set(counts) <= {"0", "1"}):
        return True
    # Under any other name the tags have to recur, in several combinations and in no order that means something.
    in_order = {pair for row in rows for pair in combinations(row, 2)}
    is_ordered = are_lists and any(pair[::-1] in in_order for pair in in_order)
    ways = Counter(tag for row in set(map(frozenset, rows)) for tag in row)
    are_combined = 2 * sum(count > 1 for count in ways.values()) >= len(ways) and len(sizes) > 1 and max(sizes) > 1
    is_closed = sum(count == 1 for count in counts.values()) <= MOST_SEEN_ONCE * counts.total()
    is_a_label = name in names.LABELS or name not in names.ANSWERS
    return is_a_label and are_combined and is_closed and not is_ordered and not all(map(is_number, counts))


def _other_separator(cells: list[Any], known: Sequence[str]) -> str | None:
    """For a column without a usual one: a sign between parts that are mostly tags of other rows."""
    rows = [[tag.casefold() for tag in _parts(cell)] for cell in cells]
    if any(len(row) > 1 for row in rows):
        return None
    learnt = {tag.casefold() for tag in known}
    whole = {tag for row in rows for tag in row} | learnt
    for separator in DOUBTFUL_SEPARATORS:
        joined = [[part.strip() for part in tag.split(separator)] for tag in whole - learnt if separator in tag]
        of_tags = sum(set(parts) <= whole for parts in joined)
        is_in_a_tag = any(separator in tag for tag in learnt)
        if of_tags >= (1 if known else FEWEST_JOINED) and 2 * of_tags > len(joined) and not is_in_a_tag:
            return separator
    return None


def in_one_column(evidence: Evidence, column: str) -> Tagging:
    cells = [cell for cell in evidence.values(column) if not isinstance(embedded_json(cell), dict)]
    separator = _other_separator(cells, known := evidence.resolved.known_tags)
    spellings = commonest_spellings((tag for cell in cells for tag in _parts(cell, separator)), known)

    def read(fields: Fields, tally: Tally) -> list[str]:
        typed = _parts(fields[column], separator) if has_content(fields.get(column)) else []
        if separator and len(typed) > 1:
            tally.note(f"Tags are split at {separator!r}, since the parts are tags of other rows")
        usual = {tag: spellings.setdefault(folded_name(tag), tag) for tag in typed}
        if respelt := [tag for tag in typed if usual[tag] != tag]:
            note_respelling(tally, "tag", respelt[0], usual[respelt[0]])
        return [usual[tag] for tag in typed]

    return Tagging([column], read)


def tags_shape(evidence: Evidence, tagging: Tagging, shape_of: Callable[[Evidence], Shape]) -> Shape:
    """The shape that the rows have once their tags are one text."""
    name = ",".join(map(_as_tag, tagging.columns))

    def with_answer(fields: Fields, answer: str) -> Fields:
        return {column: value for column, value in fields.items() if column not in tagging.columns} | {name: answer}

    rows = [with_answer(row, NO_TAGS) for row in evidence.rows]
    inner = shape_of(replace(evidence, rows=rows, settings=evidence.settings.replace(answer=name)))

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        tally.has_tags = True
        return inner.convert(with_answer(fields, tags_text(tagging.read(fields, tally))), tally)

    description = inner.description.replace("answer: ", "tags: ")
    return replace(inner, description=description, columns=[*inner.columns, *tagging.columns], convert=convert)
