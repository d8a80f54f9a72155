"""CSV and TSV. Cells stay text: 007 is not 7, and NA is not missing."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import IO, Any, NamedTuple

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import Line, table_rows
from luthier.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, Tally
from luthier.data.shapes.names import TEXTS, is_known_name, plain_name
from luthier.errors import InputError
from luthier.recipe.schema import Data

MOST_TITLE_LINES = 3
SNIFFED_LINES = 200
QUOTED_CELL = re.compile(r'"([^"]|"")*+"')


def _quotes_to_try(sample: str, delimiter: str) -> list[str]:
    """The likelier first. Many texts begin with an apostrophe, so that needs whole cells between two."""
    edge, lines = re.escape(delimiter), sample.splitlines()
    enclosed = [re.search(rf"(^|{edge}) ?'[^']*('')?[^']*'({edge}|$)", line) is not None for line in lines]
    if not any(enclosed) or delimiter == "\t" or re.search(rf'(^|{edge}) ?"', sample, re.MULTILINE):
        return ['"']
    return ["'", '"'] if enclosed[0] and 2 * sum(enclosed) >= len(lines) else ['"', "'"]


def find_dialect(sample: str, suffix: str, delimiter: str | None = None) -> SimpleDialect:
    """The delimiter and the quotation mark that give the most regular rows, by CleverCSV's pattern score.

    Its whole detector also judges the cells' types, and so splits long prose at the commas.
    """
    delimiters = delimiter or (",;\t|" if suffix == ".csv" else "\t,;|")
    if plain_name(sample.lstrip().partition("\n")[0]) in TEXTS:  # One column, whose texts may hold any sign.
        return SimpleDialect(delimiters[0], '"', "")
    if suffix == ".tsv" and delimiter is None and all("\t" in line for line in sample.strip().splitlines()[:2]):
        return SimpleDialect("\t", '"', "")
    top = "".join(sample.splitlines(keepends=True)[:SNIFFED_LINES])
    top = top if top.endswith("\n") else top.rpartition("\n")[0] or top  # The sample may end inside a row.
    top = top.encode(errors="replace").decode()  # Broken bytes fail their own rows, later.
    dialects = [SimpleDialect(each, quote, "") for each in delimiters for quote in _quotes_to_try(top, each)]
    return max(dialects, key=lambda each: pattern_score(top, each))


def tabs_are_unquoted(lines: Iterable[str]) -> bool:
    """Whether a tab-separated file was written without quoting, so that its quotation marks are text.

    It was if every line is a whole row, and some quotation mark is not where quoting would put it.
    """
    tabs, has_stray_quote = None, False
    for line in _after_titles(line for line in lines if line.strip()):
        tabs = line.count("\t") if tabs is None else tabs
        if line.count("\t") != tabs:
            return False
        if not has_stray_quote and '"' in line:
            cells = line.rstrip("\n").split("\t")
            has_stray_quote = any('"' in cell and not QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_stray_quote


def _after_titles(lines: Iterator[str]) -> Iterator[str]:
    top = list(islice(lines, MOST_TITLE_LINES + 1))
    yield from list(dropwhile(lambda line: "\t" not in line and '"' not in line, top)) or top
    yield from lines


def is_table(sample: str, columns_are_named: bool) -> bool:
    """Whether a text that was not saved as CSV is a table all the same."""
    if sample.startswith("sep="):
        return True
    delimiter = str(find_dialect(sample, ".txt").delimiter)
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter)
    records: list[list[str]] = []
    with suppress(csv.Error):
        records += (cells for cells in islice(reader, 100) if "".join(cells).strip())
    titles = next((at for at, cells in enumerate(records[: MOST_TITLE_LINES + 1]) if len(cells) > 1), None)
    if titles is None or len(records) < titles + 2:
        return False
    header, *rows = records[titles:]
    fitting = sum(len(cells) == len(header) for cells in rows) / len(rows)
    named = sum(map(is_known_name, header))
    if named >= 2 or columns_are_named:
        return fitting >= 0.5
    if delimiter == "\t":  # Prose and code have tabs too, but to indent.
        return fitting >= 0.9 and sum(bool(cells[0].strip()) for cells in rows) >= 0.9 * len(rows) and bool(header[0])
    # Prose has commas too, but with a space after them, and between more than names.
    return fitting >= 0.9 and all(re.fullmatch(r"\w+( \w+){0,2}", cell) for cell in header)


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


def _delimiter_and_quote(sample: str, suffix: str, settings: Data) -> tuple[str, str]:
    declared = DECLARATION.match(sample)
    found = find_dialect(DECLARATION.sub("", sample), suffix, settings.delimiter or (declared[1] if declared else None))
    return str(found.delimiter), settings.quote or str(found.quotechar)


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
        delimiter, _ = _delimiter_and_quote(sample, file.suffix, settings)
        has_commas = delimiter == ";" and re.search(r"(^|;)-?\d+,\d+(;|$)", sample, re.MULTILINE) is not None
        return TextForm(text.encoding, delimiter, line_end, DECLARATION.match(sample) is not None, has_commas)


def read_delimited(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with file.open_text(settings.encoding, tally) as text:
        sample = text.read(SAMPLE_CHARACTERS)
        (delimiter, quote), declared = _delimiter_and_quote(sample, file.suffix, settings), DECLARATION.match(sample)
        text.seek(0)
        # Of a file that may never be read to its end, later quotation marks are reported instead.
        most = LINES_READ_AHEAD if settings.stream or settings.limit else None
        lines = (line for line in islice(_physical_lines(text, file.name, 0), most) if not line.startswith("sep="))
        if delimiter == "\t" and not settings.quote and tabs_are_unquoted(lines):
            quote = "none"
        text.seek(0)
        if declared:
            text.readline()
        # If every separator has a space after it, the spaces are layout and not part of the cells.
        spaces_follow = delimiter != "\t" and 1 < sample.count(delimiter) == sample.count(f"{delimiter} ")
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaces_follow}
        dialect |= {"quoting": csv.QUOTE_NONE} if quote == "none" else {"quotechar": quote}
        if quote == "'" and not settings.quote:
            tally.warn(f"{file.name} has its cells in single quotes. If those are text: --set 'data.quote=\"'")
        cells = _lines(text, file.name, dialect, int(bool(declared)), tally, doubts_quotes=not settings.quote)
        yield from table_rows(cells, file.name, settings, tally, delimiter=dialect["delimiter"])
