"""A slice of a split, such as `train[:20%]`, counted as `datasets` counts it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Row, Tally
from luthier.recipe.schema import Source

ReadRows = Callable[[DataFile, Tally], Iterator[Row]]


def _row_number(bound: str, total: int) -> int:
    number = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(0, total + number) if bound.startswith("-") and number else number


def sliced(source: Source, files: Sequence[DataFile], read: ReadRows, tally: Tally) -> Iterator[Iterator[Row]]:
    """For each file in turn, its rows that lie in the source's slice."""
    if source.split_bounds is None:
        yield from (read(file, tally) for file in files)
        return
    first, last = source.split_bounds
    needs_total = any(bound and not bound.isdecimal() for bound in (first, last))
    total = sum(1 for file in files for _ in read(file, Tally())) if needs_total else 0
    start, stop = _row_number(first or "0", total), _row_number(last, total) if last else None
    tally.warn(f"{source.split} reads from row {start + 1:,} to {'the end' if stop is None else f'row {stop:,}'}.")
    numbers = count()

    def within(rows: Iterator[Row]) -> Iterator[Row]:
        for row, number in zip(rows, numbers, strict=False):
            if stop is not None and number >= stop:
                return
            if number >= start:
                yield row

    yield from (within(read(file, tally)) for file in files)
