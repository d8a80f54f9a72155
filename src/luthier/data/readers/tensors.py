"""Files from `torch.save`, read without running any code in them."""

import pickle
from collections.abc import Iterator
from typing import Any

from luthier.data.readers.data_file import DamagedFile, DataFile
from luthier.data.readers.json_rows import as_row, unwrap
from luthier.data.rows import MAX_NESTING, TOO_DEEP, Row, Tally
from luthier.errors import InputError
from luthier.recipe.schema import Data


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
