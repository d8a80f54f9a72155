"""Multiple-choice rows: a column for each option, and one that says which is right."""

import re
import string
from typing import Any, NamedTuple

from luthier.data.shapes import names
from luthier.data.shapes.shape import Evidence, Fields, embedded_json
from luthier.data.shapes.values import typical_words
from luthier.data.shapes.weights import is_yes_or_no

NUMBERED_NAME = re.compile(r"(.*?)([a-j]|\d{1,2})", re.IGNORECASE)
LETTER_FIRST = re.compile(r"\(?[a-j]([).,:]|$)", re.IGNORECASE)
ROWS_TO_VARY = 8


class Options(NamedTuple):
    labels: dict[str, str]
    """By column, what the prompt calls that option."""
    keys: list[str]
    """The columns that name or repeat an option in every row."""
    indices: list[str]
    """The columns whose numbers could count the options, as many other things could."""


def _series(columns: list[str]) -> list[dict[str, str]]:
    """Columns such as a, b, c or option1, option2, each with the letter or number that ends its name."""
    groups: dict[tuple[str, bool], dict[str, str]] = {}
    for column in columns:
        if match := NUMBERED_NAME.fullmatch(re.sub(r"[\W_]", "", column)):
            groups.setdefault((match[1].lower(), match[2].isdigit()), {})[column] = match[2]
    complete = []
    for group in groups.values():
        ordered = dict(sorted(group.items(), key=lambda item: (len(item[1]), item[1].lower())))
        ends, size = [end.lower() for end in ordered.values()], len(group)
        runs = [
            list(string.ascii_lowercase[:size]),
            *([str(n) for n in range(first, first + size)] for first in (0, 1)),
        ]
        if size > 1 and ends in runs:
            complete.append(ordered)
    return complete


def labels_among(columns: list[str]) -> dict[str, str]:
    """The labels of those columns that are plainly a list of options. Two numbered ones may be a pair of texts."""
    return {
        column: label
        for series in _series(columns)
        for column, label in series.items()
        if len(series) > 2 or not label.isdigit()
    }


def _option_meant(row: Fields, value: Any, labels: dict[str, str]) -> str | None:
    said = names.plain_name(str(value))
    for column, label in labels.items():
        if said in (label.lower(), names.plain_name(column)) and not said.isdigit():
            return column
    return next((column for column in labels if str(row.get(column)).strip() == str(value).strip()), None)


def _counts(values: list[Any], size: int) -> bool:
    numbers = {str(value).strip() for value in values}
    return any(numbers <= {str(number) for number in range(first, first + size)} for first in (0, 1))


def _options(evidence: Evidence, labels: dict[str, str]) -> Options:
    keys: list[str] = []
    indices: list[str] = []
    # A row's options differ. Several people's labels for it, of which the answer is one too, mostly do not.
    if sum(len({str(row.get(column)) for column in labels}) > 0.7 * len(labels) for row in evidence.rows) < 0.8 * len(
        evidence.rows
    ):
        return Options(labels, keys, indices)
    are_words = all(typical_words(evidence.values(column)) for column in labels)
    for column in evidence.columns:
        rows = [row for row in evidence.rows if str(row.get(column, "")).strip() and row[column] is not None]
        if column in labels or not rows or evidence.is_bookkeeping(column):
            continue
        meant = [_option_meant(row, row[column], labels) for row in rows]
        if meant.count(None) <= len(rows) // 10 and (len(set(meant)) > 1 or len(rows) < ROWS_TO_VARY):
            keys.append(column)
        elif (are_words or names.has_word(column, names.ANSWER_WORDS[:1])) and _counts(
            [row[column] for row in rows], len(labels)
        ):
            indices.append(column)
    return Options(labels, keys, indices)


def find_options(evidence: Evidence) -> list[Options]:
    """Each group of columns that could be options: a series, or those that another column's values name."""
    groups = _series(evidence.columns)
    for column in evidence.columns if not groups else ():
        said = {names.plain_name(str(value)[:50]) for value in evidence.values(column)}
        named = [other for other in evidence.columns if names.plain_name(other) in said and other != column]
        if len(named) == len(said) > 1 and not any(map(names.is_known_name, named)):
            groups.append({other: other for other in named})
    are_marks = [all(is_yes_or_no(x) for column in labels for x in evidence.values(column)) for labels in groups]
    return [_options(evidence, labels) for labels, marks in zip(groups, are_marks, strict=True) if not marks]


def numbered_as_answered(evidence: Evidence, labels: dict[str, str], answer: str) -> dict[str, str]:
    """The options' labels, changed to numbers if the answers count the options."""
    said = {str(value).strip() for value in evidence.values(answer)}
    repeats_an_option = any(str(row.get(answer)) == str(row.get(each)) for row in evidence.rows for each in labels)
    if repeats_an_option or not _counts(list(said), len(labels)) or not said & {"0", str(len(labels))}:
        return labels
    return {column: str(number) for number, column in enumerate(labels, 0 if "0" in said else 1)}


def _is_picked_from(evidence: Evidence, column: str, answer: str) -> bool:
    """Whether a column holds a list from which the answer picks: by letter, by number or by repeating an item."""
    first = evidence.typical(column)
    if not isinstance(first, list | dict) or len(first) < 2:
        return False
    rows = [(embedded_json(row.get(column)), str(row.get(answer)).strip()) for row in evidence.rows]
    if not all(isinstance(items, type(first)) and len(items) > 1 for items, _ in rows):
        return False
    size = max(len(items) for items, _ in rows) + 1
    by_letter = all(said.lower() in list(string.ascii_lowercase[:size]) for _, said in rows)
    by_item = all(said in map(str, items) for items, said in rows)
    by_number = isinstance(first, list) and isinstance(first[0], str) and _counts([said for _, said in rows], size)
    return by_letter or by_item or by_number


def unused_options(evidence: Evidence, answer: str, unused: list[str]) -> list[str]:
    """The columns that hold the options from which the answer seems to pick, though the prompt lacks them."""
    for column in unused:
        may_be_options = names.has_word(column, names.OPTION_WORDS) or not names.has_word(column, names.ANSWER_WORDS)
        if may_be_options and _is_picked_from(evidence, column, answer):
            return [column]
    begin_with_letters = all(LETTER_FIRST.match(str(value)) for value in evidence.values(answer))
    for series in _series(unused):
        if names.has_word(next(iter(series)), names.OPTION_WORDS) or (len(series) > 2 and begin_with_letters):
            return list(series)
    return []


def column_picking_from(evidence: Evidence, answers: str, unused: list[str]) -> str | None:
    """The column that says which of several `answers` is right, so that they are options."""
    keys = evidence.named((*names.KEYS, "label"))
    return next((key for key in keys if key in unused and _is_picked_from(evidence, answers, key)), None)
