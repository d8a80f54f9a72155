"""The answer is free text, and its beginning is compared with the expected one by chrF."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from luthier.tasks.number import stated_result
from luthier.tasks.scores import Metric, row_by_row
from luthier.tasks.task import MOSTLY, Answers, Task

MOST_EXACT_WORDS = 3


@cache
def _scorer() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()


def chrf(answer: str, expected: str) -> float:
    return 1.0 if answer == expected else float(_scorer().sentence_score(answer, [expected]).score) / 100


@dataclass(frozen=True)
class Text(Task):
    is_short: bool = False
    """Whether an answer could be written again word for word."""

    kind = "text"
    title = "free text"
    rank = 100
    metrics = (Metric("chrf", "chrF", row_by_row(chrf)),)
    longest_answer = 64
    has_long_rows = True
    scores_beginnings = True
    must_beat = None  # The commonest answer is just any one.

    @classmethod
    def of(cls, answers: Answers) -> Self:
        def is_short(answer: str) -> bool:
            result = stated_result(answer) or answer
            return len(result) <= 120 and sum(word[0].isalpha() for word in result.split()) <= MOST_EXACT_WORDS

        return cls(answers.share(is_short) >= MOSTLY)

    def accepts(self, answers: Answers) -> bool:
        return False  # Anything is text, so the answers are detected afresh.

    @property
    def reward(self) -> str | None:
        return "exact" if self.is_short else None


TASK = Text
