"""Fields inside fields, named by dotted paths such as `translation.en` or `answers.0.text`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from luthier.data.rows import BadRow
from luthier.data.shapes.shape import Fields, embedded_json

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
