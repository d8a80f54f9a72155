"""Lines of cells to rows: find the header, and refuse lines that do not fit it."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from statistics import median
from typing import NamedTuple

from luthier.data.rows import Row, Tally
from luthier.data.shapes.names import TEXTS, is_known_name, named_columns, plain_name
from luthier.data.shapes.values import PHRASE_WORDS, SENTENCE_WORDS, is_a_phrase, word_count
from luthier.errors import InputError
from luthier.recipe.schema import Data

LINES_SEARCHED_FOR_HEADER = 20
LINES_COMPARED_WITH_HEADER = 200
ROWS_TO_COMPARE = 8
QUOTING_ADVICE = (
    ". Put quotes around a cell that holds the separator or a line break. "
    "If the separator or the quotation mark was misjudged, set data.delimiter or data.quote"
)
NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class Line(NamedTuple):
    place: str
    cells: list[str]
    problem: str = ""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _first_line_of_table(top: list[Line]) -> int:
    """Where the table begins, below any titles. They fill one cell, as does a one-column header."""
    if plain_name("".join(top[0].cells)) in TEXTS:
        return 0
    wide = [index for index, line in enumerate(top) if line.filled > 1]
    if not wide or 2 * len(wide) < len(top) - wide[0]:
        return 0
    # A header such as ",text" has an unnamed index column, and is no title.
    if len(top[0].cells) > 1 and not top[0].cells[0].strip() and top[0].cells[-1].strip():
        return 0
    return wide[0]


def _is_like_its_column(cell: str, below: list[str]) -> bool:
    if not cell or not below:
        return False
    both_numbers = all(NUMBER.fullmatch(each) for each in (cell, *below))
    return cell in below or both_numbers or (is_a_phrase(cell) and median(map(word_count, below)) >= PHRASE_WORDS)


def _is_unlike_its_column(cell: str, below: list[str]) -> bool:
    """Whether the cell stands out as a name does: over dates or ids, or short over sentences."""
    if not cell or len(below) < ROWS_TO_COMPARE:
        return False
    lacks_digits = not re.search(r"\d", cell) and all(re.search(r"\d", each) and word_count(each) < 2 for each in below)
    return lacks_digits or (word_count(cell) == 1 and min(map(word_count, below)) >= SENTENCE_WORDS)


def is_header(first: list[str], rest: list[list[str]], settings: Data) -> bool:
    """Whether a table's first line names its columns."""
    if settings.header is not None:
        return settings.header
    first = [cell.strip() for cell in first]
    named = {plain_name(name) for name in named_columns(settings)}
    by_number = bool(named) and all(name.isdecimal() for name in named)
    counts_from_zero = len(first) > 1 and first == [str(number) for number in range(len(first))]  # As pandas writes.
    if counts_from_zero or (not by_number and named & set(map(plain_name, first))):
        return True
    stripped = [[cell.strip() for cell in cells] for cells in rest]
    rows = [cells for cells in stripped if cells != first]
    columns = [[cells[at] for cells in rows if at < len(cells) and cells[at]] for at in range(len(first))]
    alike = [_is_like_its_column(cell, below) for cell, below in zip(first, columns, strict=True)]
    if any(is_known_name(cell) and not same for cell, same in zip(first, alike, strict=True)):
        return True
    if not by_number and any(map(_is_unlike_its_column, first, columns)):
        return True
    if any(alike):
        return False
    # Whoever numbers the columns has no names for them, unless the line is plainly not a row.
    words = ((word_count(cell), list(map(word_count, below))) for cell, below in zip(first, columns, strict=True))
    return not by_number or any(own == 1 and min(below, default=0) > 2 for own, below in words)


def _column_names(line: Line) -> list[str]:
    titles = [cell.strip().lstrip("\ufeff") for cell in line.cells]
    while not titles[-1]:
        titles.pop()
    names = [title or f"column {index}" for index, title in enumerate(titles, 1)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(line.place, f"two columns are called {twice!r}.", "Rename one of them.")
    return names


def without_empty(lines: Iterator[Line], tally: Tally) -> Iterator[Line]:
    """The lines that hold something. Empty ones are counted, except at the end."""
    passed = 0
    for line in lines:
        if line.filled or line.problem:
            tally.empty_lines += passed
            passed = 0
            yield line
        else:
            passed += 1


def table_rows(
    lines: Iterator[Line], name: str, settings: Data, tally: Tally, *, delimiter: str | None = None
) -> Iterator[Row]:
    """Rows by column name. The columns of a table without a header are called 1, 2 and so on.

    Lines that no `delimiter` has split are a sheet's, which end with their last filled cell.
    """
    ragged = delimiter is None
    lines = without_empty(lines, tally)
    top = list(islice(lines, LINES_COMPARED_WITH_HEADER))
    if not top:
        return
    start = _first_line_of_table(top[:LINES_SEARCHED_FOR_HEADER])
    if broken := next((line for line in top[: start + 1] if line.problem), None):
        raise InputError(broken.place, f"{broken.problem}.")
    first, rest = top[start], top[start + 1 :]
    has_header = is_header(first.cells, [line.cells for line in rest], settings)
    if start:
        role = "is the header" if has_header else "begins the table"
        tally.warn(f"{first.place} {role}; the title above it, {''.join(top[0].cells)!r:.60}, is skipped.")
    if has_header:
        header = _column_names(first)
    else:
        width = max(len(line.cells) for line in top) if ragged else len(first.cells)
        header, rest = [str(number) for number in range(1, width + 1)], top[start:]
        if settings.header is None:
            tally.warn(f"{name} has no header, so its first line is a row. If it is one: --set data.header=true")
    for place, cells, problem in chain(rest, lines):
        cells = cells + [""] * (len(header) - len(cells)) if ragged else cells
        if not problem and (len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :])):
            expected = f"the header has {len(header)}: {', '.join(header[:12])}"
            problem = f"has {len(cells)} cells, but {expected if has_header else f'the first row has {len(header)}'}"
            problem += "" if ragged else QUOTING_ADVICE
            if surplus := cells[len(header) :]:  # `predict` copies the row, and must lose none of it.
                cells[len(header) - 1] = (delimiter or " ").join([cells[len(header) - 1], *surplus])
        if has_header and cells[: len(header)] == first.cells[: len(header)] and len(header) > 1:
            tally.warn(f"{name} repeats its header further down; those lines are skipped.")
            continue
        yield Row(place, dict(zip(header, cells, strict=False)), problem)
