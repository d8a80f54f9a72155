"""The page's own use of tokenizers and models: previews, starting runs, and replies."""

import gc
import math
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from luthier.api.common import libraries, require_inputs
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.parsing import EVIDENCE_ROWS, Reading, parse
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.readers.any_file import read_rows, reader_of
from luthier.data.readers.text import read_text
from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Turn
from luthier.data.shapes.nested import with_objects_opened
from luthier.data.shapes.pictures import picture_from
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import BaseModelSpec, Data, Recipe, Source
from luthier.runs.plans import PlanSummary

if TYPE_CHECKING:
    from luthier.generation.target import Target

EXAMPLES_SHOWN, SECONDS_BETWEEN_PIECES = 3, 0.1
_loading = threading.RLock()
_replier = ThreadPoolExecutor(1)
"""One thread, since a reply of the base model switches the adapter off for everyone."""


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


def first_problem(data: Data) -> str | None:
    """Why the first file's first rows cannot be read, if they cannot."""
    settings = with_sources(data, data.sources, data.split)
    try:
        rows = (
            row for file in find_files(settings.sources[0], Tally())[:1] for row in read_rows(file, settings, Tally())
        )
        return next((f"{row.place}: {row.problem}." for row in islice(rows, EVIDENCE_ROWS) if row.problem), None)
    except InputError as error:
        return str(error)


def thumbnails(source: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[list[str]]:
    """Of each row's pictures in these columns, as far as they can be read."""
    folder = find_files(Source(path=str(source)), Tally())[0].folder if columns else None

    def of(cell: Any) -> Iterator[str]:
        for each in cell if isinstance(cell, list) else [cell]:
            with suppress(BadRow, InputError):
                yield picture_from(each, folder, "").thumbnail()

    return [[thumbnail for column in columns for thumbnail in of(row.get(column))] for row in rows]


def _can_read(data: Data, vocabulary: Vocabulary, row_type: str) -> bool:
    """Whether the first source has rows of that type."""
    settings = with_sources(resolve_data(data, None), data.sources[:1], data.split).replace(bad_rows="skip")
    with suppress(InputError):
        for source in settings.sources:
            evidence = for_source(settings, source, EVIDENCE_ROWS).replace(row_type=row_type)
            reading, tally = Reading.to_train(evidence, vocabulary), Tally()
            is_read = next(parse(find_files(source, tally, stream=data.stream), reading, tally), None) is not None
            return is_read and not any(name == "text" for name, _ in tally.shapes)
    return False


@contextmanager
def using_libraries() -> Iterator[None]:
    """Let one thread at a time use them: building a model changes settings of the whole process."""
    with _loading, libraries():
        yield


def import_libraries() -> None:
    """Import the libraries ahead of the first preview, which would otherwise wait for them."""
    with using_libraries():
        import_module("luthier.training.launch")


def describe_plans(recipe: Recipe) -> tuple[list[PlanSummary], float]:
    """Each stage's plan, and roughly how many seconds they take in all."""
    require_inputs(recipe)
    with using_libraries():
        from luthier.training.plan import plan_training
        from luthier.training.timing import rough_seconds

        plans = plan_training(recipe, lambda _: None)
        seconds = min(sum(map(rough_seconds, plans)), 60 * (recipe.minutes or math.inf))
        return [plan.describe(EXAMPLES_SHOWN) for plan in plans], seconds


def objectives_for(recipe: Recipe) -> list[str]:
    """Supervised training is always among them, since its message says how to fix a file that none can read."""
    fitting = ["sft"]
    with using_libraries(), suppress(InputError):
        from luthier.weights.model_spec import read_model_spec

        vocabulary = read_model_spec(recipe.model).vocabulary
        if _can_read(recipe.data, vocabulary, "pairs"):
            fitting += ["dpo", "kto", "orpo", "simpo"]
        elif _can_read(recipe.data, vocabulary, "thumbs"):
            fitting.append("kto")
        if _can_read(recipe.data, vocabulary, "prompts"):
            fitting.append("grpo")
    return fitting


@lru_cache(maxsize=1)
def _target(folder: str, modified: float) -> "Target":
    with using_libraries():
        from luthier.generation.target import Target

        target = Target(BaseModelSpec(name=folder))
        for base in (False, True):
            with target.engine(base=base):
                pass
        return target


def release_memory() -> None:
    """Unload the last chat's model, for a run that is about to start."""
    if _target.cache_info().currsize:
        import torch

        _target.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()


class _Abandoned(Exception):
    pass


def stream_reply(
    folder: str, modified: float, turns: Sequence[Turn], *, base: bool, **settings: Any
) -> Generator[tuple[str, bool, float | None], None, None]:
    """The reply so far, again and again, with whether it was cut off and any confidence. Closing this ends it."""
    so_far, abandoned = [""], threading.Event()

    def note(text: str) -> None:
        if abandoned.is_set():
            raise _Abandoned
        so_far[0] = text

    def generate() -> Any:
        target = _target(folder, modified)
        from luthier.generation.target import ChatSettings, reply

        return reply(target, turns, ChatSettings(**settings), base=base, on_text=note)

    pending = _replier.submit(generate)
    try:
        while wait([pending], SECONDS_BETWEEN_PIECES).not_done:
            yield so_far[0], False, None
        yield pending.result().text, not pending.result().finished, pending.result().confidence
    finally:
        abandoned.set()
