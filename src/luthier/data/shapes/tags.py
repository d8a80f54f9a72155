"""Rows with a set of tags: in a list, in one cell with separators, or as a 0/1 column for each tag."""

import re
from collections import Counter
from collections.abc import Callable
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
SEPARATOR = re.compile(r"[,;|\n]")
MOST_WORDS, MOST_SEEN_ONCE = 5, 0.1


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


def _parts(cell: Any) -> list[str]:
    value = embedded_json(cell)
    if not isinstance(value, list):
        value = SEPARATOR.split(as_text(value, "the cell of tags", Tally()))
    if any(isinstance(item, dict | list) for item in value):
        raise BadRow(f"its tags should be a list of words, but are {cell!r:.60}")
    parts = (_as_tag(item) for item in value if item is not None)
    return [part for part in parts if part not in ("", NO_TAGS)]


def holds_tags(evidence: Evidence, column: str) -> bool:
    """Whether a column's cells are sets from a small vocabulary, and neither labels with a comma nor ordered lists."""
    cells, name = evidence.values(column), names.plain_name(column)
    try:
        values = list(map(embedded_json, cells))
        rows = [[tag.casefold() for tag in _parts(cell)] for cell in cells]
    except BadRow:
        return False
    counts = Counter(tag for row in rows for tag in row)
    if any(isinstance(value, dict) for value in values) or any(len(tag.split()) > MOST_WORDS for tag in counts):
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


def in_one_column(evidence: Evidence, column: str) -> Tagging:
    cells = (cell for cell in evidence.values(column) if not isinstance(embedded_json(cell), dict))
    spellings = commonest_spellings((tag for cell in cells for tag in _parts(cell)), evidence.resolved.known_tags)

    def read(fields: Fields, tally: Tally) -> list[str]:
        typed = _parts(fields[column]) if has_content(fields.get(column)) else []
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
