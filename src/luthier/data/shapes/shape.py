"""A shape, and the evidence from which one is recognised."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.rows import TOO_DEEP, BadRow, Tally, TrainedColumns, TypedNumber, as_text, nests_too_deeply
from luthier.data.samples import Sample
from luthier.data.shapes.names import describes_the_row, plain_name
from luthier.data.shapes.values import PRINTED_BY_PYTHON, are_categories, counts_rows, is_mark, is_prose, typical_words
from luthier.errors import InputError, did_you_mean
from luthier.recipe.resolved import ResolvedData, resolve_data
from luthier.recipe.schema import Data

Fields = dict[str, Any]
MOST_PRINTED_CHARACTERS = 2_000_000
STRING_AND_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""", re.DOTALL)


@dataclass(frozen=True)
class Shape:
    name: str
    description: str
    columns: Iterable[str | None]
    convert: Callable[[Fields, Tally], list[Sample]]
    remarks: tuple[str, ...] = ()
    """Choices that the user should hear of."""
    trained: TrainedColumns = TrainedColumns()  # noqa: RUF009 (it is immutable)
    weight: Callable[[Fields], float] | None = None
    """What a row's loss is multiplied by."""


class UnknownColumns(InputError):
    """The columns do not say what to train, or lack one that was named."""


def _from_python(text: str) -> Any:
    """A value as Python prints it, which is how pandas saves one in a CSV file. Nothing is executed."""
    text = re.sub(r"\}\n +\{", "}, {", text)  # NumPy prints an array's items without commas.
    text = STRING_AND_GAP.sub(lambda found: f"{found[1]}, " if found[2] else found[1], text)
    with warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))


def embedded_json(value: Any) -> Any:
    """The list or object that a text holds, since a table can hold one only as text. Any other value as it is."""
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    try:
        value = json.loads(value, parse_float=TypedNumber, strict=False)
    except (ValueError, RecursionError):
        if PRINTED_BY_PYTHON.match(value) and len(value) <= MOST_PRINTED_CHARACTERS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = _from_python(value)
    if nests_too_deeply(value):
        raise BadRow(TOO_DEEP)
    return value


def field(fields: Fields, column: str) -> Any:
    if column not in fields:
        raise BadRow(f"has no field {column}, only {', '.join(map(str, fields)) or 'an empty object'}")
    return fields[column]


def text_field(fields: Fields, column: str, tally: Tally) -> str:
    return as_text(field(fields, column), column, tally)


def optional_text(fields: Fields, column: str | None, tally: Tally) -> str:
    return as_text(fields.get(column), column, tally) if column else ""


def has_content(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str | list) else value is not None


@dataclass
class Evidence:
    """Some rows of one file, and what the user said about them."""

    file: str
    rows: list[Fields]
    settings: Data
    vocabulary: Vocabulary
    folder: Path = Path()
    """Where the paths in its rows begin."""

    def __post_init__(self) -> None:
        self.columns = list(dict.fromkeys(column for row in self.rows for column in row))
        self._by_plain_name: dict[str, list[str]] = {}
        for column in self.columns:
            self._by_plain_name.setdefault(plain_name(column), []).append(column)

    @property
    def resolved(self) -> ResolvedData:
        """The settings, with what a run or a model adds to them."""
        return self.settings if isinstance(self.settings, ResolvedData) else resolve_data(self.settings, None)

    def named(self, names: Iterable[str]) -> list[str]:
        return [column for name in names for column in self._by_plain_name.get(name, ())]

    def first(self, *names: str) -> str | None:
        return next(iter(self.named(names)), None)

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if has_content(row.get(column))]

    def typical(self, column: str) -> Any:
        with suppress(BadRow):
            return embedded_json(next(iter(self.values(column)), None))

    def is_bookkeeping(self, column: str) -> bool:
        """Whether a column is about its row, as an id is, and so is neither prompt nor answer."""
        may_count_rows = len(self.columns) > 2 and column == self.columns[0]
        return describes_the_row(column) or (may_count_rows and counts_rows(self.values(column)))

    def holds_marks(self, column: str) -> bool:
        """Whether a column holds only numbers, or only yes and no."""
        values = self.values(column)
        return bool(values) and all(map(is_mark, values))

    def is_a_judgement(self, column: str) -> bool:
        """Whether a column holds labels or scores, as opposed to something to write."""
        return self.holds_marks(column) or are_categories(self.values(column))

    def holds_prose(self, column: str) -> bool:
        return is_prose(self.values(column))

    def word_count(self, column: str) -> float:
        return typical_words(self.values(column))

    def find(self, name: str) -> list[str]:
        """The columns that a user may mean: by name, however it is spelt, or by number."""
        matches = [name] if name in self.columns else self.named([plain_name(name)])
        if not matches and re.fullmatch("[1-9][0-9]{0,5}", name):
            return self.columns[int(name) - 1 : int(name)]
        return matches

    def chosen(self, name: str, flag: str) -> str:
        if len(matches := self.find(name)) != 1:
            hint = did_you_mean(name, self.columns)
            raise self.refusal(f"has no column {name!r} for {flag}.{hint}", f"Correct {flag}.")
        return matches[0]

    def refusal(self, cause: str, fix: str) -> UnknownColumns:
        return UnknownColumns(self.file, f"{cause} Found: {', '.join(self.columns[:30])}.", fix)
