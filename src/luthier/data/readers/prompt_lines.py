"""A file of prompts."""

from collections.abc import Iterator

from luthier.data.readers.any_file import read_rows, reader_of
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import Line, without_empty
from luthier.data.readers.text import read_text
from luthier.data.rows import Row, Tally
from luthier.recipe.schema import Data


def prompt_rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    """A file's rows, where a text file has one prompt a line."""
    if reader_of(file, settings, tally) is not read_text:
        yield from read_rows(file, settings, tally)
        return
    with file.open_text(settings.encoding, tally) as text:
        lines = (Line(f"{file.name}, line {number}", [line.rstrip("\n")]) for number, line in enumerate(text, 1))
        for line in without_empty(lines, tally):
            yield Row(line.place, {"prompt": line.cells[0]})
