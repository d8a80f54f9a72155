"""How a text table separates and quotes its cells, and whether a text is a table at all."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import NamedTuple

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from luthier.data.shapes.names import TEXTS, is_known_name, plain_name

MOST_TITLE_LINES = 3
SNIFFED_LINES = 200
QUOTED_CELL = re.compile(r'"([^"]|"")*+"')


def _records(sample: str, delimiter: str) -> list[list[str]]:
    records: list[list[str]] = []
    with suppress(csv.Error):
        records += (cells for cells in islice(csv.reader(io.StringIO(sample), delimiter=delimiter), 100) if cells)
    return records


class Dialect(NamedTuple):
    delimiter: str
    quote: str


def _quotes_to_try(sample: str, delimiter: str) -> list[str]:
    """The likelier first. Many texts begin with an apostrophe, so that needs whole cells between two."""
    edge, lines = re.escape(delimiter), sample.splitlines()
    enclosed = [re.search(rf"(^|{edge}) ?'[^']*('')?[^']*'({edge}|$)", line) is not None for line in lines]
    if not any(enclosed) or delimiter == "\t" or re.search(rf'(^|{edge}) ?"', sample, re.MULTILINE):
        return ['"']
    return ["'", '"'] if enclosed[0] and 2 * sum(enclosed) >= len(lines) else ['"', "'"]


def find_dialect(sample: str, suffix: str, delimiter: str | None = None) -> Dialect:
    """The delimiter and the quotation mark that give the most regular rows, by CleverCSV's pattern score.

    Its whole detector also judges the cells' types, and so splits long prose at the commas.
    """
    delimiters = delimiter or (",;\t|" if suffix == ".csv" else "\t,;|")
    if plain_name(sample.lstrip().partition("\n")[0]) in TEXTS:  # One column, whose texts may hold any sign.
        return Dialect(delimiters[0], '"')
    if suffix == ".tsv" and delimiter is None and all("\t" in line for line in sample.strip().splitlines()[:2]):
        return Dialect("\t", '"')
    top = "".join(sample.splitlines(keepends=True)[:SNIFFED_LINES])
    top = top if top.endswith("\n") else top.rpartition("\n")[0] or top  # The sample may end inside a row.
    top = top.encode(errors="replace").decode()  # Broken bytes fail their own rows, later.
    dialects = [Dialect(each, quote) for each in delimiters for quote in _quotes_to_try(top, each)]
    return max(dialects, key=lambda each: pattern_score(top, SimpleDialect(each.delimiter, each.quote, "")))


def spaces_follow(sample: str, delimiter: str) -> bool:
    """Whether every separator has a space after it, so that the spaces are layout and not part of the cells."""
    return delimiter != "\t" and 1 < sample.count(delimiter) == sample.count(f"{delimiter} ")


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
            has_stray_quote = any(
                '"' in cell and not QUOTED_CELL.fullmatch(cell) for cell in line.rstrip("\n").split("\t")
            )
    return has_stray_quote


def _after_titles(lines: Iterator[str]) -> Iterator[str]:
    top = list(islice(lines, MOST_TITLE_LINES + 1))
    yield from list(dropwhile(lambda line: "\t" not in line and '"' not in line, top)) or top
    yield from lines


def is_table(sample: str, columns_are_named: bool) -> bool:
    """Whether a text that was not saved as CSV is a table all the same."""
    if sample.startswith("sep="):
        return True
    delimiter = find_dialect(sample, ".txt").delimiter
    records = [cells for cells in _records(sample, delimiter) if "".join(cells).strip()]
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
