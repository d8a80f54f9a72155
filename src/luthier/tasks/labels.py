"""Each row has one of a few labels."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

import numpy as np

from luthier.display import counted
from luthier.tasks.confidence import confidence_details
from luthier.tasks.linear import Doubt, fit_classifier
from luthier.tasks.number import is_one_number
from luthier.tasks.scores import FEWEST_ROWS, Metric, Question, Values, row_by_row
from luthier.tasks.task import Answers, EvalSet, Outputs, Reason, Task, TrainsLike

MOST_LABELS, LONGEST_LABEL, MOST_NUMBERS = 1000, 120, 12
MOST_SEEN_ONCE = 0.05
"""The share of rows whose answer occurs once estimates how often a new row needs an answer that none had."""
CLASS_WORDS = {"label", "class", "category", "intent"}
WORD_BREAK = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
FEWEST_OF_A_LABEL = 5
"""With fewer scored rows, a label's F1 is mostly luck."""
NEARLY_THE_SAME, RARE_ROWS, MOST_RARE_LOOKED_AT = 0.85, 2, 50


def folded_name(name: str) -> str:
    """It is the same for `card_arrival` and `Card arrival`."""
    return WORD_BREAK.sub(" ", unicodedata.normalize("NFKC", name).casefold())


def likely_meant(typed: str, names: Iterable[str]) -> str | None:
    """The label or tag that this may be a typing error for. One with other digits is another."""
    numbers = re.findall(r"\d+", typed)
    by_folded = {folded_name(name): name for name in names if re.findall(r"\d+", name) == numbers}
    return next(map(by_folded.get, get_close_matches(folded_name(typed), by_folded, 1, NEARLY_THE_SAME)), None)


def typing_errors(counts: Counter[str], earlier: Task | None, kind: str) -> Iterator[str]:
    """A remark on the rare labels or tags that look like a common one, or like one of the `earlier` task."""
    known = {name for name in counts if counts[name] > 2 * RARE_ROWS} | set(earlier.names if earlier else ())
    rare = [name for name in counts if counts[name] <= RARE_ROWS and name not in known][:MOST_RARE_LOOKED_AT]
    pairs = ((name, likely_meant(name, known)) for name in rare)
    if typos := [f"{name!r} ({counted(counts[name], 'row')}) for {meant!r}" for name, meant in pairs if meant]:
        yield f"These may be typing errors, and are trained as {kind} of their own: {', '.join(typos[:5])}."


def _label_numbers(questions: Sequence[Question], answers: Sequence[str]) -> list[tuple[int, int]]:
    numbers = {label: at for at, label in enumerate({*answers, *(each.expected for each in questions)})}
    return [(numbers[each.expected], numbers[answer]) for each, answer in zip(questions, answers, strict=True)]


def _macro_f1(rows: Values) -> float:
    """The mean F1 of the expected labels."""
    expected, given = rows.astype(int).T
    size = int(rows.max()) + 1
    wanted, said, right = (np.bincount(each, minlength=size) for each in (expected, given, given[given == expected]))
    return float(np.mean(2 * right[wanted > 0] / (wanted + said)[wanted > 0]))


def _effective_rows(counts: Sequence[float]) -> float:
    """A mean over labels is only as sure as its rarest labels allow."""
    return len(counts) ** 2 / sum(1 / count for count in counts)


ACCURACY = Metric("accuracy", "Accuracy", row_by_row(str.__eq__))
MACRO_F1 = Metric(
    "macro_f1", "Macro F1", _label_numbers, _macro_f1, lambda rows: _effective_rows([*Counter(rows[:, 0]).values()])
)


