"""Lines of cells to rows: find the header, and refuse lines that do not fit it."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from luthier.data.rows import Row, Tally
from luthier.data.shapes.columns import TEXTS
from luthier.data.shapes.shape import plain_name
from luthier.errors import InputError

LINES_SEARCHED_FOR_HEADER = 20


class Line(NamedTuple):
    place: str
    cells: list[str]
    problem: str = ""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _header_index(top: list[Line]) -> int:
    """Titles above a table fill one cell. So does the header of a table with one column."""
    if plain_name("".join(top[0].cells)) in TEXTS:
        return 0
    wide = [index for index, line in enumerate(top) if line.filled > 1]
    if not wide or 2 * len(wide) < len(top) - wide[0]:
        return 0
    # A header such as ",text" has an unnamed index column, and is no title.
    if len(top[0].cells) > 1 and not top[0].cells[0].strip() and top[0].cells[-1].strip():
        return 0
    return wide[0]


def table_rows(lines: Iterator[Line], name: str, tally: Tally, *, ragged: bool = False) -> Iterator[Row]:
    lines = (line for line in lines if line.filled or line.problem)
    top = list(islice(lines, LINES_SEARCHED_FOR_HEADER))
    if not top:
        return
    start = _header_index(top)
    if broken := next((line for line in top[: start + 1] if line.problem), None):
        raise InputError(f"{broken.place}: {broken.problem}.")
    if start:
        tally.warn(f"{top[start].place} is the header; the title above it, {''.join(top[0].cells)!r:.60}, is skipped.")
    titles = [cell.strip().lstrip("\ufeff") for cell in top[start].cells]
    while not titles[-1]:
        titles.pop()
    header = [title or f"column {index}" for index, title in enumerate(titles, 1)]
    if len(set(header)) < len(header):
        twice = next(title for title in header if header.count(title) > 1)
        raise InputError(f"{top[start].place}: two columns are called {twice!r}. Rename one of them.")
    for place, cells, problem in chain(top[start + 1 :], lines):
        cells = cells + [""] * (len(header) - len(cells)) if ragged else cells
        if not problem and (len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :])):
            problem = f"has {len(cells)} cells, but the header has {len(header)}: {', '.join(header[:12])}"
            problem += "" if ragged else ". Put quotes around a cell that holds the separator or a line break"
        if cells[: len(header)] == top[start].cells[: len(header)] and len(header) > 1:
            tally.warn(f"{name} repeats its header further down; those lines are skipped.")
        else:
            yield Row(place, dict(zip(header, cells, strict=False)), problem)
