"""Binary files of columns: Parquet and Arrow, batch by batch, and those of `torch.save`, without running their code."""

import json
import pickle
from collections.abc import Iterator
from typing import Any

from luthier.data.readers.data_file import DamagedFile, DataFile
from luthier.data.readers.json_rows import as_row, unwrap
from luthier.data.rows import MAX_NESTING, TOO_DEEP, Row, Tally
from luthier.errors import InputError
from luthier.recipe.schema import Data

BATCH_ROWS = 512


def without_padding_keys(value: Any) -> Any:
    """The value without the null keys that Arrow adds so that a column's objects all have the same."""
    if isinstance(value, dict):
        return {key: without_padding_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value[:2]):
        return [without_padding_keys(item) for item in value]
    return value


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each column's class labels, which `datasets` stores as numbers."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def name_classes(fields: dict[str, Any], names: dict[str, list[str]]) -> dict[str, Any]:
    for column, classes in names.items():
        if isinstance(number := fields.get(column), int):
            fields[column] = classes[number] if 0 <= number < len(classes) else None
    return fields


def _batches(stream: Any, suffix: str) -> tuple[Any, Iterator[Any]]:
    import pyarrow.ipc
    import pyarrow.parquet

    if suffix == ".parquet":
        table = pyarrow.parquet.ParquetFile(stream)
        return table.schema_arrow, table.iter_batches(BATCH_ROWS)
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if has_footer:
        reader = pyarrow.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pyarrow.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def schema_of(file: DataFile) -> Any:
    with file.open_bytes() as stream:
        return _batches(stream, file.suffix)[0]


def read_arrow(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    with file.open_bytes() as stream:
        schema, batches = _batches(stream, file.suffix)
        names, number = _class_names(schema), 0
        for column in names:
            tally.warn(f"The class numbers in {column} are read as their names, such as {names[column][0]!r}.")
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                for record in batch.slice(start, BATCH_ROWS).to_pylist():
                    number += 1
                    fields = {key: without_padding_keys(value) for key, value in record.items()}
                    fields.pop("__index_level_0__", None)
                    yield Row(f"{file.name}, row {number}", name_classes(fields, names), original=record)


def _plain(value: Any, name: str, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise InputError(name, f"{TOO_DEEP}.")
    if isinstance(value, dict):
        return {str(key): _plain(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if isinstance(item, int) else _plain(item, name, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _named(item: Any) -> Any:
    if isinstance(item, list) and len(item) == 2 and all(isinstance(part, list) for part in item):
        return {"input_ids": item[0], "labels": item[1]}
    return {"input_ids": item} if isinstance(item, list) and item and isinstance(item[0], int) else item


def read_tensors(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    import torch

    with file.open_bytes() as stream:
        try:
            content = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            cause = "is damaged, or holds Python objects, which could run code, so it is not loaded."
            raise DamagedFile(file.name, cause, "Save only tensors, lists, dicts, numbers and text.") from None
    if isinstance(content, dict):
        yield from unwrap(_plain(content, file.name), file.name, settings.split, tally)
    elif isinstance(content, list | tuple) or getattr(content, "ndim", 0) == 2:
        for index, item in enumerate(content):
            yield as_row(f"{file.name}, item {index}", _named(_plain(item, file.name)), check_depth=False)
    else:
        raise DamagedFile(file.name, f"should hold a list of rows with input_ids, but holds {content!r:.60}.")
