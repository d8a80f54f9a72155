"""A shape, and the evidence from which one is recognised."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from luthier.data.rows import TOO_DEEP, BadRow, Tally, TypedNumber, as_text, nests_too_deeply
from luthier.data.samples import Sample
from luthier.errors import InputError, did_you_mean
from luthier.recipe.schema import Data

Fields = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    name: str
    description: str
    columns: Iterable[str | None]
    convert: Callable[[Fields, Tally], list[Sample]]


def plain_name(column: str) -> str:
    """`Best Answer`, `best_answer` and `bestAnswer` are one name."""
    return re.sub(r"[\W_]", "", column.lower())


def embedded_json(value: Any) -> Any:
    """Tables can hold a list or object only as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value, parse_float=TypedNumber)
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


@dataclass
class Evidence:
    """The first rows of one file, and what the user said about them."""

    file: str
    rows: list[Fields]
    settings: Data
    tokenize: Callable[[str], list[int]]

    def __post_init__(self) -> None:
        self.columns = list(dict.fromkeys(column for row in self.rows for column in row))

    def named(self, names: Iterable[str]) -> list[str]:
        return [column for name in names for column in self.columns if plain_name(column) == name]

    def first(self, *names: str) -> str | None:
        return next(iter(self.named(names)), None)

    def values(self, column: str) -> list[Any]:
        return [value for row in self.rows if (value := row.get(column)) is not None and _has_content(value)]

    def typical(self, column: str) -> Any:
        with suppress(BadRow):
            return embedded_json(next(iter(self.values(column)), None))

    def chosen(self, name: str, flag: str) -> str:
        matches = [name] if name in self.columns else self.named([plain_name(name)])
        if len(matches) != 1:
            raise InputError(
                f"{self.file}: has no column {name!r} for {flag}.{did_you_mean(name, self.columns)} "
                f"Found: {', '.join(self.columns[:30])}. Correct {flag}."
            )
        return matches[0]


def _has_content(value: Any) -> bool:
    return not isinstance(value, str | list) or len(value) > 0
