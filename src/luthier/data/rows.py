"""A row of a file, the limits on one, and the record of everything that happened to the rows."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
MOST_NAMED = 200
"""Columns or keys that one message lists."""
TOO_LARGE = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row"
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class BadRow(Exception):
    """One row cannot be read. Whoever knows its place turns this into a message, or counts it."""


class TooLong(BadRow):
    """One row is sound, but `--overlong error` refuses its length."""


class Drop(Exception):
    """One row is well formed but has nothing to train. The argument is the reason to count it under."""


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]
    problem: str = ""
    """Why the row could not be parsed. Readers yield it instead of raising, so that reading can go on."""
    original: dict[str, Any] | None = None
    """The fields as the file has them, if `fields` has been changed for reading."""

    def with_fields(self, fields: dict[str, Any]) -> "Row":
        return self._replace(fields=fields, original=self.original or self.fields)


def prompt_parts(
    cells: Sequence[tuple[str, str]], labels: Mapping[str, str], empty_cell: str | None = None
) -> list[str]:
    """A prompt's paragraphs, from its columns and their texts. Options that follow each other form one list.

    An empty cell is left out, unless there is an `empty_cell` to keep a later column in its place.
    """
    parts, skipped, previous = list[str](), 0, None
    for column, text in cells:
        follows_an_option, previous = previous in labels, column
        if not text.strip():
            skipped += column not in labels
            continue
        if empty_cell:
            parts, skipped = parts + [empty_cell] * skipped, 0
        if column in labels and follows_an_option and parts:
            parts[-1] += f"\n{labels[column]}. {text}"
        else:
            parts.append(f"{labels[column]}. {text}" if column in labels else text)
    return parts


class TrainedColumns(NamedTuple):
    """How a row's columns made its prompt, so that new rows can be put to the model in the same way."""

    prompts: Sequence[str] = ()
    answer: str | None = None
    labels: Mapping[str, str] = {}
    """By column: the letter that an option is listed under, or the template's variable that it fills."""
    extras: Sequence[str] | None = None
    """Those with a system prompt, earlier exchanges or tools, if that is known."""
    pictures: Sequence[str] = ()

    @property
    def layout(self) -> str:
        """A prompt without a template, with each column's name in braces in the place of its text."""
        return "\n\n".join(prompt_parts([(column, f"{{{column}}}") for column in self.prompts], self.labels))


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that 4.50 is trained as 4.50."""

    spelling: str

    def __new__(cls, spelling: str) -> "TypedNumber":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


class ShownCell(str):
    """A spreadsheet's number, date or truth value as it is shown."""

    value: float | str
    """What to sort it by."""
    stored: Any
    number_format: str
    """These two are as the sheet has them, for writing the cell out again."""

    def __new__(cls, shown: str, value: float | str, stored: Any, number_format: str) -> "ShownCell":
        cell = super().__new__(cls, shown)
        cell.value, cell.stored, cell.number_format = value, stored, number_format
        return cell


class ErrorCell(str):
    """A spreadsheet's error, such as #N/A. It makes a bad row wherever its column is used."""


@dataclass
class Tally:
    rows: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    """Things done to rows that the user should know, with how often."""
    first_places: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unused_keys: dict[str, str] = field(default_factory=dict)
    """Keys inside turns that nothing reads, each with the place where it was first seen."""
    shapes: list[tuple[str, str]] = field(default_factory=list)
    """The name and description of each shape met."""
    has_unused_columns: bool = False
    has_cut_prompts: bool = False
    has_tool_calls: bool = False
    has_tags: bool = False
    empty_lines: int = 0
    """Above or between rows. They matter only where an output should line up with its input."""
    columns: TrainedColumns = TrainedColumns()  # noqa: RUF009 (it is immutable)
    """Of the first file, if it is read as prompts and answers."""
    system_prompts: list[str | None] = field(default_factory=list)
    """The first two different ones. If there is just one, every conversation has it."""
    tool_lists: list[str] = field(default_factory=list)
    """The same for the tools that are offered, as JSON."""
    pictures: list[Any] = field(default_factory=list)
    """Each `Picture` that the rows have, as often as they have it."""
    place: str = ""
    """The row being worked on."""

    def drop(self, reason: str, detail: str = "") -> None:
        self.dropped[reason] += 1
        self._remember_first(reason, detail)

    def note(self, what: str, detail: str = "") -> None:
        self.notes[what] += 1
        self._remember_first(what, detail)

    def _remember_first(self, what: str, detail: str) -> None:
        self.first_places.setdefault(what, f"{self.place}: {detail}" if detail else self.place)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def leave_out(self, keys: Iterable[str]) -> None:
        for key in keys:
            if len(self.unused_keys) < MOST_NAMED:
                self.unused_keys.setdefault(key, self.place)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.truncated += other.truncated
        self.has_cut_prompts |= other.has_cut_prompts
        self.has_tool_calls |= other.has_tool_calls
        self.has_tags |= other.has_tags
        self.pictures += other.pictures
        self.dropped.update(other.dropped)
        self.notes.update(other.notes)
        self.first_places = other.first_places | self.first_places
        self.columns = self.columns if self.shapes else TrainedColumns(*other.columns)
        self.unused_keys = other.unused_keys | self.unused_keys
        self.warnings = list(dict.fromkeys(self.warnings + other.warnings))
        self.system_prompts = list(dict.fromkeys(self.system_prompts + other.system_prompts))[:2]
        self.tool_lists = list(dict.fromkeys(self.tool_lists + other.tool_lists))[:2]
        self.shapes = list(dict.fromkeys([*self.shapes, *((name, text) for name, text in other.shapes)]))

    def messages(self) -> list[str]:
        counted = [(f"Dropped, {reason}", reason, count) for reason, count in self.dropped.items()]
        counted += [(what, what, count) for what, count in self.notes.items()]
        unused = []
        if self.unused_keys:
            first = next(iter(self.unused_keys.values()))
            unused = [f"These keys inside turns are not used: {', '.join(self.unused_keys)} (first: {first})."]
        return [*self.warnings, *unused] + [
            f"{text} ({count:,} {'row' if count == 1 else 'rows'}; first: {self.first_places[key]})."
            for text, key, count in counted
        ]


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        holders = [item for item in level if isinstance(item, dict | list)]
        if not holders:
            return False
        level = [child for item in holders for child in (item.values() if isinstance(item, dict) else item)]
    return True


def json_text(value: Any) -> str:
    """The value as JSON, with every number as it was written."""
    if isinstance(value, TypedNumber):
        return value.spelling
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(str(key))}: {json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(json_text, value)) + "]"
    return _ENCODER.encode(value)


def as_text(value: Any, name: str, tally: Tally) -> str:
    """A field's value as the text that was typed. Null is empty."""
    if type(value) is str:
        return require_valid_text(value, name)
    if isinstance(value, ErrorCell):
        raise BadRow(f"{name} holds the spreadsheet error {value}")
    if isinstance(value, TypedNumber):
        return value.spelling
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes):
        raise BadRow(f"{name} holds binary data, not text")
    if isinstance(value, dict | list):
        if not value:
            return ""
        tally.note(f"{name} holds a list or object, which is written out as JSON")
        value = json_text(value)
    return require_valid_text(str(value), name)


def require_valid_text(text: str, name: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(
                f"{name} is not valid UTF-8 near {text[max(0, error.start - 15) : error.start + 1]!a}. "
                "If the whole file has another encoding, name it, for example --set data.encoding=cp1252"
            ) from None
    return text
