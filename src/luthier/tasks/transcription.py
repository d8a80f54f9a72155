"""The answer is the text in a picture, and is scored character by character."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from luthier.tasks.scores import Metric, Question, Values
from luthier.tasks.task import Answers, EvalSet, Outputs, Task, TrainsLike

COLUMN_WORDS = {"text", "transcription", "transcript", "ocr", "truth", "gt", "line", "word", "label", "latex"}


def _errors_and_lengths(questions: Sequence[Question], answers: Sequence[str]) -> list[tuple[int, int]]:
    from rapidfuzz.distance import Levenshtein

    pairs = zip(questions, answers, strict=True)
    return [(Levenshtein.distance(answer, each.expected), len(each.expected)) for each, answer in pairs]


def _error_rate(rows: Values) -> float:
    """It is over 1 where the answers are much too long."""
    errors, length = rows.sum(0)
    return float(errors / max(1, length))


ACCURACY = Metric("character_accuracy", "Character accuracy", _errors_and_lengths, lambda x: max(0, 1 - _error_rate(x)))


@dataclass(frozen=True)
class Transcription(Task):
    kind = "transcription"
    title = "transcription"
    rank = 90
    metrics = (ACCURACY,)
    must_beat = None  # The commonest answer is just any one.

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        return answers.follow_pictures_alone and not COLUMN_WORDS.isdisjoint(answers.column_words)

    @property
    def trains_like(self) -> TrainsLike:
        return "json"

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        def rate(outputs: Outputs) -> float:
            return _error_rate(ACCURACY(eval_set.answered_in(outputs), outputs.answers).values)

        return {"character_error_rate": rate(after)} | ({"starting_error_rate": rate(before)} if before else {})


TASK = Transcription
