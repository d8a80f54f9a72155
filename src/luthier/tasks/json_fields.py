"""The answer is a JSON object or array, and is scored field by field."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from luthier.tasks.scores import Metric, row_by_row
from luthier.tasks.task import MOSTLY, Answers, EvalSet, Outputs, Task, TrainsLike

Fields = frozenset[tuple[tuple[str | int, ...], str]]
"""Each value with its path. An item's place in a list is part of its path, and a key's place in an object is not."""


def leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, dict | list) and (value or not path):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def fields_of(text: str) -> Fields | None:
    """`None` unless the text is a JSON object or array."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return frozenset(leaves(value))
    return None


def f1(found: Fields, wanted: Fields) -> float:
    return 2 * len(found & wanted) / (len(found) + len(wanted)) if found or wanted else 1.0


def field_f1(answer: str, expected: str) -> float:
    found, wanted = fields_of(answer), fields_of(expected)
    return answer == expected if found is None or wanted is None else f1(found, wanted)


@dataclass(frozen=True)
class Json(Task):
    types: tuple[str, ...] = ()
    """`array`, `object` or both, if every answer is one."""

    kind = "json"
    title = "JSON"
    rank = 30
    metrics = (Metric("field_f1", "F1 over fields", row_by_row(field_f1)),)

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        return answers.share(lambda each: fields_of(each) is not None) >= MOSTLY

    @classmethod
    def of(cls, answers: Answers) -> Self:
        if any(fields_of(each) is None for each in answers.counts):
            return cls()
        return cls(tuple(sorted({"array" if each.startswith("[") else "object" for each in answers.counts})))

    @property
    def trains_like(self) -> TrainsLike:
        return "json" if self.types else "text"

    @property
    def reward(self) -> str:
        return "json"

    @property
    def constraint(self) -> dict[str, Any] | None:
        return {"type": list(self.types)} if self.types else None

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        return {"parses": float(np.mean([fields_of(each) is not None for each in after.answers]))}


TASK = Json
