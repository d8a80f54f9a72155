"""A task's score. Every metric gives a number for each row, so that any two models can be compared row by row."""

import inspect
import math
import runpy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from luthier.errors import InputError, did_you_mean, first_line
from luthier.evaluation.exam import Question
from luthier.evaluation.statistics import RowScores
from luthier.generation.reading import calls_in, field_f1, final_number, same_number
from luthier.recipe.schema import METRIC_NAMES

USUAL = {"labels": "accuracy", "json": "field_f1", "number": "number", "tool_calls": "tool_calls", "text": "chrf"}
ScoreRows = Callable[[Sequence[Question], Sequence[str]], Sequence[float]]


class Metric(NamedTuple):
    name: str
    score_rows: ScoreRows

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> RowScores:
        return np.array(self.score_rows(questions, answers), float)

    def require_something_to_score(self, questions: Sequence[Question]) -> None:
        """Or every model would get full marks."""
        if not questions:
            return
        expected, place = [each.expected for each in questions], f"--metric {self.name}"
        if self.score_rows is BUILT_IN["number"] and all(final_number(each) is None for each in expected):
            raise InputError(place, "none of the expected answers has a number.", "Leave it out.", key="eval.metric")
        if self.score_rows is BUILT_IN["tool_calls"] and not any(map(calls_in, expected)):
            raise InputError(place, "none of the expected answers calls a tool.", "Leave it out.", key="eval.metric")


def row_by_row(score: Callable[[str, str], float]) -> ScoreRows:
    return lambda questions, answers: [score(a, q.expected) for q, a in zip(questions, answers, strict=True)]


def same_calls(answer: str, expected: str) -> float:
    """The same tools with the same arguments, in any order. Where none is due, none may be called."""
    found, wanted = (
        sorted((name, sorted(fields.items())) for name, fields in calls_in(each)) for each in (answer, expected)
    )
    return found == wanted


def same_tools(answer: str, expected: str) -> float:
    return sorted(name for name, _ in calls_in(answer)) == sorted(name for name, _ in calls_in(expected))


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()


def chrf(answer: str, expected: str) -> float:
    return 1.0 if answer == expected else float(_chrf().sentence_score(answer, [expected]).score) / 100


def macro_f1(questions: Sequence[Question], answers: Sequence[str]) -> list[float]:
    """Each row's part in the mean F1 of the expected labels."""
    wanted, given = Counter(each.expected for each in questions), Counter(answers)
    per_label = 2 * len(questions) / len(wanted)
    pairs = zip(questions, answers, strict=True)
    return [per_label / (wanted[answer] + given[answer]) if answer == each.expected else 0.0 for each, answer in pairs]


BUILT_IN: dict[str, ScoreRows] = {
    "accuracy": row_by_row(str.__eq__),
    "macro_f1": macro_f1,
    "field_f1": row_by_row(field_f1),
    "number": row_by_row(same_number),
    "tool_calls": row_by_row(same_calls),
    "chrf": row_by_row(chrf),
}


def _users_metric(given: str) -> Metric:
    file, _, name = given.rpartition(":")
    place, usage = f"--metric {given}", f"Write it as: def {name}(answer, expected) -> float"
    try:
        defined = runpy.run_path(file)
    except Exception as error:  # It is the user's program.
        raise InputError(
            place, f"cannot be loaded ({type(error).__name__}: {first_line(error)}).", key="eval.metric"
        ) from error
    if not callable(function := defined.get(name)):
        raise InputError(place, f"the file has no function {name}.", did_you_mean(name, defined), key="eval.metric")
    signature = inspect.signature(function)
    takes_prompt = "prompt" in signature.parameters

    def arguments(prompt: str, answer: str, expected: str) -> inspect.BoundArguments:
        texts = {"answer": answer, "expected": expected} | ({"prompt": prompt} if takes_prompt else {})
        return (
            signature.bind(**texts)
            if texts.keys() <= signature.parameters.keys() or takes_prompt
            else signature.bind(answer, expected)
        )

    try:
        arguments("", "", "")
    except TypeError:
        raise InputError(place, f"takes {signature}.", usage, key="eval.metric") from None

    def score(question: Question, answer: str) -> float:
        bound = arguments(question.message, answer, question.expected)
        try:
            if math.isfinite(value := float(function(*bound.args, **bound.kwargs))):
                return value
            cause = f"it gave {value}"
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(place, f"failed on the answer {answer!r:.80} to {question.message!r:.80} ({cause}).")

    return Metric(name, lambda questions, answers: list(map(score, questions, answers)))


def metric_named(given: str) -> Metric:
    """A built-in one, a judge, or a function in the user's file, which this runs."""
    if given in METRIC_NAMES:
        return Metric(given, BUILT_IN[given])
    if given.startswith("judge:"):
        from luthier.evaluation.judge import Judge

        return Metric("judge", Judge(given.removeprefix("judge:")).score_rows)
    return _users_metric(given)
