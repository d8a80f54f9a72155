"""What `luthier.load` returns."""

import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from luthier.data.rows import Row, Tally
from luthier.data.sources.in_memory import rows_of
from luthier.errors import InputError, RunError, require_at_least
from luthier.generation.jobs import Sampling
from luthier.generation.predicting import COLUMNS, kept_names, new_columns, predictions, report_outcome
from luthier.generation.responder import Responder
from luthier.generation.row_prompts import RowPrompter
from luthier.generation.target import prompt_for, turns_of
from luthier.recipe.schema import Data


class LoadedModel:
    """A model that is loaded once. Threads may share it, and take turns."""

    def __init__(self, responder: Responder, settings: Data) -> None:
        self._responder, self._settings, self._lock = responder, settings, threading.Lock()
        for notice in responder.engine.notices:
            warnings.warn(notice, stacklevel=4)

    def __repr__(self) -> str:
        return f"<LoadedModel {self._responder.target.name}, answering with {self._responder.description}>"

    def _fields(self, item: Any) -> dict[str, Any] | None:
        if isinstance(item, str | list | tuple):
            columns = self._responder.target.prompting.columns.prompts
            column = self._settings.prompt or (columns[0] if len(columns) == 1 else "prompt")
            return {column: item if isinstance(item, str) else list(item)}
        return {str(key): value for key, value in item.items()} if isinstance(item, Mapping) else None

    def predict(self, rows: Iterable[Any], *, max_new_tokens: int = 512) -> list[dict[str, Any]]:
        """Each row with its `prediction`, `confidence` and `problem`, in order.

        `rows` are texts, dicts or conversations, or a DataFrame or a `datasets.Dataset`.
        """
        require_at_least(1, max_new_tokens=max_new_tokens)
        if isinstance(rows, str | bytes | os.PathLike | Mapping):
            raise InputError("rows", "should be a list, such as [text] or [row].", "For a file, use luthier.predict.")
        given = []
        for index, item in enumerate(rows_of(rows)):
            fields = self._fields(item)
            problem = "" if fields is not None else f"should be a text or a dict, but is {item!r:.40}"
            given.append(Row(f"rows[{index}]", fields or {}, problem))
        tally, names = Tally(), kept_names(dict.fromkeys(key for row in given for key in row.fields))
        with self._lock:
            questions = RowPrompter(self._responder.target, self._settings, tally).questions("rows", given, names)
            found = list(predictions(self._responder, questions, max_new_tokens))
        report_outcome(found, tally)
        for message in tally.messages():
            warnings.warn(message, stacklevel=2)
        return [
            {names[key]: value for key, value in row.fields.items()} | new_columns(each, self._responder.prompting.task)
            for row, each in zip(given, found, strict=True)
        ]

    def predict_frame(self, frame: Any, *, max_new_tokens: int = 512) -> Any:
        """A copy of a pandas DataFrame, with its index and types, and the three new columns."""
        if not hasattr(frame, "itertuples"):
            raise InputError("frame", "should be a pandas DataFrame.", "For other rows, use predict.")
        rows, names = self.predict(frame, max_new_tokens=max_new_tokens), kept_names(map(str, frame.columns))
        kept = frame.rename(columns={name: new for name, new in names.items() if new != name})
        return kept.assign(**{column: [row[column] for row in rows] for column in COLUMNS})

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """The reply to a text, or to a conversation's turns so far."""
        require_at_least(1, max_new_tokens=max_new_tokens)
        require_at_least(0.0, temperature=temperature, top_p=top_p)
        require_at_least(0, seed=seed or 0)
        responder, turns = self._responder, turns_of(messages)
        stops = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
        if system is None and turns[0].role != "system":
            system = self._settings.system
        with self._lock:
            sampling = Sampling(max_new_tokens, temperature, top_p, seed, stop_strings=stops)
            (job,) = responder.engine.in_order([responder.job(prompt_for(responder.target, turns, system), sampling)])
        if job.problem:
            raise RunError(f"There is no reply: {job.problem}.")
        return job.text
