"""Rows under the names that the user gave: dotted paths, a source's `columns` and its `turn_names`."""

from collections.abc import Iterator
from typing import Any

from luthier.data.rows import MOST_NAMED, Row, Tally
from luthier.data.shapes.names import named_columns
from luthier.data.shapes.paths import opened_along
from luthier.data.shapes.turns import ROLE_KEYS
from luthier.recipe.schema import Data, Source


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
