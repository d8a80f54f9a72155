"""How sure a score is, and a difference between two scores on the same rows."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from luthier.objectives.scoring import wilson_interval

FEWEST_ROWS = 10
RowScores = NDArray[np.float64]


def _quantile(rows: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(max(rows - 1, 1), 0.975))


def interval(scores: RowScores) -> list[float]:
    """The 95% interval of the mean."""
    if np.isin(scores, (0, 1)).all():
        return wilson_interval(float(scores.sum()), len(scores))
    mean, spread = (
        float(scores.mean()),
        _quantile(len(scores)) * float(scores.std()) / math.sqrt(max(len(scores) - 1, 1)),
    )
    is_share = scores.min() >= 0 and scores.max() <= 1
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
    def is_loss(self) -> bool:
        return self.rows >= FEWEST_ROWS and self.high < 0

    @property
    def rows_missing(self) -> int | None:
        """How many more rows would show a difference of this size four times in five. `None` if there is none."""
        if not self.mean:
            return None
        needed = self.rows * (1.43 * (self.high - self.low) / 2 / self.mean) ** 2
        return max(1, FEWEST_ROWS - self.rows, math.ceil(float(f"{needed - self.rows:.2g}")))


def paired(first: ArrayLike, second: ArrayLike) -> Difference:
    """`first - second`, with its 95% interval.

    Half a row is added to each of gain, loss and the two ties, as Agresti and Min do for shares. Otherwise a few
    rows that happen to agree would look certain.
    """
    differences = np.subtract(first, second, dtype=float)
    rows, squares = len(differences), float(np.square(differences).sum())
    typical = squares / np.count_nonzero(differences) if squares else 1.0
    centre = float(differences.sum()) / (rows + 2)
    spread = _quantile(rows) * math.sqrt(max((squares + typical) / (rows + 2) - centre**2, 0) / (rows + 2))
    scores = np.append(first, second)
    most = 1.0 if scores.min() >= 0 and scores.max() <= 1 else math.inf
    return Difference(float(differences.mean()), max(centre - spread, -most), min(centre + spread, most), rows)
