"""The built-in rewards. Each is from 0 to 1, or `None` for a row that gives it nothing to check against."""

import re
from collections.abc import Callable, Sequence

from luthier.generation.completer import JUDGE_KEY, open_completer
from luthier.generation.rollouts import Answer
from luthier.recipe.schema import Teacher
from luthier.sequences.rows import Asked
from luthier.tasks.json_fields import Fields, f1, fields_of
from luthier.tasks.number import boxed, result_of, same_result, stated_result

Check = Callable[[Answer, str | None], float | None]
FOR_PARSING = 0.05
GRADES = "12345"
CRITERIA = "A good reply is correct, does what the message asks, and says no more than it needs to."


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
    return None if expected is None or result_of(expected) is None else float(same_result(answer.text, expected))


def _filled(fields: Fields) -> Fields:
    return frozenset((path, value) for path, value in fields if value not in ("None", "''", "[]", "{}"))


def _json(answer: Answer, expected: str | None) -> float:
    """The F1 over the fields that hold something. Parsing and empty fields are what a constant answer gets right."""
    found, wanted = fields_of(answer.text), fields_of(expected or "")
    if found is None or wanted is None:
        return float(found is not None)
    return FOR_PARSING + (1 - FOR_PARSING) * f1(_filled(found), _filled(wanted))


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


class Grader:
    """A judge's mean grade under its probabilities, which tells answers apart where its first choice would not."""

    def __init__(self, given: str, criteria: str | None) -> None:
        self.completer, self.criteria = (
            open_completer(Teacher(name=given), JUDGE_KEY, "the judge"),
            criteria or CRITERIA,
        )

    def _question(self, row: Asked, answer: str) -> str:
        turns = row.prompt if isinstance(row.prompt, list) else [{"role": "user", "content": row.prompt}]
        message = "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
        expected = f"<right_answer>\n{row.expected}\n</right_answer>\n\n" if row.expected else ""
        return (
            f"Grade the reply to the message. {self.criteria}\n\n<message>\n{message}\n</message>\n\n{expected}"
            f"<reply>\n{answer}\n</reply>\n\nAnswer with one digit from 1 (bad) to 5 (good), and nothing else."
        )

    def __call__(self, row: Asked, answers: Sequence[Answer]) -> list[float | None]:
        texts = list(dict.fromkeys(answer.text for answer in answers))
        chosen = self.completer.choose([self._question(row, text) for text in texts], GRADES, "a grade from 1 to 5")
        grades = [sum(at * share for at, share in enumerate(shares)) / (len(GRADES) - 1) for shares in chosen]
        return [grades[texts.index(answer.text)] for answer in answers]
