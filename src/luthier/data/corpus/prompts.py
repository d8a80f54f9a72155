"""Rows that hold only prompts, for a model to answer."""

from collections.abc import Iterator

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.preparing import with_sources
from luthier.data.corpus.stored import for_source
from luthier.data.readers.any_file import read_rows, reader_of
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.tables import Line, without_empty
from luthier.data.readers.text import read_text
from luthier.data.rows import Drop, Row, Tally, TrainedColumns
from luthier.data.samples import Conversation, Sample
from luthier.data.shapes import columns, dialogue, names, options
from luthier.data.shapes.leftovers import with_needed_prose
from luthier.data.shapes.shape import Evidence, Fields, Shape, UnknownColumns
from luthier.data.sources.files import find_files
from luthier.errors import InputError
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


def _prompt_columns(evidence: Evidence) -> tuple[list[str], tuple[str, ...]]:
    """The columns that training would have shown the model, and remarks on them."""
    if named := columns.named_prompts(evidence):
        return named, ()
    labelled = list(options.labels_among(evidence.columns))
    prompts = dialogue.chat_columns(evidence)[:1] or columns.guess_prompts(evidence, labelled)
    if not prompts and len(evidence.columns) == 1:
        return evidence.columns, ()
    if not prompts:
        cause = f"cannot tell which column holds the prompts. Found: {', '.join(evidence.columns)}."
        raise UnknownColumns(evidence.file, cause, "Name it with --prompt.")
    prompts += [column for column in labelled if not names.has_word(column, names.ANSWER_WORDS[1:])]
    return with_needed_prose(evidence, prompts, None, asks=False)


def prompt_shape(evidence: Evidence, known: TrainedColumns | None = None) -> Shape:
    """The shape of rows to answer. Its columns are guessed, unless they are `known`."""
    prompts, remarks = (list(known.prompts), ()) if known and known.prompts else _prompt_columns(evidence)
    extras = dialogue.RowExtras(evidence, prompts)
    read_prompt = dialogue.prompt_reader(evidence, prompts, (known and known.labels) or options.labels_among(prompts))

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        turns = read_prompt(fields, tally)
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if all(turn.is_empty for turn in turns):
            raise Drop("no prompt")
        return [extras.around(turns, fields, tally)]

    used = [column for column in extras.columns if column != extras.reasoning]
    chosen = TrainedColumns(prompts, extras=extras.before_the_prompt)
    return Shape("prompts", f"prompt: {' + '.join(prompts)}", used, convert, remarks, chosen)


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
