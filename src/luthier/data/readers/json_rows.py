"""JSON Lines and JSON. JSON is read as JSON, so that no row gains another row's keys."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from luthier.data.readers.data_file import DamagedFile, DataFile
from luthier.data.readers.tables import LINES_COMPARED_WITH_HEADER, is_header
from luthier.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Row, Tally, TypedNumber
from luthier.data.rows import nests_too_deeply as too_deep
from luthier.data.shapes.names import name_words
from luthier.data.shapes.turns import holds_turns
from luthier.errors import InputError
from luthier.recipe.schema import Data

MAX_OBJECT_CHARACTERS = 500_000_000
MOST_SKIPPED_CHARACTERS = 4 * MAX_ROW_CHARACTERS
CHUNK = 1 << 20
ROW_FIELDS = {"messages", "conversations", "conversation", "contents", "instances", "tools", "history", "functions"}
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "eval", "data", "rows"}
SPACE = re.compile(r"[ \t\n\r\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadRow(f"has the field {next(key for key in fields if keys.count(key) > 1)} twice")
    return fields


DECODER = json.JSONDecoder(parse_float=TypedNumber, parse_constant=float, object_pairs_hook=_object, strict=False)


def _with_header(rows: Iterator[Row], settings: Data) -> Iterator[Row]:
    """Rows without names under those of the first, if that is a header."""
    top = list(islice(rows, LINES_COMPARED_WITH_HEADER))
    header, *lines = [list(map(str, row.fields.values())) for row in top]
    numbers = [str(at + 1) for at in range(len(header))]
    are_arrays = all(list(row.fields) == numbers for row in top)
    if not (are_arrays and len(set(header)) == len(header) and is_header(header, lines, settings)):
        return chain(top, rows)
    names = dict(zip(numbers, header, strict=True))
    rest = chain(top[1:], rows)
    return (row._replace(fields={names.get(key, key): cell for key, cell in row.fields.items()}) for row in rest)


def as_row(place: str, value: Any, *, check_depth: bool = True) -> Row:
    if check_depth and too_deep(value):
        return Row(place, {}, TOO_DEEP)
    if isinstance(value, str):
        return Row(place, {"text": value})
    if holds_turns(value):
        return Row(place, {"messages": value})
    # A row without names, such as ["text", "label"]. Its columns go by number.
    if isinstance(value, list) and len(value) > 1 and any(isinstance(cell, str) for cell in value):
        return Row(place, {str(number): cell for number, cell in enumerate(value, 1)})
    if not isinstance(value, dict):
        return Row(place, {}, f"should be an object with named fields, but is {value!r:.40}")
    return Row(place, value)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error).partition(";")[0]


def _lines(text: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        place = f"{name}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(place, {}, TOO_LARGE)
            if not line.endswith("\n") and len(text.readline(MOST_SKIPPED_CHARACTERS)) == MOST_SKIPPED_CHARACTERS:
                raise DamagedFile(place, f"has no end within {MOST_SKIPPED_CHARACTERS:,} characters.", "Split it.")
        elif line := line.lstrip("\ufeff").strip():
            try:
                value = DECODER.decode(line)
            except (ValueError, RecursionError, BadRow) as error:
                yield Row(place, {}, _cause(error))
            else:
                yield as_row(place, value, check_depth=line.count("{") + line.count("[") > MAX_NESTING)


class _Scanner:
    """Reads JSON values one by one, so that an array of any size needs little memory."""

    def __init__(self, text: IO[str], name: str) -> None:
        self.text, self.name = text, name
        self.buffer, self.position, self.line = "", 0, 1

    def _read_more(self) -> bool:
        more = self.text.read(max(CHUNK, len(self.buffer) - self.position))
        self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)

    def advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        while True:
            self.advance(SPACE.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def fail(self, cause: str, lines_on: int = 0) -> InputError:
        return DamagedFile(f"{self.name}, line {self.line + lines_on}", f"{cause}.", "Correct the JSON there.")

    def value(self, limit: int) -> tuple[str, Any]:
        self.peek()
        place = f"{self.name}, line {self.line}"
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                lines_on = self.buffer.count("\n", self.position, error.pos)
                unfinished = error.pos >= len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if unfinished and len(self.buffer) - self.position > limit:
                    raise self.fail(f"a value is longer than the limit of {limit:,} characters") from None
                if not (unfinished and self._read_more()):
                    raise self.fail(_cause(error), lines_on) from None
            except (ValueError, RecursionError, BadRow) as error:
                raise self.fail(_cause(error)) from None
            else:
                if end - self.position > limit:
                    raise self.fail(f"a value is longer than the limit of {limit:,} characters")
                self.advance(end)
                return place, value

    def items(self) -> Iterator[tuple[str, Any]]:
        if self.take("]"):
            return
        while True:
            yield self.value(MAX_ROW_CHARACTERS)
            if self.take("]"):
                return
            if not self.take(","):
                raise self.fail("expected , or ] after a row" if self.peek() else "the file ends inside the list")


def _columns_as_rows(table: dict[str, Any], name: str) -> Iterator[Row]:
    for number, values in enumerate(zip(*table.values(), strict=True), 1):
        yield as_row(f"{name}, row {number}", dict(zip(table, values, strict=True)))


def _is_row_list(key: str, value: Any) -> bool:
    rows = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return rows and not holds_turns(value) and (key not in ROW_FIELDS or any(map(holds_turns, value[0].values())))


def _are_splits(whole: dict[str, Any]) -> bool:
    """Whether the keys name splits of rows, which may well be equally long, and not columns."""
    words = {word for key in whole for word in name_words(key)[-1:]}
    return words <= SPLIT_NAMES and all(isinstance(value, list) and value for value in whole.values())


def _rows_under_header(whole: dict[str, Any]) -> str | None:
    """The key of the rows, in a table as pandas writes it with orient="split"."""

    def holds(key: str, kind: type) -> bool:
        return isinstance(whole.get(key), list) and all(isinstance(item, kind) for item in whole[key])

    return next((key for key in ("data", "rows") if holds("columns", str) and holds(key, list)), None)


def unwrap(whole: dict[str, Any], name: str, split: str | None, tally: Tally) -> Iterator[Row]:
    """The rows in a file that is one object: under a key, as columns, by id, or the object itself."""
    values = list(whole.values())
    lists = [key for key, value in whole.items() if _is_row_list(key, value)]
    lists = lists or (list(whole) if _are_splits(whole) else [])
    lists = lists or (["values"] if "majorDimension" in whole and "values" in whole else [])  # From Google Sheets.
    if not lists and (key := _rows_under_header(whole)):
        header = whole["columns"]
        for index, cells in enumerate(whole[key]):
            problem = "" if len(cells) == len(header) else f"has {len(cells)} cells for {len(header)} columns"
            yield Row(f"{name}, {key}[{index}]", dict(zip(header, cells, strict=False)), problem)
    elif lists:
        key = lists[0] if len(lists) == 1 else split or "train"
        if key not in lists:
            raise InputError(name, f"holds several lists of rows: {', '.join(lists)}.", "Pick one with --split.")
        if len(whole) > 1:
            tally.warn(f"{name}: the rows under '{key}' are read; not used: {', '.join(k for k in whole if k != key)}.")
        yield from (as_row(f"{name}, {key}[{index}]", item) for index, item in enumerate(whole[key]))
    elif (
        values
        and all(isinstance(v, list) and len(v) == len(values[0]) > 0 for v in values)
        and not (ROW_FIELDS & set(whole) and not isinstance(values[0][0], list))
        and not any(holds_turns(v) or (k == "input_ids" and isinstance(v[0], int)) for k, v in whole.items())
    ):
        yield from _columns_as_rows(whole, name)
    elif values and all(isinstance(value, dict) and value for value in values):
        if all(key.isdigit() for key in values[0]) and all(value.keys() == values[0].keys() for value in values):
            yield from _columns_as_rows({key: [value[at] for at in values[0]] for key, value in whole.items()}, name)
        else:
            yield from (as_row(f"{name}, under {key!r:.40}", value) for key, value in whole.items())
    else:
        yield as_row(f"{name}, line 1", whole)


def _is_json_lines(text: IO[str], named_so: bool) -> bool:
    lines = [line.strip() for line in text.read(CHUNK).split("\n") if line.strip()]
    text.seek(0)
    if not lines or lines[0] in ("[", "{") or (len(lines) == 1 and lines[0].startswith("[")):
        return False
    with suppress(ValueError, RecursionError, BadRow):
        DECODER.decode(lines[0])
        return named_so or len(lines) > 1
    return named_so and not lines[0].startswith("[")


def read_json_rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    rows = _rows(file, settings, tally)
    if first := next(rows, None):
        rows = chain([first], rows)
        yield from _with_header(rows, settings) if "1" in first.fields else rows


def _rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    with file.open_text(settings.encoding, tally) as text:
        if _is_json_lines(text, file.suffix != ".json"):
            yield from _lines(text, file.name)
            return
        scanner, first = _Scanner(text, file.name), True
        while scanner.peek():
            if scanner.take("["):
                yield from (as_row(place, value) for place, value in scanner.items())
            else:
                place, value = scanner.value(MAX_OBJECT_CHARACTERS if first else MAX_ROW_CHARACTERS)
                if first and isinstance(value, dict) and not scanner.peek():
                    yield from unwrap(value, file.name, settings.split, tally)
                else:
                    yield as_row(place, value)
            first = False
