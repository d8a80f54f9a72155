"""From a model's own probability to the chance that its answer is right, and what can be accepted on that."""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap, zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from luthier.display import PICTURE
from luthier.tasks.scores import FEWEST_ROWS, Question, Values
from luthier.tasks.task import EvalSet, Outputs

HASH_BITS, LONGEST_TEXT = 20, 2000
UNUSUAL_SHARE = 0.02
"""Of the held-out rows: those that are least like the training rows. A text that is less so is marked down."""
HALF_TRUSTED_PIECES = 25
"""A text's share of known pieces counts half if it has this many. In a short text, one new word moves it far."""
FADE, FOREIGN_SHARE = 0.06, 0.6
"""Confidence is gone that far past the usual shortfall, once a text has at most that part of the typical share."""
PULL_TO_OWN = 2.0
"""How firmly a calibration on few rows is held to the model's own probability, in rows."""
SUREST = 0.999
"""No few hundred rows can show more."""
TARGETS, BINS = (0.95, 0.99), 10
THRESHOLDS = [percent / 100 for percent in (*range(0, 90, 5), *range(90, 100))]


def _pieces(text: str) -> NDArray[np.uint32]:
    """A hash of every four bytes in a row."""
    words = PICTURE.sub("", text[:LONGEST_TEXT]).casefold().split()
    spelt = np.frombuffer(f"  {' '.join(words)}  ".encode(errors="replace"), np.uint8)
    fours = np.lib.stride_tricks.sliding_window_view(spelt, 4).copy().view("<u4")[:, 0]
    hashes: NDArray[np.uint32] = fours * np.uint32(2654435761) >> (32 - HASH_BITS)
    return hashes


class KnownText:
    """Which pieces of text the training rows have. It holds no row, and no piece longer than four bytes."""

    def __init__(self, texts: Iterable[str] = (), earlier: "KnownText | None" = None) -> None:
        self.seen: NDArray[np.bool_] = earlier.seen.copy() if earlier else np.zeros(2**HASH_BITS, bool)
        for text in texts:
            self.seen[_pieces(text)] = True

    def share_of(self, text: str) -> tuple[float, float]:
        """The share of its pieces that are known, and how far its length lets that be trusted, from 0 to 1."""
        are_known = self.seen[_pieces(text)]
        return float(are_known.mean()), len(are_known) / (len(are_known) + HALF_TRUSTED_PIECES)

    def stored(self) -> str:
        return base64.b64encode(zlib.compress(np.packbits(self.seen).tobytes())).decode()

    @classmethod
    def load(cls, stored: str) -> Self:
        known, packed = cls(), zlib.decompressobj().decompress(base64.b64decode(stored), 2**HASH_BITS // 8)
        known.seen = np.unpackbits(np.frombuffer(packed, np.uint8), count=2**HASH_BITS).astype(bool)
        return known


def _log_odds(probabilities: ArrayLike) -> Values:
    clipped = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return np.asarray(np.log(clipped / (1 - clipped)))


def _sigmoid(values: Values) -> Values:
    return np.asarray(0.5 + 0.5 * np.tanh(values / 2))


@dataclass(frozen=True)
class Calibration:
    """A logistic model of being right, times a discount for a text that is unlike the training rows.

    A text has one or two likenesses to those rows: the share of its pieces that they have, and from an encoder of
    labels its cosine with the label. Held-out rows cannot show how a model fares on quite other text, since they have
    none, which is why the discount is a rule and is not fitted.
    """

    weights: Sequence[float]
    """For 1, the log-odds of the model's own probability, and each likeness."""
    lowest_usual: Sequence[float]
    floor: float
    """What guessing would get right."""
    known: KnownText = field(compare=False)
    typical_share: float = 0.0
    usual_shortfall: float = 0.0
    """The most by which a usual row's share is below the typical one, times the trust in that share."""

    def _by_length(self, shares: Values, trust: Values) -> Values:
        """The lowest usual share is that of the shortest rows, and a sentence in another language may reach it."""
        excess = (self.typical_share - shares) * trust - self.usual_shortfall
        familiar = (shares / max(self.typical_share, 1e-6) - FOREIGN_SHARE) / (1 - FOREIGN_SHARE)
        return np.asarray(np.clip(np.maximum(1 - excess / FADE, familiar), 0, 1))

    def _of(self, own: ArrayLike, likenesses: Values, trust: Values) -> Values:
        fitted = _sigmoid(np.column_stack([np.ones(len(likenesses)), _log_odds(own), likenesses]) @ self.weights)
        usual = np.maximum(self.lowest_usual, 1e-6)
        discounts = np.where(likenesses >= self.lowest_usual, 1, np.clip((likenesses / usual - 0.4) / 0.6, 0, 1))
        discounts[:, 0] = np.minimum(discounts[:, 0], self._by_length(likenesses[:, 0], trust))
        return np.asarray(self.floor + np.maximum(SUREST * fitted - self.floor, 0) * discounts.prod(1))

    def confidence(self, own: float, text: str, nearness: float | None = None) -> float:
        share, trust = self.known.share_of(text)
        likenesses = [share, nearness][: len(self.lowest_usual)]
        return float(self._of([own], np.array([likenesses]), np.array([trust]))[0])

    def also_knowing(self, texts: Iterable[str]) -> Self:
        return replace(self, known=KnownText(texts, self.known))

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"known": self.known.stored()}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Self:
        numbers = {key: value for key, value in stored.items() if key != "known"}
        return cls(**numbers, known=KnownText.load(stored["known"]))


def _are_right(eval_set: EvalSet, outputs: Outputs) -> NDArray[np.bool_]:
    return np.array(list(map(eval_set.task.is_right, outputs.answers, eval_set.expected)))


