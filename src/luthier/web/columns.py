"""What a recipe's first file offers: its columns, and the objectives that can read it."""

from contextlib import suppress
from itertools import islice

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.parsing import EVIDENCE_ROWS, Reading, parse
from luthier.data.corpus.preparing import with_sources
from luthier.data.corpus.stored import for_source
from luthier.data.readers.any_file import read_rows, reader_of
from luthier.data.readers.text import read_text
from luthier.data.rows import Tally
from luthier.data.shapes.paths import with_objects_opened
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.resolved import resolve_data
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


def fitting_objectives(data: Data, vocabulary: Vocabulary) -> list[str]:
    """Supervised training is always among them, since its message says how to mend a file that none can read."""
    settings = with_sources(resolve_data(data, None), data.sources[:1], data.split).replace(bad_rows="skip")

    def reads(**way: object) -> bool:
        with suppress(InputError):
            for source in settings.sources:
                reading = Reading.to_train(for_source(settings, source, EVIDENCE_ROWS).replace(**way), vocabulary)
                tally = Tally()
                is_read = next(parse(find_files(source, tally, stream=data.stream), reading, tally), None) is not None
                return is_read and not any(name == "text" for name, _ in tally.shapes)
        return False

    on_pairs = (
        ["dpo", "kto", "orpo", "simpo"] if reads(feedback="pairs") else ["kto"] if reads(feedback="thumbs") else []
    )
    return ["sft", *on_pairs, *(["grpo"] if reads(is_asked=True) else [])]
