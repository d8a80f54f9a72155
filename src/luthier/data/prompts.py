"""Rows that hold only prompts, for a model to answer."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from luthier.data.corpus import with_sources
from luthier.data.encoding import reject
from luthier.data.readers.any_file import READERS, read_rows
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.text import read_text
from luthier.data.rows import BadRow, Drop, Row, Tally
from luthier.data.samples import Conversation, Turn
from luthier.data.shapes import columns, dialogue
from luthier.data.shapes.shape import Evidence, Fields, field, optional_text
from luthier.data.shapes.turns import holds_turns, parse_tools, parse_turns
from luthier.data.sources import find_files
from luthier.errors import InputError
from luthier.recipe.schema import Data


def _rows(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    if READERS[file.suffix] is not read_text:
        yield from read_rows(file, settings, tally)
        return
    with file.open_text(settings.encoding, tally) as text:
        yield from (
            Row(f"{file.name}, line {number}", {"prompt": line.rstrip("\n")})
            for number, line in enumerate(text, 1)
            if line.strip()
        )


def _reader(evidence: Evidence, tally: Tally) -> Callable[[Fields], Conversation]:
    names = (
        columns.named_prompts(evidence) or dialogue.chat_columns(evidence)[:1] or columns.guess_prompts(evidence, [])
    )
    names = names or evidence.columns * (len(evidence.columns) == 1)
    if not names:
        raise InputError(
            f"{evidence.file}: cannot tell which column holds the prompts. Found: "
            f"{', '.join(evidence.columns)}. Name it with --prompt."
        )
    is_chat, system_column = holds_turns(evidence.typical(names[0])), evidence.first(*columns.SYSTEMS)

    def convert(fields: Fields) -> Conversation:
        first = field(fields, names[0])
        if is_chat:
            turns = parse_turns(first, names[0], tally)
        else:
            turns = [
                Turn("user", "\n\n".join(filter(str.strip, (optional_text(fields, name, tally) for name in names))))
            ]
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if all(turn.is_empty for turn in turns):
            raise Drop("no prompt")
        system = optional_text(fields, system_column, tally) or evidence.settings.system
        opening = [Turn("system", system)] if system and turns[0].role != "system" else []
        return Conversation(opening + turns, parse_tools(fields.get("tools"), "tools"))

    return convert


def read_prompts(settings: Data, tally: Tally) -> list[Conversation]:
    prompts = []
    for file in (
        file
        for source in with_sources(settings, settings.sources, settings.split).sources
        for file in find_files(source, tally)
    ):
        rows = _rows(file, settings, tally)
        top, convert = list(islice(rows, 200)), None
        for row in islice(chain(top, rows), settings.limit and settings.limit - tally.rows):
            tally.rows, tally.place = tally.rows + 1, row.place
            try:
                if row.problem:
                    raise BadRow(row.problem)
                convert = convert or _reader(
                    Evidence(file.name, [each.fields for each in top], settings, lambda _: []), tally
                )
                prompts.append(convert(row.fields))
            except (BadRow, Drop) as error:
                reject(error, settings, tally)
    if not prompts:
        raise InputError(f"{settings.sources[0].path}: has no prompts. {' '.join(tally.messages())}".strip())
    return prompts
