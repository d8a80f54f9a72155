"""Excel workbooks. A cell is read as the sheet shows it."""

import datetime
from collections.abc import Iterator
from itertools import islice
from typing import Any

from luthier.data.readers import cell_formats
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import LINES_SEARCHED_FOR_HEADER, Line, table_rows
from luthier.data.rows import ErrorCell, Row, ShownCell, Tally
from luthier.data.shapes.names import is_known_name, named_columns, plain_name
from luthier.errors import InputError, did_you_mean, require
from luthier.recipe.schema import Data


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ErrorCell(value)
    code = cell.number_format
    if isinstance(value, bool):
        return ShownCell(str(value).upper(), str(value).upper(), value, code)
    if isinstance(value, datetime.datetime | datetime.time):
        return ShownCell(cell_formats.show_date(value, code), cell_formats.iso_date(value), value, code)
    if isinstance(value, datetime.timedelta):
        return ShownCell(cell_formats.show_duration(value, code), value.total_seconds(), value, code)
    if isinstance(value, int | float):
        return ShownCell(cell_formats.show_number(value, code), value, value, code)
    return str(value).replace("_x000D_\n", "\n").replace("\r\n", "\n")


def _lines(values: Any, formulas: Any, name: str) -> Iterator[Line]:
    formulas.reset_dimensions()
    for number, (cells, sources) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        problem = ""
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                problem = f"the formula in {source.coordinate} has no result. Recalculate and save the workbook"
        yield Line(f"{name}, row {number}", [_cell_text(cell) for cell in cells], problem)


def _top_rows(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    rows = ([str(value) for value in row if value is not None and str(value).strip()] for row in sheet.values)
    return list(islice(filter(None, rows), LINES_SEARCHED_FOR_HEADER))


def _likeness_to_data(top: list[list[str]], settings: Data) -> int:
    """A score that is higher for a sheet of rows than for one of notes about them."""
    cells = [cell for row in top[:-1] for cell in row]
    named = {plain_name(name) for name in named_columns(settings)}
    if named and named <= set(map(plain_name, cells)):
        return 3
    headers = (row for at, row in enumerate(top[:-1]) if sum(map(is_known_name, row)) >= (1 if at == 0 else 2))
    if any(headers):
        return 2
    return int(sum(len(row) > 1 for row in top) > 1)


def _choose_sheet(workbook: Any, file: DataFile, settings: Data, tally: Tally) -> str | None:
    tops = {sheet.title: top for sheet in workbook.worksheets if (top := _top_rows(sheet))}
    if file.sheet is not None:
        if file.sheet not in tops:
            hint = did_you_mean(file.sheet, tops)
            raise InputError(file.name, f"has no sheet {file.sheet!r}.{hint} Found: {', '.join(tops)}.")
        return file.sheet
    chosen = max(tops, key=lambda name: _likeness_to_data(tops[name], settings), default=None)
    if others := [name for name in tops if name != chosen]:
        tally.warn(f"{file.name}: only the sheet {chosen} is read, not {', '.join(others)}. Pick with --subset.")
    return chosen


def read_workbook(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    openpyxl = require("openpyxl", f"Reading {file.name}", "xlsx")
    file.require_unlocked()
    with file.open_bytes() as first, file.open_bytes() as second:
        values = openpyxl.load_workbook(first, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(second, read_only=True)
        if sheet := _choose_sheet(values, file, settings, tally):
            lines = _lines(values[sheet], formulas[sheet], f"{file.name}, sheet {sheet}")
            yield from table_rows(lines, file.name, settings, tally, ragged=True)
