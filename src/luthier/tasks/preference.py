"""Feedback on answers. The score is how often the model finds the better of two answers likelier, token for token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from luthier.tasks.scores import Metric, RowScores
from luthier.tasks.task import EvalSet, Outputs, Reason, Task

TIE = 1e-3
COLLAPSE = 0.5
"""In nats a token."""
MUCH_LONGER = 1.5
ACCURACY = Metric("preference_accuracy", "Preference accuracy")


def _comparisons(eval_set: EvalSet) -> list[tuple[int, int]]:
    """The good and the bad item of each. A single answer meets one other, to its own prompt if there is one."""
    items, found = eval_set.items, list[tuple[int, int]]()
    waiting: dict[int, tuple[list[int], list[int]]] = {}
    for _, group in groupby(range(len(items)), lambda at: items[at].group):
        first, *second = group
        if second:
            found.append((first, second[0]))
        else:
            waiting.setdefault(items[first].key, ([], []))[not items[first].is_good].append(first)
    left: tuple[list[int], list[int]] = [], []
    for good, bad in waiting.values():
        found += zip(good, bad, strict=False)
        left[0].extend(good[len(bad) :])
        left[1].extend(bad[len(good) :])
    return [*found, *zip(*left, strict=False)]


def _wins(eval_set: EvalSet, values: ArrayLike) -> RowScores:
    """Whether the good answer has the higher value. The pairs of one prompt count as one row."""
    pairs = np.array(_comparisons(eval_set), int).reshape(-1, 2)
    good, bad = np.array(values)[pairs.T]
    keys = (eval_set.items[at].key for at in pairs[:, 0])
    return ACCURACY.of(keys, np.where(abs(good - bad) < TIE, 0.5, good > bad))


def answer_characters(before: Outputs, after: Outputs) -> dict[str, list[float]]:
    lengths = [float(np.mean(list(map(len, each.answers)))) for each in (before, after) if each.answers]
    return {"answer_characters": lengths} if len(lengths) == 2 else {}


@dataclass(frozen=True)
class Preferences(Task):
    kind = "preference"
    title = "preferences"
    rank = 100
    metrics = (ACCURACY,)
    form = "feedback"
    longest_answer = 128
    most_questions = 16
    must_beat = None
    loss_counts = "never"

    def answer_limits(self, lengths: Sequence[int]) -> list[int]:
        """Its own answers need not be as short as the given ones."""
        return [self.longest_answer + 1] * len(lengths)

    def scores(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> RowScores:
        return _wins(eval_set, -np.array(outputs.losses))

    def baselines(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> dict[str, RowScores]:
        lengths = np.array([item.weight for item in eval_set.items])
        longer = _wins(eval_set, lengths)
        return {"longer": longer} | ({"shorter": _wins(eval_set, -lengths)} if longer.score < 0.5 else {})

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        if before is None:
            return {"ranked_by": "likelihood"}
        lengths = np.array([item.weight for item in eval_set.items])
        good = [at for at, item in enumerate(eval_set.items) if item.is_good]
        losses = [np.average(np.array(each.losses)[good], weights=lengths[good]) for each in (before, after)]
        return {
            "ranked_by": "likelihood",
            "chosen_is_likelier": [self.scores(eval_set, each, ACCURACY).score for each in (before, after)],
            "chosen_gained_more": _wins(eval_set, (np.array(before.losses) - after.losses) * lengths).score,
            "chosen_probability": [float(np.exp(-loss)) for loss in losses],
            **answer_characters(before, after),
        }

    def findings(self, eval_set: EvalSet, details: dict[str, Any]) -> Iterator[Reason]:
        before, after = details["chosen_probability"]
        if after < before * np.exp(-COLLAPSE):
            finding = f"The chosen answers' own probability has collapsed, from {before:.1%} to {after:.1%} a token"
            advice = "Read its answers, and try a lower --lr, a higher --beta or --set loss.supervised=0.2."
            yield Reason("collapse", finding, advice)
        before, after = details.get("answer_characters", (0, 0))
        if after > MUCH_LONGER * before + 20:
            growth = f"from {before:,.0f} to {after:,.0f} characters on average"
            yield Reason("longer_answers", f"Its answers have grown much longer, {growth}")
        if unmatched := len(eval_set.items) - 2 * len(_comparisons(eval_set)):
            left = f"{unmatched:,} of {len(eval_set.items):,}"
            yield Reason("unmatched", f"Each good answer is set against one bad one, which leaves {left} unscored")


TASK = Preferences
