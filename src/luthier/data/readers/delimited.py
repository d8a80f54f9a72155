"""CSV and TSV. Cells stay text: 007 is not 7, and NA is not missing."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from luthier.data.readers.data_file import DataFile
from luthier.data.readers.dialects import Dialect, find_dialect, spaces_follow, tabs_are_unquoted
from luthier.data.readers.tables import Line, table_rows
from luthier.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, Tally
from luthier.errors import InputError
from luthier.recipe.schema import Data

SAMPLE_CHARACTERS = 200_000
LINES_READ_AHEAD = 20_000
LINES_REMEMBERED = 1_000
DECLARATION = re.compile(r"\Asep=(.)\n")
"""Excel's way to name the delimiter."""
OPEN_QUOTE = (
    'has a quotation mark that is not closed where its cell ends. Inside quotes, write " as "". '
    "If the file has no quoting, set data.quote=none"
)


def _physical_lines(text: IO[str], name: str, skipped: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), skipped + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number}", f"{TOO_LARGE}.", "Split it.")
        yield line


def _swallows_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether each line of a record would be a whole row, were two stray quotation marks not read as a pair."""
    filled = [line for line in lines if line.strip()]
    enough = len(filled) > (1 if delimiter == "\t" else 2)
    return enough and len(cells) > 1 and all(line.count(delimiter) == len(cells) - 1 for line in filled)


def _holds_labels(lines: list[str], delimiter: str, seen: set[tuple[int, str]]) -> bool:
    """Whether every line has a cell that an earlier row has in that column. The lines of one long text do not."""
    rows = [line.rstrip("\n").split(delimiter) for line in lines[:-1] if line.strip()]
    return all(not seen.isdisjoint(enumerate(cells)) for cells in rows)


def _lines(
    text: IO[str], name: str, dialect: dict[str, Any], skipped: int, tally: Tally, *, doubts_quotes: bool
) -> Iterator[Line]:
    record: list[str] = []
    seen: set[tuple[int, str]] = set()

    def recorded() -> Iterator[str]:
        for line in _physical_lines(text, name, skipped):
            record.append(line)
            yield line

    reader, doubted = csv.reader(recorded(), **dialect, strict=True), False
    while True:
        record.clear()
        place = f"{name}, line {reader.line_num + 1 + skipped}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = TOO_LARGE if "field limit" in str(error) else OPEN_QUOTE
            if len(record) > 1:  # Skipping would take every swallowed line with it.
                raise InputError(place, f"{cause}.") from None
            yield Line(place, [], cause)
            continue
        if len(record) > 1 and doubts_quotes and _swallows_rows(record, cells, dialect["delimiter"]):
            cause = f"quotation marks join {len(record):,} lines into one row, though each looks like a row."
            fix = 'If they are rows, put quotes around the cells that hold a ", and write it there as "".'
            if _holds_labels(record, dialect["delimiter"], seen):
                raise InputError(place, cause, f"{fix} If they are one row: --set 'data.quote=\"'")
            if not doubted:
                tally.warn(f"{place}: {cause} {fix}")
            doubted = True
        if reader.line_num <= LINES_REMEMBERED:
            seen.update((number, cell) for number, cell in enumerate(cells) if cell.strip())
        yield Line(place, cells)


def _dialect_of(sample: str, suffix: str, settings: Data) -> Dialect:
    declared = DECLARATION.match(sample)
    found = find_dialect(DECLARATION.sub("", sample), suffix, settings.delimiter or (declared[1] if declared else None))
    return found._replace(quote=settings.quote or found.quote)


class TextForm(NamedTuple):
    """How a table was saved, so that another can be saved alike."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    line_end: str = "\r\n"
    declares_delimiter: bool = False
    has_decimal_commas: bool = False


def form_of(file: DataFile, settings: Data) -> TextForm:
    with file.open_text(settings.encoding, Tally()) as text:
        sample = text.read(SAMPLE_CHARACTERS)
        line_end = "\n" if text.newlines == "\n" else "\r\n"
        delimiter = _dialect_of(sample, file.suffix, settings).delimiter
        has_commas = delimiter == ";" and re.search(r"(^|;)-?\d+,\d+(;|$)", sample, re.MULTILINE) is not None
        return TextForm(text.encoding, delimiter, line_end, DECLARATION.match(sample) is not None, has_commas)


def read_delimited(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with file.open_text(settings.encoding, tally) as text:
        sample = text.read(SAMPLE_CHARACTERS)
        (delimiter, quote), declared = _dialect_of(sample, file.suffix, settings), DECLARATION.match(sample)
        text.seek(0)
        # Of a file that may never be read to its end, later quotation marks are reported instead.
        lines: Iterator[str] = islice(
            _physical_lines(text, file.name, 0), LINES_READ_AHEAD if settings.stream or settings.limit else None
        )
        lines = (line for line in lines if not line.startswith("sep="))
        if delimiter == "\t" and not settings.quote and tabs_are_unquoted(lines):
            quote = "none"
        text.seek(0)
        if declared:
            text.readline()
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaces_follow(sample, delimiter)}
        dialect |= {"quoting": csv.QUOTE_NONE} if quote == "none" else {"quotechar": quote}
        if quote == "'" and not settings.quote:
            tally.warn(f"{file.name} has its cells in single quotes. If those are text: --set 'data.quote=\"'")
        cells = _lines(text, file.name, dialect, int(bool(declared)), tally, doubts_quotes=not settings.quote)
        yield from table_rows(cells, file.name, settings, tally)
