"""CSV and TSV. Cells stay text: 007 is not 7, and NA is not missing."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import Line, table_rows
from luthier.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, Tally
from luthier.data.shapes.columns import TEXTS
from luthier.data.shapes.shape import plain_name
from luthier.errors import InputError
from luthier.recipe.schema import Data

SAMPLE_CHARACTERS = 200_000


def _regularity(sample: str, delimiter: str) -> tuple[bool, int]:
    """Whether the delimiter splits a header as it splits most lines, and how many lines agree."""
    widths: list[int] = []
    with suppress(csv.Error):
        widths += (len(cells) for cells in islice(csv.reader(io.StringIO(sample), delimiter=delimiter), 100) if cells)
    split = Counter(width for width in widths if width > 1)
    if not split:
        return False, 0
    width, agreeing = split.most_common(1)[0]
    return widths[0] == width and (agreeing > 1 or len(widths) == 1), agreeing


def _delimiter(sample: str, suffix: str) -> str:
    candidates = "\t,;|" if suffix == ".tsv" else ",;\t|"
    first_line = sample.lstrip().partition("\n")[0]
    if plain_name(first_line) in TEXTS:
        return candidates[0]
    return max(candidates, key=lambda delimiter: _regularity(sample, delimiter))


def _quotes_are_literal(sample: str) -> bool:
    """Many TSV files are written without any quoting, so a cell may begin with a quotation mark."""
    lines = [line for line in sample.split("\n")[:-1] if line.strip()]
    cells = [cell for line in lines for cell in line.split("\t") if '"' in cell]
    every_line_is_a_row = len({line.count("\t") for line in lines}) == 1
    return every_line_is_a_row and any(not re.fullmatch(r'"([^"]|"")*"', cell) for cell in cells)


def _spaces_follow(sample: str, delimiter: str) -> bool:
    """Every separator has a space after it, so the spaces are layout and not part of the cells."""
    return delimiter != "\t" and 1 < sample.count(delimiter) == sample.count(f"{delimiter} ")


def _lines(text: IO[str], name: str, dialect: dict[str, Any], skipped: int) -> Iterator[Line]:
    def bounded() -> Iterator[str]:
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{name}, line {reader.line_num + skipped + 1}: {TOO_LARGE}. Split it.")
            yield line

    reader = csv.reader(bounded(), **dialect, strict=True)
    while True:
        first = reader.line_num + 1
        place = f"{name}, line {first + skipped}"
        try:
            yield Line(place, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            cause = 'has a quotation mark that is not closed where its cell ends. Inside quotes, write " as ""'
            cause = TOO_LARGE if "field limit" in str(error) else cause
            if reader.line_num > first:  # Skipping would take every swallowed line with it.
                raise InputError(f"{place}: {cause}.") from None
            yield Line(place, [], cause)


def read_delimited(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with file.open_text(settings.encoding, tally) as text:
        sample = text.read(SAMPLE_CHARACTERS)
        text.seek(0)
        if declared := re.match(r"sep=(.)\n", sample):
            text.readline()
        delimiter = declared[1] if declared else _delimiter(sample, file.suffix)
        literal = delimiter == "\t" and _quotes_are_literal(sample)
        dialect = {"delimiter": delimiter, "quoting": csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL}
        dialect["skipinitialspace"] = _spaces_follow(sample, delimiter)
        yield from table_rows(_lines(text, file.name, dialect, int(bool(declared))), file.name, tally)
