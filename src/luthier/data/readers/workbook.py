"""Excel workbooks. A cell is read as the sheet shows it."""

import datetime
import re
from collections.abc import Iterator
from typing import Any

from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import Line, table_rows
from luthier.data.rows import Row, Tally
from luthier.errors import InputError, did_you_mean, require
from luthier.recipe.schema import Data


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, datetime.datetime):
        return value.date().isoformat() if value.time() == datetime.time() else value.isoformat(" ")
    if isinstance(value, int | float):
        if shown := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
            digits, decimals, number = len(shown[1]), len(shown[2] or ""), value * (100 if shown[3] else 1)
            if abs(round(number, decimals) - number) < 1e-9:
                return f"{number:0{digits + decimals + bool(decimals)}.{decimals}f}{shown[3]}"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return str(value).replace("_x000D_\n", "\n").replace("\r\n", "\n")


def _lines(values: Any, formulas: Any, name: str) -> Iterator[Line]:
    values.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    formulas.reset_dimensions()
    for number, (cells, sources) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        problem = ""
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and (cell.data_type == "e" or (cell.value is None and cell.data_type == "n")):
                problem = f"the formula in {source.coordinate} has no result. Recalculate and save the workbook"
        yield Line(f"{name}, row {number}", [_cell_text(cell) for cell in cells], problem)


def read_workbook(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    openpyxl = require("openpyxl", f"Reading {file.name}", "xlsx")
    with file.open_bytes() as first, file.open_bytes() as second:
        values = openpyxl.load_workbook(first, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(second, read_only=True)
        names = [sheet.title for sheet in values.worksheets if any(any(row) for row in sheet.values)]
        if file.sheet is not None and file.sheet not in names:
            hint = did_you_mean(file.sheet, names)
            raise InputError(f"{file.name}: has no sheet {file.sheet!r}.{hint} Found: {', '.join(names)}.")
        if file.sheet is None and len(names) > 1:
            tally.warn(
                f"{file.name}: only the sheet {names[0]} is read, not {', '.join(names[1:])}. Pick with --subset."
            )
        for sheet in [file.sheet] if file.sheet else names[:1]:
            lines = _lines(values[sheet], formulas[sheet], f"{file.name}, sheet {sheet}")
            yield from table_rows(lines, file.name, tally, ragged=True)
