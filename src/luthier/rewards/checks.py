"""The built-in rewards. Each is from 0 to 1, or `None` for a row that gives it nothing to check against."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from luthier.data.shapes.values import is_prose
from luthier.generation.reading import (
    boxed,
    ends_in_number,
    field_f1,
    fields_of,
    final_number,
    is_one_number,
    stated_result,
)

MOSTLY, LONGEST_EXACT = 0.9, 120


class Answer(NamedTuple):
    text: str
    tokens: list[int]
    """As they were drawn, through the stop token."""
    ended: bool


Check = Callable[[Answer, str | None], float | None]


def _unspaced(result: str) -> str:
    result = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", result)
    return "".join(result.split()).strip("$").replace("\\dfrac", "\\frac").replace("\\left", "").replace("\\right", "")


def _exact(answer: Answer, expected: str | None) -> float | None:
    if expected is None:
        return None
    wanted = stated_result(expected)
    said = boxed(answer.text) if wanted is None else stated_result(answer.text)
    if said is None and wanted is None:
        return float(answer.text.strip() == expected.strip())
    return float(_unspaced(answer.text if said is None else said) == _unspaced(expected if wanted is None else wanted))


def _number(answer: Answer, expected: str | None) -> float | None:
    wanted = final_number(expected or "")
    return None if wanted is None else float(final_number(answer.text) == wanted)


def _json(answer: Answer, expected: str | None) -> float:
    """Where JSON is expected, parsing is worth half, and the rest is the F1 over its fields."""
    if fields_of(answer.text) is None:
        return 0.0
    return 1.0 if expected is None or fields_of(expected) is None else (1 + field_f1(answer.text, expected)) / 2


def _length(free: int, most: int) -> Check:
    """1 up to `free` tokens, falling evenly to 0 at `most`."""
    return lambda answer, _: min(1.0, max(0.0, 1 - (len(answer.tokens) - free) / max(1, most - free)))


def check_named(given: str, most_tokens: int) -> Check:
    name, _, argument = given.partition(":")
    if name == "regex":
        return lambda answer, _: float(re.search(argument, answer.text, re.DOTALL) is not None)
    if name == "length":
        return _length(int(argument or 0), most_tokens)
    return {"exact": _exact, "number": _number, "json": _json}[name]


def can_check(name: str, expected: Sequence[str | None]) -> bool:
    """Whether a reward finds anything to go by in these rows."""
    if name not in ("exact", "number"):
        return True
    return any(check_named(name, 0)(Answer("", [], True), each) is not None for each in expected)


def fitting_check(expected: Sequence[str | None]) -> str | None:
    answers = [each for each in expected if each]

    def mostly(holds: Callable[[str], object]) -> bool:
        return sum(bool(holds(each)) for each in answers) >= MOSTLY * len(expected)

    if mostly(lambda each: fields_of(each) is not None):
        return "json"
    # In "Gate 1" or "x = 2, y = 3", the last number is only part of the answer.
    results = {each: each if (result := stated_result(each)) is None else result for each in answers}
    if all(is_one_number(results[each]) for each in answers if boxed(each)) and mostly(
        lambda x: is_one_number(results[x])
    ):
        return "number"
    if is_prose(list(results.values())):  # Nobody would write such a sentence again word for word.
        return "number" if mostly(ends_in_number) else None
    return "exact" if mostly(lambda each: len(results[each]) <= LONGEST_EXACT) else None
