"""The columns that a recipe's first file offers."""

from itertools import islice

from luthier.data.corpus.parsing import EVIDENCE_ROWS
from luthier.data.corpus.preparing import with_sources
from luthier.data.readers.any_file import read_rows, reader_of
from luthier.data.readers.text import read_text
from luthier.data.rows import Tally
from luthier.data.shapes.paths import with_objects_opened
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.schema import Data


def column_names(data: Data) -> list[str]:
    """The first file's columns. There are none for plain text, or for a file that cannot be read."""
    settings = with_sources(data, data.sources, data.split)
    try:
        files = [file for source in settings.sources[:1] for file in find_files(source, Tally(), stream=data.stream)]
        if not files or reader_of(files[0], settings, Tally()) is read_text:
            return []
        rows = islice(read_rows(files[0], settings, Tally()), EVIDENCE_ROWS)
        names = (str(name) for row in rows for name in (*row.fields, *with_objects_opened(row.fields)))
        return list(settings.sources[0].columns or dict.fromkeys(names))
    except InputError:
        return []
