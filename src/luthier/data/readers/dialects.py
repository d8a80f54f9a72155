"""How a text table separates and quotes its cells, and whether a text is a table at all."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice

from luthier.data.shapes.names import TEXTS, is_known_name, plain_name

MOST_TITLE_LINES = 3
QUOTED_CELL = re.compile(r'"([^"]|"")*+"')


def _records(sample: str, delimiter: str) -> list[list[str]]:
    records: list[list[str]] = []
    with suppress(csv.Error):
        records += (cells for cells in islice(csv.reader(io.StringIO(sample), delimiter=delimiter), 100) if cells)
    return records


def _regularity(sample: str, delimiter: str) -> tuple[bool, int]:
    """Whether the delimiter splits a header as it splits most lines, and how many lines agree."""
    widths = [len(cells) for cells in _records(sample, delimiter)]
    split = Counter(width for width in widths if width > 1)
    if not split:
        return False, 0
    width, agreeing = split.most_common(1)[0]
    return widths[0] == width and (agreeing > 1 or len(widths) == 1), agreeing


def find_delimiter(sample: str, suffix: str) -> str:
    candidates = ",;\t|" if suffix == ".csv" else "\t,;|"
    first_line = sample.lstrip().partition("\n")[0]
    if plain_name(first_line) in TEXTS:
        return candidates[0]
    return max(candidates, key=lambda delimiter: _regularity(sample, delimiter))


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
    delimiter = find_delimiter(sample, ".txt")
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
