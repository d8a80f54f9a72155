"""Each row has a number on a scale, such as a rating or a price, and a near answer is better than a far one."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from luthier.display import counted
from luthier.tasks.labels import CLASS_WORDS, MOST_NUMBERS
from luthier.tasks.scores import FEWEST_ROWS, Metric, Question, Values
from luthier.tasks.task import MOSTLY, Answers, EvalSet, Outputs, Reason, Task, TrainsLike

NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?|\.\d+)([eE][-+]?\d{1,2})?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
RESULT_WORDS = {"answer", "answers", "solution", "result"}
"""Such a column holds the results of sums, which are right or wrong."""
NEAR_ENOUGH, ROUNDING = 0.1, 0.01
"""Shares of the range of the answers."""
FAR_OUT = 5
"""Times the range of the middle 90% of the answers."""
MOST_POINTS = 300
"""For a chart of the expected and the given numbers. Rows are in the order of their hashes, so these are a sample."""
VAGUE_WORDS = {"output", "completion", "response", "reply", "target", "a"}


def number_in(answer: str) -> float | None:
    """The answer as a number, if it is nothing else. It may have a unit's sign, a decimal comma or thousands."""
    text = answer.strip().strip("$€£% ").replace("\u2212", "-")
    if THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    return float(text.replace(",", ".")) if len(text) < 40 and NUMBER.fullmatch(text) else None


def _numbers_among(answers: Iterable[str]) -> list[float]:
    return [number for each in answers if (number := number_in(each)) is not None]


def _numbers(questions: Sequence[Question], answers: Sequence[str]) -> list[tuple[float, float] | None]:
    """Each row's expected and given number. An answer that is no number counts as the median of those expected."""
    expected = [number_in(each.expected) for each in questions]
    middle = float(np.median([each for each in expected if each is not None] or [0]))
    given = [middle if (number := number_in(answer)) is None else number for answer in answers]
    return [None if due is None else (due, number) for due, number in zip(expected, given, strict=True)]


def _spearman(rows: Values) -> float:
    """0 if either side never varies."""
    from scipy.stats import rankdata

    return float(np.corrcoef(rankdata(rows, axis=0).T)[0, 1]) if len(rows) and np.ptp(rows, axis=0).all() else 0.0


IS_A_NUMBER = (lambda expected: number_in(expected) is not None, "is a number")
SPEARMAN = Metric("spearman", "Spearman's correlation", _numbers, _spearman, is_share=False, needs=IS_A_NUMBER)


def _mean_error(questions: Sequence[Question], answers: Sequence[str]) -> float:
    return float(np.mean([abs(due - given) for due, given in SPEARMAN(questions, answers).values]))


def _usual(numbers: Values) -> Values:
    """Without any that lie so far out that they would decide the mean and the spread alone."""
    low, high = np.quantile(numbers, 0.05, method="higher"), np.quantile(numbers, 0.95, method="lower")
    reach = FAR_OUT * (high - low) if high > low and len(numbers) >= FEWEST_ROWS else math.inf
    return np.asarray(numbers[(numbers >= low - reach) & (numbers <= high + reach)])


