"""Fields inside fields: dotted paths such as `translation.en`, lists of examples, and columns under new names."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from luthier.data.rows import MOST_NAMED, BadRow, Row, Tally
from luthier.data.shapes.names import TOOLS, named_columns, plain_name
from luthier.data.shapes.shape import Evidence, Fields, embedded_json
from luthier.data.shapes.turns import ROLE_KEYS, holds_turns
from luthier.recipe.schema import Data, Source

DEEPEST_SUGGESTED = 3


def _inner(column: str, value: Any) -> Fields | None:
    with suppress(BadRow):
        value = embedded_json(value)
    if not isinstance(value, dict | list) or not value:
        return None
    return {f"{column}.{key}": item for key, item in (value.items() if isinstance(value, dict) else enumerate(value))}


def opened_along(fields: Fields, paths: Sequence[str]) -> Fields:
    """The row with each field that a path leads through replaced by the fields inside it."""
    opened: Fields = {}
    for column, value in fields.items():
        leads_in = any(path not in fields and path.lower().startswith(f"{column.lower()}.") for path in paths)
        inner = _inner(column, value) if leads_in else None
        if inner is None or column in paths:
            opened[column] = value
        opened |= opened_along(inner, paths) if inner else {}
    return opened


def with_objects_opened(fields: Fields, depth: int = DEEPEST_SUGGESTED) -> Fields:
    """The row with every object in it replaced by its fields."""
    opened: Fields = {}
    for column, value in fields.items():
        inner = _inner(column, value) if depth and isinstance(value, dict) else None
        opened |= with_objects_opened(inner, depth - 1) if inner else {column: value}
    return opened


def lists_of_objects(evidence: Evidence) -> list[str]:
    def is_one(column: str) -> bool:
        value = next(iter(evidence.values(column)), None)
        return isinstance(value, list) and isinstance(value[0], dict) and not holds_turns(value)

    return [column for column in evidence.columns if plain_name(column) not in TOOLS and is_one(column)]


def unnested(rows: Iterable[Row], column: str) -> Iterator[Row]:
    """A row for each object in the column's list, with the outer row's other fields."""
    for row in rows:
        items = row.fields.get(column)
        if row.problem or not items:
            yield row._replace(problem=row.problem or f"has no {column}")
        elif not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            yield row._replace(problem=f"{column} should be a list of objects")
        else:
            shared = {key: value for key, value in row.fields.items() if key != column}
            for index, item in enumerate(items):
                outer = {f"outer {key}" if key in item else key: value for key, value in shared.items()}
                yield Row(f"{row.place}, {column}[{index}]", outer | item)


def _renamed_turn(turn: Any, source: Source) -> Any:
    if not isinstance(turn, dict):
        return turn
    turn = {source.turn_names.get(key, key): value for key, value in turn.items()}
    return turn | {key: source.turn_names.get(str(turn[key]), turn[key]) for key in ROLE_KEYS if key in turn}


def _renamed(rows: Iterator[Row], name: str, source: Source, tally: Tally) -> Iterator[Row]:
    seen = set(source.columns.values())
    for row in rows:
        picked = {new: row.fields[old] for new, old in source.columns.items() if old in row.fields}
        if picked and len(seen) < MOST_NAMED and (others := [column for column in row.fields if column not in seen]):
            seen.update(others)
            tally.warn(f"{name}: its source lists the columns to read; not used: {', '.join(others)}.")
        fields = {
            column: [_renamed_turn(turn, source) for turn in value] if isinstance(value, list) else value
            for column, value in (picked or row.fields).items()
        }
        yield row.with_fields(fields)


def with_columns_asked_for(rows: Iterator[Row], name: str, settings: Data, tally: Tally) -> Iterator[Row]:
    source = settings.sources[0]
    named = (*named_columns(settings), settings.sort_field or "", *source.columns.values())
    if paths := [column for column in named if "." in column]:
        rows = (row.with_fields(opened_along(row.fields, paths)) for row in rows)
    return _renamed(rows, name, source, tally) if source.columns or source.turn_names else rows
