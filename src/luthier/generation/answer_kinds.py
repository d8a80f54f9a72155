"""The kind of answer that a model is trained to give, judged from all of its training rows."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from luthier.recipe.editions import Kind
from luthier.sequences.group import Group

MOST_LABELS, LONGEST_LABEL_TOKENS, MOST_NUMBERS_AS_LABELS = 1000, 32, 12
MOST_SEEN_ONCE = 0.05
"""The share of rows whose answer occurs once estimates how often a new row needs an answer that none had."""
JSON_ROWS_CHECKED = 5000
NUMBER = re.compile(r"[-+$€£]?\d[\d.,]*%?")
Tokens = tuple[int, ...]


class AnswerKind(NamedTuple):
    name: Kind = "text"
    labels: tuple[Tokens, ...] = ()
    """Each label's tokens as they were trained, through its stop token."""
    json_types: tuple[str, ...] = ()
    """`object`, `array` or both."""


def _answers(groups: Iterable[Group]) -> Iterator[Tokens]:
    for example in (group.examples[0] for group in groups):
        yield from (tuple(example.tokens[start:end].tolist()) for start, end, trained in example.spans() if trained)


def _json_type(text: str) -> str | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return "object" if isinstance(value, dict) else "array" if isinstance(value, list) else None


def are_numbers(labels: Sequence[str]) -> bool:
    """Whether these are results of sums and the like, of which a new row may need any other. A rating is a label."""
    return len(labels) > MOST_NUMBERS_AS_LABELS and all(map(NUMBER.fullmatch, labels))


def _labels(groups: Sequence[Group], stops: Sequence[int], text_of: Callable[[Tokens], str]) -> tuple[Tokens, ...]:
    counts: Counter[Tokens] = Counter()
    for answer in _answers(groups):
        if answer[-1] in stops:  # Otherwise it was cut at the length limit.
            counts[answer] += 1
        if len(counts) > MOST_LABELS or len(answer) > LONGEST_LABEL_TOKENS:
            return ()
    seen_once = sum(count == 1 for count in counts.values())
    is_closed = len(counts) > 1 and seen_once <= MOST_SEEN_ONCE * counts.total()
    return tuple(sorted(counts)) if is_closed and not are_numbers(list(map(text_of, counts))) else ()


def kind_of_answers(groups: Sequence[Group], stops: Sequence[int], text_of: Callable[[Tokens], str]) -> AnswerKind:
    """Labels are judged from every row, since one that was missed could never be answered."""
    types = set()
    for answer in _answers(groups[at] for at in range(0, len(groups), len(groups) // JSON_ROWS_CHECKED + 1)):
        if answer[-1] in stops:
            types.add(_json_type(text_of(answer)))
        if None in types:
            break
    if types and None not in types:
        return AnswerKind("json", json_types=tuple(sorted(map(str, types))))
    labels = _labels(groups, stops, text_of)
    return AnswerKind("labels", labels) if labels else AnswerKind()
