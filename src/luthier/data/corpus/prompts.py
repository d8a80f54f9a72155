"""Rows that hold only prompts, for a model to answer."""

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.preparing import with_sources
from luthier.data.corpus.stored import for_source
from luthier.data.readers.prompt_lines import prompt_rows
from luthier.data.rows import Tally
from luthier.data.samples import Conversation
from luthier.data.shapes.prompts import prompt_shape
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.schema import Data


def read_prompts(settings: Data, vocabulary: Vocabulary, tally: Tally) -> list[Conversation]:
    prompts: list[Conversation] = []
    for source in with_sources(settings, settings.sources, settings.split).sources:
        if (limit := settings.limit and settings.limit - tally.rows) == 0:
            break
        reading = Reading(for_source(settings, source, limit), vocabulary, prompt_rows, prompt_shape)
        rows = parse(find_files(source, tally), reading, tally)
        prompts += [sample for row in rows for sample in row.samples if isinstance(sample, Conversation)]
    if not prompts:
        raise InputError(settings.sources[0].path, " ".join(["has no prompts.", *tally.messages()]))
    for _, description in tally.shapes if tally.has_unused_columns else ():
        tally.warn(f"The rows are read as {description}.")
    return prompts
