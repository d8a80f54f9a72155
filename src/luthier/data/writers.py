"""Writing rows as CSV, JSON Lines, Excel or Parquet, a few at a time."""

import csv
import datetime
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from luthier.data.readers.delimited import TextForm
from luthier.data.readers.workbook import show_duration
from luthier.data.rows import ErrorCell, ShownCell, Tally, json_text
from luthier.errors import require

EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS = 1_048_575, 16_384, 32_767
ROWS_PER_GROUP = 4096
FORMULA = re.compile(r"\s*[=+\-@]")
NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?%?")
PADDED_DIGITS = re.compile(r"[^.,%]*0[^.,%]*0[^.,%]*")
"""The format of a postcode or an id, such as 00000, whose zeros are part of it."""
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Sheet(NamedTuple):
    columns: list[str]
    rows: Callable[[], Iterator[dict[str, Any]]]
    """It may be called more than once."""
    verbatim: Iterable[str] = ()
    """Columns that come from a CSV file, and go into one as they were."""
    form: TextForm = TextForm()
    schema: Any = None
    """Arrow's, of the first columns, if they come from a file that has one."""


def _stored(value: Any) -> Any:
    """The value as a plain type. A spreadsheet's cell is what it holds, and not the rounded text that it shows."""
    if isinstance(value, ShownCell):
        is_a_code = type(value.stored) is int and PADDED_DIGITS.fullmatch(value.number_format)
        return str(value) if is_a_code else value.stored
    if isinstance(value, dict):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_stored, value))
    return float(value) if isinstance(value, float) else value


def _in_json(value: Any) -> Any:
    if isinstance(value, ShownCell) and isinstance(value.stored, datetime.datetime):
        return value.value
    value = _stored(value) if isinstance(value, ShownCell) else value
    if isinstance(value, datetime.timedelta):
        return show_duration(value, "[h]:mm:ss")
    return value.isoformat() if hasattr(value, "isoformat") else value


def cell_text(value: Any) -> str:
    if isinstance(value, ShownCell) and isinstance(value.stored, bool):
        return str(value)
    if (value := _in_json(value)) is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json_text(value) if isinstance(value, bool | int | float | dict | list) else str(value)


def _write_csv(path: Path, table: Sheet, tally: Tally) -> None:
    verbatim, form = set(table.verbatim), table.form
    delimiter = form.delimiter or ("\t" if path.suffix.lower() == ".tsv" else ",")

    def cell(column: str, value: Any) -> str:
        text = cell_text(value)
        if form.has_decimal_commas and isinstance(value, float):
            return text.replace(".", ",")
        if column in verbatim or not FORMULA.match(text) or NUMBER.fullmatch(text):
            return text
        tally.note("A text that a spreadsheet would run as a formula has an apostrophe put before it")
        return f"'{text}"

    def write(encoding: str) -> None:
        with path.open("w", encoding=encoding, errors="surrogateescape", newline="") as file:
            file.write(f"sep={delimiter}{form.line_end}" * form.declares_delimiter)
            writer = csv.writer(file, delimiter=delimiter, lineterminator=form.line_end)
            writer.writerow(cell(column, column) for column in table.columns)
            for row in table.rows():
                writer.writerow(cell(column, row.get(column)) for column in table.columns)

    try:
        write(form.encoding)
    except UnicodeEncodeError:
        tally.warn(f"The input's encoding, {form.encoding}, cannot hold every answer, so the output is UTF-8.")
        write("utf-8-sig")  # Without the mark, Excel would read it as the code page.


def json_line(row: dict[str, Any]) -> str:
    return json_text({column: _in_json(value) for column, value in row.items()}) + "\n"


def _write_json_lines(path: Path, table: Sheet, tally: Tally) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(map(json_line, table.rows()))


def _write_workbook(path: Path, table: Sheet, tally: Tally) -> None:
    openpyxl = require("openpyxl", "Writing .xlsx", "xlsx")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Predictions")

    def cell(value: Any) -> Any:
        if isinstance(value, ShownCell):
            formatted = openpyxl.cell.WriteOnlyCell(sheet, value.stored)
            formatted.number_format = value.number_format
            return formatted
        if isinstance(value, ErrorCell):
            return str(value)
        value = _stored(value)
        is_exact = isinstance(value, int | float) and abs(value) < 1e15  # Excel keeps fifteen digits.
        if is_exact or (isinstance(value, datetime.date) and not getattr(value, "tzinfo", None)):
            return value
        text = NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value))
        if len(text) > EXCEL_CHARACTERS:
            tally.note(f"A cell is cut to the {EXCEL_CHARACTERS:,} characters that Excel holds")
        typed = openpyxl.cell.WriteOnlyCell(sheet, text)
        typed.data_type = "s"  # Or one that begins with = would be a formula.
        return typed if text else None

    sheet.append(list(map(cell, table.columns)))
    for row in table.rows():
        sheet.append([cell(row.get(column)) for column in table.columns])
    book.save(path)


def _groups(table: Sheet) -> Iterator[dict[str, list[Any]]]:
    rows = table.rows()
    while group := list(islice(rows, ROWS_PER_GROUP)):
        yield {column: [_stored(row.get(column)) for row in group] for column in table.columns}


def _write_parquet(path: Path, table: Sheet, tally: Tally) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    types, as_text = dict.fromkeys(table.columns, pa.null()), set[str]()
    known = dict(zip(table.columns, table.schema.types, strict=False)) if table.schema else {}
    types |= known
    for group in _groups(table):
        for column in group.keys() - as_text - known.keys():
            try:
                schemas = [pa.schema({column: kind}) for kind in (types[column], pa.array(group[column]).type)]
                types[column] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError, UnicodeError):
                as_text.add(column)
    as_text |= {column for column, kind in types.items() if "struct<>" in str(kind)}  # Parquet has no empty object.
    for column in sorted(as_text):
        types[column] = pa.string()
        tally.warn(f"The column {column} has values of no one Parquet type, so all are written as text.")
    schema = pa.schema(types, table.schema and table.schema.metadata)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(table):
            for column in as_text:
                texts = (None if each is None else cell_text(each) for each in group[column])
                group[column] = [text and text.encode(errors="backslashreplace").decode() for text in texts]
            writer.write_table(pa.table(group, schema))


WRITERS = {
    ".csv": _write_csv,
    ".tsv": _write_csv,
    ".jsonl": _write_json_lines,
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