def _fitted_weights(own: ArrayLike, likenesses: Values, right: NDArray[np.bool_]) -> list[float]:
    """No weight but the first is negative, so a surer or a more familiar answer never gets less confidence."""
    from scipy.optimize import minimize

    columns = np.column_stack([_log_odds(own), likenesses])
    centres, scales = columns.mean(0), np.array([1, *np.maximum(likenesses.std(0), 0.05)])
    inputs = np.column_stack([np.ones(len(right)), (columns - centres) / scales])
    prior = np.array([centres[0], 1] + [0] * likenesses.shape[1])
    pull = PULL_TO_OWN * np.array([0.02, 1] + [1] * likenesses.shape[1])
    # Half a row is added to each side: a few rows that are all right do not show that every row will be.
    targets = (right * len(right) + 0.5) / (len(right) + 1)

    def loss(weights: Values) -> tuple[float, Values]:
        scores, change = inputs @ weights, weights - prior
        total = (np.logaddexp(0, scores) - targets * scores).sum() + pull @ change**2 / 2
        return float(total), inputs.T @ (_sigmoid(scores) - targets) + pull * change

    bounds = [(None, None), (0.05, None), *[(0, None)] * likenesses.shape[1]]
    first, *others = minimize(loss, prior, jac=True, bounds=bounds).x
    slopes = np.array(others) / scales
    return [float(first - slopes @ centres), *slopes.tolist()]


def calibrate(eval_set: EvalSet, outputs: Outputs, earlier: Calibration | None = None) -> Calibration | None:
    """Fit a calibration to a model's outputs on rows that it was not trained on, and apply it to those outputs.

    `earlier` is that of the model that training began with, whose text stays familiar.
    """
    task, before = eval_set.task, earlier.known if earlier else None
    if not task.suits_an_encoder or eval_set.is_all_trained or len(outputs.confidences) < FEWEST_ROWS:
        return None
    texts, found = [row.message for row in eval_set.training_rows], np.zeros((len(eval_set.questions), 2))
    for questions, rows in eval_set.parts():
        known = KnownText((texts[at] for at in rows), before)
        for at in questions:
            found[at] = known.share_of(eval_set.questions[at].message)
    shares, trust = found.T
    likenesses = np.column_stack([shares, outputs.nearness] if outputs.nearness else [shares])
    weights = _fitted_weights(outputs.confidences, likenesses, _are_right(eval_set, outputs))
    lowest_usual = np.quantile(likenesses, UNUSUAL_SHARE, axis=0, method="lower").tolist()
    floor = 1 / len(task.choices) if task.choices else 0.0
    typical = float(np.median(shares))
    shortfall = float(np.quantile((typical - shares) * trust, 1 - UNUSUAL_SHARE, method="higher"))
    calibration = Calibration(weights, lowest_usual, floor, KnownText(texts, before), typical, shortfall)
    outputs.confidences, outputs.is_calibrated = calibration._of(outputs.confidences, likenesses, trust).tolist(), True
    return calibration


def apply_calibration(calibration: Calibration | None, questions: Sequence[Question], outputs: Outputs) -> None:
    if calibration:
        rows = zip_longest(outputs.confidences, (each.message for each in questions), outputs.nearness)
        outputs.confidences, outputs.is_calibrated = list(starmap(calibration.confidence, rows)), True


def with_highest(probabilities: Values, confidence: float) -> Values:
    """The labels' probabilities at the temperature that makes the highest equal the confidence."""
    gaps = np.log(np.maximum(probabilities, 1e-30) / probabilities.max())
    low, high = -12.0, 12.0
    for _ in range(24):
        shares = np.exp(gaps * np.exp(middle := (low + high) / 2))
        low, high = (middle, high) if 1 / shares.sum() < confidence else (low, middle)
    return np.asarray(shares / shares.sum())


def calibration_error(confidences: Values, right: NDArray[np.bool_]) -> float:
    """The mean gap between confidence and accuracy, over ten bins of equal width."""
    bins = np.minimum((confidences * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def acceptable(confidences: Values, right: NDArray[np.bool_], accuracy: float) -> dict[str, Any]:
    """The lowest threshold from which the rows are that accurate, both as they were scored and by their confidence.

    It has to keep enough rows for one mistake to be allowed. Fewer cannot show such an accuracy.
    """
    for threshold in np.unique(np.floor(confidences * 1000) / 1000).tolist():
        kept = confidences >= threshold
        if kept.sum() >= round(1 / (1 - accuracy)) and min(right[kept].mean(), confidences[kept].mean()) >= accuracy:
            return {"accuracy": accuracy, "threshold": threshold, "share": float(kept.mean())}
    return {"accuracy": accuracy, "threshold": None, "share": 0.0}


def at_thresholds(eval_set: EvalSet, outputs: Outputs, promised: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What the thresholds that `acceptable` found on other rows give on these."""
    confidences, right = np.array(outputs.confidences), _are_right(eval_set, outputs)
    return [
        {**each, "share": float(kept.mean()), "found": float(right[kept].mean())}
        for each in promised
        if each["threshold"] is not None and (kept := confidences >= each["threshold"]).any()
    ]


def confidence_details(eval_set: EvalSet, outputs: Outputs) -> dict[str, Any]:
    if not outputs.is_calibrated or eval_set.is_all_trained:
        return {}
    confidences, right = np.array(outputs.confidences), _are_right(eval_set, outputs)
    return {
        "calibration_error": calibration_error(confidences, right),
        "acceptable": [acceptable(confidences, right, accuracy) for accuracy in TARGETS],
        "by_threshold": [
            [threshold, round(float(kept.mean()), 4), round(float(right[kept].mean()), 4)]
            for threshold in THRESHOLDS
            if (kept := confidences >= threshold).any()
        ],
    }
