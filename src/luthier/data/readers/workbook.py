"""Excel workbooks. A cell is read as the sheet shows it."""

import calendar
import datetime
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from itertools import islice, pairwise
from typing import Any

from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import LINES_SEARCHED_FOR_HEADER, Line, table_rows
from luthier.data.rows import ErrorCell, Row, ShownCell, Tally
from luthier.data.shapes.names import is_known_name, named_columns, plain_name
from luthier.errors import InputError, did_you_mean, require
from luthier.recipe.schema import Data

TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|general|am/pm|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
DIGITS = ("0", "#", "?")
FOLLOWS_THE_READER = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(F[48]00|x-sys)|yyyy\\?-mm\\?-dd", re.IGNORECASE)
"""Dates that are shown in each computer's own way, or in ISO's."""


def _literal(token: str) -> str:
    if token[0] == "[":  # A colour, a locale, or a currency as in [$€-407].
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    if token[0] in "_*" and len(token) == 2:  # Padding.
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, then any for negative ones and for zero."""
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _fixed_point(value: Decimal, tokens: list[str]) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], [token for token in tokens[point:] if token in DIGITS]
    rounded = value.quantize(Decimal(1).scaleb(-len(after)), ROUND_HALF_UP, Context(prec=400))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").rjust(before.count("0"), "0")
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    elif any(token not in DIGITS for token in before):  # Text between the digits, as in 000-0000.
        digits = list(whole)
        pieces = [
            ("".join(digits.pop() for _ in digits[-1:]) if token in DIGITS else _literal(token))
            for token in reversed(before)
        ]
        whole = "".join([*digits, *reversed(pieces)])
    return whole + ("." + decimals if point < len(tokens) else "")


def _fraction(value: Decimal, pattern: str) -> str:
    numerator, _, denominator = pattern.partition("/")
    exact = Fraction(value).limit_denominator(10 ** len(denominator) - 1)
    whole, rest = divmod(exact, 1) if " " in numerator else (0, exact)
    return " ".join(str(part) for part in (whole, rest) if part) or "0"


def _digits(value: Decimal, tokens: list[str]) -> str:
    if exponent := next((token for token in tokens if token.upper() in ("E+", "E-")), None):
        at, power = tokens.index(exponent), value.adjusted() if value else 0
        sign = "-" if power < 0 else exponent[1].strip("-")
        mantissa = _fixed_point(value.scaleb(-power), tokens[:at])
        return f"{mantissa}{exponent[0]}{sign}{abs(power):0{len(tokens) - at - 1}}"
    return _fraction(value, "".join(tokens)) if "/" in tokens and "?" in tokens else _fixed_point(value, tokens)


def show_number(value: float, code: str) -> str:
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)
    if re.search(r"\[[<>=]|/[1-9]", code):  # Conditions and fixed denominators are rare. The value is still right.
        return plain
    sections = _sections(code)
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens, sign = sections[index], "-" if value < 0 and index == 0 else ""
    places = [at for at, token in enumerate(tokens) if token in DIGITS]
    if not places:
        shown = (plain.lstrip("-") if token.lower() in ("general", "@") else _literal(token) for token in tokens)
        return sign + "".join(shown).strip() or plain
    start, end = places[0] - (tokens[places[0] - 1 : places[0]] == ["."]), places[-1] + 1
    number = Decimal(plain.lstrip("-")) * 100 ** tokens.count("%")
    while tokens[end : end + 1] == [","]:  # Each comma after the digits stands for a thousand.
        number, tokens = number / 1000, tokens[:end] + tokens[end + 1 :]
    before, after = ("".join(map(_literal, part)) for part in (tokens[:start], tokens[end:]))
    return (sign + before + _digits(number, tokens[start:end]) + after).strip()


def _date_part(value: datetime.datetime, token: str, is_minutes: bool, twelve_hours: bool) -> str:
    letter, size = token[0].lower(), len(token)
    if token.lower() == "am/pm":
        return "AM" if value.hour < 12 else "PM"
    if letter == "y":
        return str(value.year) if size > 2 else f"{value.year % 100:02}"
    if letter in "md" and size > 2:
        name = calendar.month_name[value.month] if letter == "m" else calendar.day_name[value.weekday()]
        return {3: name[:3], 5: name[0]}.get(size, name)
    hour = (value.hour % 12 or 12) if twelve_hours else value.hour
    numbers = {"m": value.minute if is_minutes else value.month, "d": value.day, "h": hour, "s": value.second}
    return f"{numbers[letter]:0{size}}" if letter in numbers else _literal(token)


def iso_date(value: datetime.datetime | datetime.time) -> str:
    if isinstance(value, datetime.time):
        return value.isoformat()
    return value.date().isoformat() if value.time() == datetime.time() else value.isoformat(" ")


def show_date(value: datetime.datetime | datetime.time, code: str) -> str:
    if FOLLOWS_THE_READER.match(code) or "0" in _sections(code)[0] or code == "General":
        return iso_date(value)
    moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(datetime.date.min, value)
    tokens = _sections(code)[0]
    places = [at for at, token in enumerate(tokens) if token[0].lower() in "ymdhs"]
    # An m means minutes after hours or before seconds, and otherwise the month.
    minutes = {at for before, at in pairwise(places) if tokens[before][0].lower() == "h"}
    minutes |= {at for at, after in pairwise(places) if tokens[after][0].lower() == "s"}
    twelve_hours = "am/pm" in code.lower()
    return "".join(_date_part(moment, token, at in minutes, twelve_hours) for at, token in enumerate(tokens)).strip()


def show_duration(value: datetime.timedelta, code: str) -> str:
    minutes, seconds = divmod(round(value.total_seconds()), 60)
    if "h" not in code.lower():
        return f"{minutes}:{seconds:02}"
    return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in code.lower() else "")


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
        return ShownCell(show_date(value, code), iso_date(value), value, code)
    if isinstance(value, datetime.timedelta):
        return ShownCell(show_duration(value, code), value.total_seconds(), value, code)
    if isinstance(value, int | float):
        return ShownCell(show_number(value, code), value, value, code)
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
            yield from table_rows(lines, file.name, settings, tally)
