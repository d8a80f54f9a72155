"""Rows that hold lists of examples, as SQuAD's articles hold paragraphs, and those hold questions."""

from collections.abc import Iterable, Iterator

from luthier.data.rows import Row
from luthier.data.shapes.names import TOOLS, plain_name
from luthier.data.shapes.shape import Evidence
from luthier.data.shapes.turns import holds_turns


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
            for index, item in enumerate(items):
                outer = {
                    f"outer {key}" if key in item else key: value for key, value in row.fields.items() if key != column
                }
                yield Row(f"{row.place}, {column}[{index}]", outer | item)
