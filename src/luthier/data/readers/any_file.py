"""Choosing the reader for a file."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress

from luthier.data.readers.arrow import read_arrow
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.delimited import read_delimited
from luthier.data.readers.json_rows import read_json_rows
from luthier.data.readers.tensors import read_tensors
from luthier.data.readers.text import read_text
from luthier.data.readers.workbook import read_workbook
from luthier.data.rows import Row, Tally
from luthier.errors import InputError, first_line
from luthier.recipe.schema import Data

Reader = Callable[[DataFile, Data, Tally], Iterator[Row]]
READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), read_json_rows),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), read_arrow),
    **dict.fromkeys((".txt", ".md", ".markdown", ".text", ".rst"), read_text),
    **dict.fromkeys((".pt", ".pth"), read_tensors),
}


def require_known_type(name: str, suffix: str) -> None:
    if suffix not in READERS:
        raise InputError(f"{name}: cannot read this type of file. Save or rename it as one of: {', '.join(READERS)}.")


def _holds_json(file: DataFile, settings: Data, tally: Tally) -> bool:
    with file.open_text(settings.encoding, tally) as text:
        head = text.read(1 << 20).strip()
    for candidate in (head.partition("\n")[0], head):
        with suppress(ValueError, RecursionError):
            value = json.loads(candidate)
            return isinstance(value[0] if isinstance(value, list) and value else value, dict)
    return False


def read_rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    reader = READERS[file.suffix]
    try:
        if reader in (read_text, read_delimited) and settings.format != "text" and _holds_json(file, settings, tally):
            tally.warn(f"{file.name} holds JSON, and is read as JSON.")
            reader = read_json_rows
        yield from reader(file, settings, tally)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(
            f"{file.name}: cannot be read as {file.suffix} ({first_line(error)}). "
            "Check that the file is whole and that its extension is right."
        ) from error
