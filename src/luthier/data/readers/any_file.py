"""Choosing the reader for a file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from luthier.data.pictures import SUFFIXES
from luthier.data.readers.binary import read_arrow, read_tensors
from luthier.data.readers.data_file import DamagedFile, DataFile
from luthier.data.readers.delimited import is_table, read_delimited
from luthier.data.readers.documents import LAID_OUT, read_document
from luthier.data.readers.json_rows import read_json_rows
from luthier.data.readers.picture_folder import read_picture_folder
from luthier.data.readers.tables import Line, without_empty
from luthier.data.readers.text import MARKUP, has_margin, looks_pasted, read_text
from luthier.data.readers.workbook import read_workbook
from luthier.data.rows import Row, Tally
from luthier.errors import InputError, first_line, hub_refusal
from luthier.recipe.schema import Data

Reader = Callable[[DataFile, Data, Tally], Iterator[Row]]
READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), read_json_rows),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), read_arrow),
    **dict.fromkeys((".txt", ".text", *MARKUP), read_text),
    **dict.fromkeys((".pt", ".pth"), read_tensors),
}
CONVERSIONS = {
    **dict.fromkeys(
        (".doc", ".odt", ".rtf", ".epub", ".pptx"), "Save it as .docx, .pdf or .txt first, or convert it with pandoc."
    ),
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Open it, and save it as .xlsx or .csv."),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "Unpack it, and name the folder."),
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), "Export the table as .csv."),
    **dict.fromkeys((".pkl", ".pickle"), "Loading a pickle could run code. Save the rows as .jsonl or .parquet."),
}
ROWS_BETWEEN_CHECKS = 256


def require_known_type(name: str, suffix: str) -> None:
    if suffix not in (*READERS, *LAID_OUT, *SUFFIXES, ".zip"):
        advice = CONVERSIONS.get(suffix, f"Save it as one of: {', '.join(READERS)}; or rename it, if it is one.")
        raise InputError(name, "cannot read this type of file.", advice)


def _holds_json(head: str) -> bool:
    for candidate in (head.partition("\n")[0], head):
        with suppress(ValueError, RecursionError):
            value = json.loads(candidate)
            return isinstance(value[0] if isinstance(value, list) and value else value, dict)
    return False


@contextmanager
def naming_damage(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        if type(error).__module__.startswith(("httpx", "huggingface_hub")):  # Skipping would lose sound rows.
            failure = InputError(file.name, f"cannot be fetched ({first_line(error)}).", "Check the connection.")
            raise hub_refusal(error, file.name, "data set") or failure from error
        fix = "Check that the file is whole and that its extension is right."
        raise DamagedFile(file.name, f"cannot be read as {file.suffix} ({first_line(error)}).", fix) from error


def reader_of(file: DataFile, settings: Data, tally: Tally) -> Reader:
    """The reader for what a file holds, which for text may not be what its name says."""
    reader = read_picture_folder if file.listed_pictures else READERS.get(file.suffix, read_document)
    if reader not in (read_text, read_delimited):
        return reader
    with naming_damage(file), file.open_text(settings.encoding, tally) as text:
        head = text.read(1 << 20)
    if head.startswith("%PDF-"):
        raise InputError(file.name, "is a PDF.", "End its name in .pdf.")
    columns_are_named = bool(settings.prompt or settings.answer)
    if settings.format == "text" and not columns_are_named:
        return reader
    if _holds_json(head.strip()):
        tally.warn(f"{file.name} holds JSON, and is read as JSON.")
        return read_json_rows
    may_be_table = reader is read_text and file.suffix not in MARKUP
    may_be_table = may_be_table and (columns_are_named or not has_margin(head))
    is_pasted = settings.format == "pasted" or looks_pasted(head, settings)
    if settings.delimiter:
        return read_delimited
    if may_be_table and not is_pasted and is_table(head, columns_are_named):
        tally.warn(f"{file.name} holds a table, and is read as one. For plain text, use --format text.")
        return read_delimited
    return reader


def read_rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    """A file's rows. If it changes meanwhile, that is an error, whatever else the change has caused."""
    try:
        with naming_damage(file):
            for number, row in enumerate(reader_of(file, settings, tally)(file, settings, tally)):
                if row.problem or number % ROWS_BETWEEN_CHECKS == 0:
                    file.require_unchanged()
                yield row
    except InputError as error:
        file.require_unchanged()
        if not isinstance(error, DamagedFile) or settings.bad_rows != "skip":
            raise
        tally.warn(f"{error} All that is left of it is skipped, and counted as one bad row.")
        yield Row(file.name, {}, "the file cannot be read")
    file.require_unchanged()


def prompt_rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    """A file's rows, where a text file has one prompt a line."""
    if reader_of(file, settings, tally) is not read_text:
        yield from read_rows(file, settings, tally)
        return
    with file.open_text(settings.encoding, tally) as text:
        lines = (Line(f"{file.name}, line {number}", [line.rstrip("\n")]) for number, line in enumerate(text, 1))
        for line in without_empty(lines, tally):
            yield Row(line.place, {"prompt": line.cells[0]})
