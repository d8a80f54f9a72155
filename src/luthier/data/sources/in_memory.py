"""Rows that were passed in Python become a file, so that the run can be repeated and resumed."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from luthier.data.pictures import as_seen, data_url, is_image
from luthier.errors import InputError, first_line
from luthier.storage import cache_folder, cache_lock, file_digest, partial_path, writing_to_cache

LONGEST_EDGE = 2048
"""No model is shown more, and a row has a limit on its size."""


def _plain(value: Any) -> Any:
    if is_image(value):
        (image := as_seen(value)).thumbnail((LONGEST_EDGE, LONGEST_EDGE))
        return data_url(image)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def rows_of(data: Any) -> Iterable[Any]:
    """The rows of a list, a DataFrame or a data set."""
    if hasattr(data, "features"):
        from luthier.data.readers.binary import name_classes, without_padding_keys

        names = {column: kind.names for column, kind in (data.features or {}).items() if hasattr(kind, "names")}
        return (name_classes({key: without_padding_keys(item) for key, item in row.items()}, names) for row in data)
    if hasattr(data, "itertuples"):
        return list(data.to_dict("records"))
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError("data", "should be a path, a list of dicts or one split of a data set, such as data['train'].")
    return data


def store_rows(data: Any) -> Path:
    staging = partial_path(cache_folder("rows") / "rows.jsonl")
    try:
        with cache_lock(), writing_to_cache(), staging.open("w", encoding="utf-8") as file:
            for index, row in enumerate(rows_of(data)):
                try:
                    file.write(json.dumps(dict(row) if isinstance(row, Mapping) else row, default=_plain) + "\n")
                except (TypeError, ValueError, RecursionError) as error:
                    cause = f"{first_line(error)}."
                    raise InputError(f"data[{index}]", cause, "Use text, numbers, lists and dicts.") from None
        return staging.replace(staging.with_name(f"rows-{file_digest(staging)[:16]}.jsonl"))
    finally:
        staging.unlink(missing_ok=True)
