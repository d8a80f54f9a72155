"""A run's rows again, with some answers corrected and some rows added."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from luthier.data.chat.vocabulary import TextBytes
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.rows import Tally, TypedNumber
from luthier.data.samples import Conversation
from luthier.data.shapes.shape import Fields
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import Data
from luthier.storage import text_key
from luthier.tasks.regression import NUMBER
from luthier.tasks.tags import tags_in

COMPARED_CHARACTERS = 1000


def _key(message: str) -> int:
    """A list of rows to check has long messages cut, and an apostrophe before one that looks like a formula."""
    return text_key(message.strip().lstrip("'")[:COMPARED_CHARACTERS])


def _typed_like(answer: str, example: Any) -> Any:
    if isinstance(example, list):
        return list(tags_in(answer))
    if isinstance(example, int | float) and not isinstance(example, bool) and NUMBER.fullmatch(answer):
        return int(answer) if answer.isdecimal() else TypedNumber(answer.replace(",", "."))
    return answer


def corrected_rows(
    data: Data, column: str, answers: Mapping[str, str], added: Sequence[tuple[Fields, str]]
) -> Iterator[Fields]:
    """`answers` are by message, and count for every row that has it. `added` are new rows, each with its answer."""
    settings = with_sources(resolve_data(data, None), data.sources, data.split)
    (source,), tally, example = settings.sources, Tally(), None
    by_key, unmet = {_key(message): answer for message, answer in answers.items()}, {_key(x): x for x in answers}
    reading = Reading.to_train(for_source(settings, source, settings.limit), TextBytes())
    for row in parse(find_files(source, tally), reading, tally):
        turns = (turn for each in row.samples if isinstance(each, Conversation) for turn in each.turns)
        key, example = (
            _key("".join([turn.content for turn in turns if turn.role == "user"][-1:])),
            row.fields.get(column),
        )
        unmet.pop(key, None)
        yield {**row.fields, column: _typed_like(by_key[key], example)} if key in by_key else dict(row.fields)
    if unmet:
        cause = f"no longer has the row {next(iter(unmet.values()))!r:.60}."
        raise InputError(source.path, cause, "Correct that one in the file itself.")
    for fields, answer in added:
        yield fields | {column: _typed_like(answer, example)}
