"""Writing rows as CSV, JSON Lines, Excel or Parquet, a few at a time."""

import csv
import datetime
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from luthier.data.rows import ShownCell, Tally, json_text
from luthier.errors import require

EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS = 1_048_575, 16_384, 32_767
ROWS_PER_GROUP = 4096
FORMULA = re.compile(r"\s*[=+\-@]")
NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?%?")
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Table(NamedTuple):
    columns: list[str]
    rows: Callable[[], Iterator[dict[str, Any]]]
    """It may be called more than once."""
    verbatim: Iterable[str] = ()
    """Columns that come from a CSV file, and go into one as they were."""


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float | dict | list):
        return json_text(value)
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def _unmarked(value: Any) -> Any:
    """The value as a plain type. A spreadsheet's number or date is one again."""
    if isinstance(value, ShownCell):
        if not isinstance(value.value, str):
            return value.value
        return datetime.datetime.fromisoformat(value.value) if "-" in value.value else str(value)
    if isinstance(value, dict):
        return {key: _unmarked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unmarked, value))
    return float(value) if isinstance(value, float) else value


def _write_csv(path: Path, table: Table, tally: Tally) -> None:
    verbatim = set(table.verbatim)

    def cell(column: str, value: Any) -> str:
        text = cell_text(value)
        if column in verbatim or not FORMULA.match(text) or NUMBER.fullmatch(text):
            return text
        tally.note("A text that a spreadsheet would run as a formula has an apostrophe put before it")
        return f"'{text}"

    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(cell(column, column) for column in table.columns)
        for row in table.rows():
            writer.writerow(cell(column, row.get(column)) for column in table.columns)


def _write_json_lines(path: Path, table: Table, tally: Tally) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json_text(row) + "\n" for row in table.rows())


def _write_workbook(path: Path, table: Table, tally: Tally) -> None:
    openpyxl = require("openpyxl", "Writing .xlsx", "xlsx")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Predictions")

    def cell(value: Any) -> Any:
        value = _unmarked(value)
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


def _groups(table: Table) -> Iterator[dict[str, list[Any]]]:
    rows = table.rows()
    while group := list(islice(rows, ROWS_PER_GROUP)):
        yield {column: [_unmarked(row.get(column)) for row in group] for column in table.columns}


def _write_parquet(path: Path, table: Table, tally: Tally) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    types, as_text = dict.fromkeys(table.columns, pa.null()), set[str]()
    for group in _groups(table):
        for column in group.keys() - as_text:
            try:
                schemas = [pa.schema({column: kind}) for kind in (types[column], pa.array(group[column]).type)]
                types[column] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError, UnicodeError):
                as_text.add(column)
    as_text |= {column for column, kind in types.items() if "struct<>" in str(kind)}  # Parquet has no empty object.
    for column in sorted(as_text):
        types[column] = pa.string()
        tally.warn(f"The column {column} has values of no one Parquet type, so all are written as text.")
    with pyarrow.parquet.ParquetWriter(path, schema := pa.schema(types)) as writer:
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
