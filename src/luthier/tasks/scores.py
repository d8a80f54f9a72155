"""A score over rows, how sure it is, and the difference between two scores on the same rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

FEWEST_ROWS = 10
RESAMPLES = 400
Values = NDArray[np.float64]


class Question(NamedTuple):
    """One answer that a model is asked for."""

    number: int
    """Its example's place in the eval set."""
    prompt: list[int]
    message: str
    expected: str
    limit: int
    """The most tokens of an answer. Where free text is longer, only its beginning is expected."""
    has_room: bool
    """Whether an answer may be twice as long as the expected one."""
    key: int
    """Its row's prompt. Questions with one key count as one row."""


def wilson_interval(hits: float, count: float) -> list[float]:
    """The 95% interval of a share. Unlike the normal one, it is honest near 0 and 1."""
    z, share = 1.959964, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return [min(1.0, max(0.0, (share + z**2 / (2 * count) + side * spread) / (1 + z**2 / count))) for side in (-1, 1)]


def _quantile(rows: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(max(rows - 1, 1), 0.975))


def interval(values: Values) -> list[float]:
    """The 95% interval of the mean."""
    if np.isin(values, (0, 1)).all():
        return wilson_interval(float(values.sum()), len(values))
    mean = float(values.mean())
    spread = _quantile(len(values)) * float(values.std()) / math.sqrt(max(len(values) - 1, 1))
    is_share = values.min() >= 0 and values.max() <= 1
    return [max(mean - spread, 0.0), min(mean + spread, 1.0)] if is_share else [mean - spread, mean + spread]


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    rows: int

    @property
    def is_gain(self) -> bool:
        return self.rows >= FEWEST_ROWS and self.low > 0

    @property
    def is_sure_gain(self) -> bool:
        """A gain that chance gives about once in 400 tries, where `is_gain` allows once in 40."""
        return self.is_gain and self.low > 0.43 * (self.high - self.low) / 2

    @property
    def is_loss(self) -> bool:
        return self.rows >= FEWEST_ROWS and self.high < 0

    @property
    def rows_missing(self) -> int | None:
        """How many more rows would show a difference of this size four times in five. `None` if there is none."""
        if not self.mean:
            return None
        towards_zero = self.mean - self.low if self.mean > 0 else self.high - self.mean  # It may be the longer side.
        needed = self.rows * (1.43 * max(towards_zero, (self.high - self.low) / 2) / self.mean) ** 2
        return max(1, FEWEST_ROWS - self.rows, math.ceil(float(f"{needed - self.rows:.2g}")))


def paired(first: ArrayLike, second: ArrayLike) -> Difference:
    """The mean of `first - second`, with its 95% interval.

    Half a row is added to each of gain, loss and the two ties, as Agresti and Min do for shares. Otherwise a few
    rows that happen to agree would look certain.
    """
    differences = np.subtract(first, second, dtype=float)
    rows, squares = len(differences), float(np.square(differences).sum())
    typical = squares / np.count_nonzero(differences) if squares else 1.0
    centre = float(differences.sum()) / (rows + 2)
    spread = _quantile(rows) * math.sqrt(max((squares + typical) / (rows + 2) - centre**2, 0) / (rows + 2))
    values = np.append(first, second)
    most = 1.0 if values.min() >= 0 and values.max() <= 1 else math.inf
    return Difference(float(differences.mean()), max(centre - spread, -most), min(centre + spread, most), rows)


def _bootstrap(score: Callable[[NDArray[np.int64]], float], rows: int) -> list[float]:
    random = np.random.default_rng(0)
    scores = [score(random.integers(rows, size=rows)) for _ in range(RESAMPLES)]
    return [float(each) for each in np.percentile(scores, [2.5, 97.5])]


@dataclass(frozen=True)
class Metric:
    """How answers are scored. Higher is better."""

    name: str
    title: str
    score_rows: Callable[[Sequence[Question], Sequence[str]], Any] | None = None
    """A number for each answer; or, with `total`, a list of them. `None` if only its task can compute it."""
    total: Callable[[Values], float] | None = None
    """The score of all rows, where that is not their mean."""
    support: Callable[[Values], float] | None = None
    """How many rows of right or wrong a `total` is worth. A bootstrap alone is too sure of a perfect score."""
    combine: Callable[[list[float]], Any] = np.mean
    """A row's score from those of its answers."""
    is_share: bool = True
    needs: tuple[Callable[[str], object], str] | None = None
    """A test that some expected answer has to pass, and what it looks for."""

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> "RowScores":
        assert self.score_rows is not None
        return self.of((each.key for each in questions), self.score_rows(questions, answers))

    def of(self, keys: Iterable[int], values: Iterable[Any]) -> "RowScores":
        """The scores by row. A value of `None` does not count."""
        by_key: dict[int, list[Any]] = {}
        for key, value in zip(keys, values, strict=True):
            if value is not None:
                by_key.setdefault(key, []).append(value)
        ordered = sorted(by_key)
        rows = [by_key[key][0] if self.total else self.combine(by_key[key]) for key in ordered]
        return RowScores(self, np.array(ordered, np.uint64), np.array(rows, float))


def row_by_row(score: Callable[[str, str], Any]) -> Callable[[Sequence[Question], Sequence[str]], list[Any]]:
    return lambda questions, answers: [score(a, q.expected) for q, a in zip(questions, answers, strict=True)]


@dataclass(frozen=True, eq=False)
class RowScores:
    """A model's scores by the rows' keys, so that any two can be compared on the rows that they share."""

    metric: Metric
    keys: NDArray[np.uint64]
    values: Values

    def __len__(self) -> int:
        return len(self.keys)

    def only(self, keys: NDArray[np.uint64]) -> Self:
        kept = np.isin(self.keys, keys)
        return replace(self, keys=self.keys[kept], values=self.values[kept])

    @property
    def score(self) -> float:
        return float((self.metric.total or np.mean)(self.values))

    def interval(self) -> list[float]:
        if (total := self.metric.total) is None:
            return interval(self.values)
        bounds = _bootstrap(lambda rows: total(self.values[rows]), len(self))
        if self.metric.support:
            count = self.metric.support(self.values)
            bounds += wilson_interval(self.score * count, count)
        return [min(bounds), max(bounds)]

    def minus(self, other: "RowScores") -> Difference:
        ours, theirs = self.only(other.keys).values, other.only(self.keys).values
        if not len(ours):
            return Difference(0, 0, 0, 0)
        if (total := self.metric.total) is None:
            return paired(ours, theirs)
        low, high = _bootstrap(lambda rows: total(ours[rows]) - total(theirs[rows]), len(ours))
        return Difference(total(ours) - total(theirs), low, high, len(ours))

    def minus_mean_of(self, others: Sequence["RowScores"]) -> Difference:
        """Against several tries on the same rows."""
        if self.metric.total is None:
            return paired(self.values, np.mean([each.values for each in others], 0))
        level = float(np.mean([each.score for each in others]))
        low, high = self.interval()
        return Difference(self.score - level, low - level, high - level, len(self))