def label_scores(expected: Sequence[Sequence[str]], given: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Precision, recall and F1 of each expected label. A row may have any number of them."""
    wanted, said = (Counter(label for row in rows for label in row) for rows in (expected, given))
    right = Counter(label for due, found in zip(expected, given, strict=True) for label in due if label in found)
    return [
        {
            "label": label,
            "rows": rows,
            "precision": right[label] / max(said[label], 1),
            "recall": right[label] / rows,
            "f1": 2 * right[label] / (rows + said[label]),
        }
        for label, rows in sorted(wanted.items())
    ]


def _has_rare_label(counts: Sequence[int]) -> bool:
    """Whether a label has clearly less than half of an even share. One that occurs once may be a typing error."""
    rows = sum(counts)
    is_dominated = rows >= 20 and len(counts) > 1 and max(counts) >= 0.8 * rows
    return is_dominated or any(n > 1 and n + 2 * math.sqrt(n) + 1 < rows / len(counts) / 2 for n in counts)


@dataclass(frozen=True)
class Labels(Task):
    labels: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    is_closed: bool = False
    """Whether new rows will hardly need another label."""
    has_rare_label: bool = False

    kind = "labels"
    title = "labels"
    rank = 50
    metrics = (ACCURACY, MACRO_F1)
    longest_answer = 40
    has_short_answers = True
    invalid_answers = "are none of the labels"
    suits_an_encoder = True

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        distinct = list(answers.counts)
        # A rating is a label. With more numbers they are results, of which a new row may need any other.
        are_results = len(distinct) > MOST_NUMBERS and all(map(is_one_number, distinct))
        is_called_so = not CLASS_WORDS.isdisjoint(answers.column_words)
        are_results &= not (is_called_so and all(map(str.isdecimal, distinct)))
        most = answers.counts.total() * (2 / 3 if is_called_so else 1 / 2)
        return 2 <= len(distinct) <= most and not are_results and not cls.objection(answers)

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        if len(answers.counts) > MOST_LABELS or max(map(len, answers.counts), default=0) > LONGEST_LABEL:
            return f"there can be at most {MOST_LABELS:,} labels, of up to {LONGEST_LABEL} characters each."
        return None

    @classmethod
    def of(cls, answers: Answers) -> Self:
        labels = tuple(sorted(answers.counts))
        counts = tuple(answers.counts[label] for label in labels)
        is_closed = answers.is_complete and counts.count(1) <= MOST_SEEN_ONCE * sum(counts)
        return cls(labels, counts, is_closed, _has_rare_label(counts))

    def accepts(self, answers: Answers) -> bool:
        known = answers.share(set(self.labels).__contains__)
        is_one_more = len(answers.counts) == 1 < answers.counts.total()
        return not self.objection(answers) and (known > 0.5 or is_one_more or (known > 0 and self.fits(answers)))

    def inheriting(self, earlier: Self) -> Self:
        own = dict(zip(self.labels, self.counts, strict=True))
        labels = tuple(sorted({*own, *earlier.labels}))
        counts, is_closed = tuple(own.get(label, 0) for label in labels), self.is_closed or earlier.is_closed
        return type(self)(labels, counts, is_closed, self.has_rare_label or earlier.has_rare_label)

    def remarks(self, answers: Answers, earlier: Task | None) -> Iterator[str]:
        if isinstance(earlier, Labels) and set(earlier.labels).isdisjoint(self.labels):
            cause = f"No row has one of the starting model's {len(earlier.labels):,} labels, so this is a new task"
            yield f"{cause}, and the model will give only the new labels. To keep the old ones, give their rows too."
        elif earlier and (idle := [name for name in earlier.names if name in self.labels and not answers.counts[name]]):
            named = ", ".join(map(repr, idle[:3])) + (f" and {len(idle) - 3:,} more" if len(idle) > 3 else "")
            yield f"No row has {named}, which the model can still give. To be rid of a label, leave out --start-from."
        yield from typing_errors(answers.counts, earlier, "labels")
        learnt = earlier.names if earlier else ()
        single = [name for name, rows in answers.counts.items() if rows == 1 and name not in learnt]
        if answers.is_complete and len(single) > 1:
            finding = f"{len(single):,} of the {len(self.labels):,} labels occur only once, such as {single[0]!r:.50}."
            yield f"{finding} One row cannot both teach a label and test it. Add rows, or merge such labels."

    @property
    def description(self) -> str:
        return f"{len(self.labels):,} labels" + (", of which some are rare" if self.has_rare_label else "")

    @property
    def metric(self) -> Metric:
        return MACRO_F1 if self.has_rare_label else ACCURACY

    def margin_of_error(self, rows: int) -> float:
        if self.has_rare_label:
            rows = int(_effective_rows([max(1, rows * n / sum(self.counts)) for n in self.counts if n]))
        return super().margin_of_error(rows)

    @property
    def trains_like(self) -> TrainsLike:
        return "labels" if self.is_closed else "text"

    @property
    def reward(self) -> str:
        return "number" if all(map(is_one_number, self.labels)) else "exact"

    @property
    def choices(self) -> Sequence[str]:
        return self.labels if self.is_closed else ()

    @property
    def names(self) -> Sequence[str]:
        return self.labels

    def labels_in(self, answer: str) -> Sequence[str]:
        return (answer,)

    def is_valid(self, answer: str) -> bool:
        return answer in self.labels

    def is_represented_by(self, expected: Sequence[str]) -> bool:
        """Not if they lack the labels of most rows, and twice as many as a random sample would."""
        if not any(self.counts):
            return True
        usual, scored = sum(self.counts) / sum(map(bool, self.counts)), set(expected)
        counts = [count or usual for count in self.counts]  # An earlier run's label may have no row in this one.
        shares = {label: count / sum(counts) for label, count in zip(self.labels, counts, strict=False)}
        by_chance = sum(share * (1 - share) ** len(expected) for share in shares.values())
        return sum(share for label, share in shares.items() if label not in scored) <= max(0.5, 2 * by_chance)

    def answer_limits(self, lengths: Sequence[int]) -> list[int]:
        return [max(lengths) + 4] * len(lengths)

    def instruction(self) -> tuple[str, Sequence[str]]:
        return f"Classify the message. Answer with one of these labels: {', '.join(self.labels)}", self.labels

    def linear_answers(self, trained: Any, known: list[str], asked: Any) -> list[str]:
        if len(set(known)) == 1:
            return known[:1] * asked.shape[0]
        return list(fit_classifier(trained, known, balanced=self.has_rare_label).predict(asked).tolist())

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        per_label = label_scores([[each] for each in eval_set.expected], [[each] for each in after.answers])
        return {
            "per_label": per_label,
            "macro_f1": MACRO_F1(eval_set.questions, after.answers).score,
            "accuracy": ACCURACY(eval_set.questions, after.answers).score,
            "labels": self._confusions(eval_set.expected, after.answers),
            **confidence_details(eval_set, after),
        }

    def _confusions(self, expected: Sequence[str], answers: Sequence[str]) -> dict[str, Any]:
        valid, (majority, count) = {*self.labels, *expected}, Counter(expected).most_common(1)[0]
        pairs = zip(expected, answers, strict=True)
        confused = Counter((due, said) for due, said in pairs if due != said and said in valid)
        return {
            "count": len(valid),
            "majority": majority,
            "majority_baseline": count / len(expected),
            "invalid": sum(answer not in valid for answer in answers) / len(answers),
            "confused": [[*pair, times] for pair, times in confused.most_common(5)],
        }

    def findings(self, eval_set: EvalSet, details: dict[str, Any]) -> Iterator[Reason]:
        rows = max(1, sum(self.counts))
        shares = {label: count / rows for label, count in zip(self.labels, self.counts, strict=False)}
        rare = [each for each in details["per_label"] if 0 < shares.get(each["label"], 0) < 0.5 / len(shares)]
        missed = [each["label"] for each in rare if not each["recall"]]
        if self.has_rare_label and missed and details["accuracy"] > 0.5:
            finding = f"It finds none of the rows of a rare label, which has only {shares[missed[0]]:.1%} of the data"
            advice = "Add rows with that label, leave out some with the common ones, or train for more --epochs."
            yield Reason("rare_label", finding, advice, f": {missed[0]!r}", explains=True)
        scored = set(eval_set.expected)
        untested = [label for label, count in zip(self.labels, self.counts, strict=False) if count != 1]
        untested = [label for label in untested if label not in scored]
        if untested and 2 * len(untested) >= len(self.labels) and len(eval_set.questions) >= FEWEST_ROWS:
            finding = f"The score says nothing about {len(untested):,} of the {len(self.labels):,} labels"
            example, advice = f", such as {untested[0]!r:.50}, which no scored row has", "Score it on rows of each."
            yield Reason("untested_labels", finding, advice, example, explains=len(scored) == 1)

    def rows_to_add(self, eval_set: EvalSet) -> str | None:
        fewest = min(Counter(eval_set.expected).values(), default=FEWEST_OF_A_LABEL)
        if not self.has_rare_label or fewest >= FEWEST_OF_A_LABEL:
            return None
        return f"The rarest label has only {counted(fewest, 'scored row')}. Add rows with the rare labels."

    def doubts(self, eval_set: EvalSet) -> list[Doubt]:
        return eval_set.features.doubts(eval_set.known_answers) if eval_set.features else []


TASK = Labels