@dataclass(frozen=True)
class Regression(Task):
    """Its fields describe the usual answers."""

    lowest: float = 0.0
    highest: float = 0.0
    mean: float = 0.0
    spread: float = 0.0

    kind = "regression"
    title = "regression"
    rank = 40
    metrics = (SPEARMAN,)
    longest_answer = 24
    has_short_answers = True
    must_beat = "constant"
    invalid_answers = "are no number"
    suits_an_encoder = True

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        words = set(answers.column_words)
        if cls.objection(answers) or words & RESULT_WORDS or len(answers.counts) < 4:
            return False
        if answers.share(lambda each: (number_in(each) or 0) % 1) >= 1 / 3:
            return True
        return len(answers.counts) > MOST_NUMBERS and bool(words) and words.isdisjoint(CLASS_WORDS | VAGUE_WORDS)

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        others = [each for each in answers.counts if number_in(each) is None]
        is_numeric = answers.counts and answers.share(others.__contains__) <= 1 - MOSTLY
        return None if is_numeric else f"the answers should be numbers, but one is {''.join(others[:1])!r:.60}."

    @classmethod
    def of(cls, answers: Answers) -> Self:
        numbers = _usual(np.array(_numbers_among(answers.counts.elements())))
        return cls(*(float(figure(numbers)) for figure in (np.min, np.max, np.mean, np.std)))

    def accepts(self, answers: Answers) -> bool:
        """Not on another scale. Answers that cover only a part of this one are more of the same."""
        if self.objection(answers):
            return False
        new = self.of(answers)
        is_apart = new.lowest > self.highest or new.highest < self.lowest or new.spread > 4 * self.spread
        return not (is_apart and new.spread and answers.counts.total() >= 2 * FEWEST_ROWS)

    @property
    def reading_hints(self) -> dict[str, Any]:
        return {"known_size": abs(self.mean) + self.spread}

    def inheriting(self, earlier: Self) -> Self:
        return replace(earlier, lowest=min(self.lowest, earlier.lowest), highest=max(self.highest, earlier.highest))

    def remarks(self, answers: Answers, earlier: Task | None) -> Iterator[str]:
        if isinstance(earlier, Regression) and not earlier.accepts(answers):
            old = f"{earlier.lowest:g} to {earlier.highest:g}"
            yield f"The starting model answers from {old}. These rows have another scale, which it takes on."
        numbers = _numbers_among(answers.counts.elements())
        if far := [number for number in numbers if not self.lowest <= number <= self.highest]:
            usual = f"far from the others, which go from {self.lowest:g} to {self.highest:g}"
            yield f"The answer of {counted(len(far), 'row')} is {usual}. Check that {max(far, key=abs):g} is meant."

    @property
    def description(self) -> str:
        return f"regression, on numbers from {self.lowest:g} to {self.highest:g}"

    def margin_of_error(self, rows: int) -> float:
        return math.tanh(1.96 / math.sqrt(max(1, rows - 3)))

    @property
    def trains_like(self) -> TrainsLike:
        return "json"

    @property
    def reward(self) -> str:
        return "number"

    @property
    def constraint(self) -> str:
        return r"[$€£]?-?[0-9]{1,15}([.,][0-9]{1,17}){0,3}([eE][-+]?[0-9]{1,2})?( ?[%$€£])?"

    def is_valid(self, answer: str) -> bool:
        return number_in(answer) is not None

    def _is_within(self, share: float, *answers: str) -> bool:
        first, second = map(number_in, answers)
        return first is not None and second is not None and abs(first - second) <= share * (self.highest - self.lowest)

    def is_right(self, answer: str, expected: str) -> bool:
        return self._is_within(NEAR_ENOUGH, answer, expected)

    def is_same(self, answer: str, other: str) -> bool:
        return answer == other or self._is_within(ROUNDING, answer, other)

    def prediction(self, answer: str) -> float | None:
        return number_in(answer)

    def answer_limits(self, lengths: Sequence[int]) -> list[int]:
        return [max(lengths) + 4] * len(lengths)

    def _constant(self, eval_set: EvalSet) -> list[str]:
        """The median, which is the constant with the least mean error."""
        known = _numbers_among(eval_set.known_answers)
        return [f"{np.median(known or [0]):.12g}"] * len(eval_set.questions)

    def linear_answers(self, trained: Any, known: list[str], asked: Any) -> list[str]:
        from sklearn.linear_model import Ridge

        numbers = np.array(list(map(number_in, known)), float)
        if not (are_numbers := np.isfinite(numbers)).any():
            return ["0"] * asked.shape[0]
        usual = _usual(numbers[are_numbers])
        model = Ridge().fit(trained[are_numbers], numbers[are_numbers].clip(usual.min(), usual.max()))
        return [f"{number:.12g}" for number in model.predict(asked)]

    def baseline_answers(self, eval_set: EvalSet) -> dict[str, list[str]]:
        return {"constant": self._constant(eval_set)}

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        return {
            "mean_error": _mean_error(eval_set.questions, after.answers),
            "constant_mean_error": _mean_error(eval_set.questions, self._constant(eval_set)),
            "parses": float(np.mean(list(map(self.is_valid, after.answers)))),
            "points": SPEARMAN(eval_set.questions, after.answers).values[:MOST_POINTS].tolist(),
        }

    def findings(self, eval_set: EvalSet, details: dict[str, Any]) -> Iterator[Reason]:
        error, constant = details["mean_error"], details["constant_mean_error"]
        if error >= constant:
            finding = f"Its mean error is {error:.3g}, and always answering the median would be off by {constant:.3g}"
            advice = "Train for more --epochs or on more rows, or try a larger --model."
            yield Reason("behind_constant", finding, advice, explains=True)


TASK = Regression
