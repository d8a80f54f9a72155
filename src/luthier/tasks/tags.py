"""Each row has any number of tags. They are trained in alphabetical order, so that a set has one spelling."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from luthier.tasks.confidence import confidence_details
from luthier.tasks.labels import MOST_LABELS, label_scores, typing_errors
from luthier.tasks.linear import fit_classifier
from luthier.tasks.scores import Metric, Values, row_by_row
from luthier.tasks.task import Answers, EvalSet, Outputs, Task, TrainsLike

NO_TAGS = "(none)"
MOST_IN_BASELINE = 100


def tags_text(tags: Iterable[str]) -> str:
    return ", ".join(sorted(set(tags), key=str.casefold)) or NO_TAGS


def tags_in(answer: str) -> list[str]:
    parts = dict.fromkeys(part.strip() for part in answer.split(","))
    return [part for part in parts if part not in ("", NO_TAGS)]


def _commonest(answers: Iterable[str], count: int) -> list[str]:
    return [tag for tag, _ in Counter(tag for answer in answers for tag in tags_in(answer)).most_common(count)]


def _counts(answer: str, expected: str) -> tuple[int, int]:
    """Twice the tags that are right, and the tags that are due and given."""
    given, due = set(tags_in(answer.casefold())), set(tags_in(expected.casefold()))
    return 2 * len(due & given), len(due) + len(given)


def _micro_f1(rows: Values) -> float:
    right, mentioned = rows.sum(0)
    return float(right / mentioned) if mentioned else 1.0


MICRO_F1 = Metric("micro_f1", "Micro F1", row_by_row(_counts), _micro_f1, lambda rows: max(1, sum(rows[:, 1] > 0)))


@dataclass(frozen=True)
class Tags(Task):
    tags: tuple[str, ...] = ()
    is_closed: bool = False
    may_be_none: bool = True

    kind = "tags"
    title = "tags"
    rank = 10
    metrics = (MICRO_F1,)
    longest_answer = 128
    has_short_answers = True
    invalid_answers = "have a tag that the data lacks"
    suits_an_encoder = True

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        return answers.are_tags

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        return None if answers.are_tags else "tags need a column of their own, or one 0/1 column for each tag."

    @classmethod
    def of(cls, answers: Answers) -> Self:
        tags = sorted({tag for answer in answers.counts for tag in tags_in(answer)}, key=str.casefold)
        return cls(tuple(tags), answers.is_complete and 0 < len(tags) <= MOST_LABELS, NO_TAGS in answers.counts)

    def accepts(self, answers: Answers) -> bool:
        return answers.are_tags or answers.share(self.is_valid) == 1

    def inheriting(self, earlier: Self) -> Self:
        tags = tuple(sorted({*self.tags, *earlier.tags}, key=str.casefold))
        return replace(self, tags=tags, may_be_none=self.may_be_none or earlier.may_be_none)

    def remarks(self, answers: Answers, earlier: Task | None) -> Iterator[str]:
        counts = Counter[str]()
        for answer, rows in answers.counts.items():
            counts.update(dict.fromkeys(tags_in(answer), rows))
        return typing_errors(counts, earlier, "tags")

    @property
    def description(self) -> str:
        return f"any of {len(self.tags):,} tags"

    @property
    def trains_like(self) -> TrainsLike:
        return "labels"

    @property
    def reward(self) -> str:
        return "exact"

    @property
    def constraint(self) -> str | None:
        if not self.is_closed:
            return None
        tag = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", each) for each in self.tags)
        return rf"\(none\)|({tag})(, ({tag})){{0,{min(len(self.tags), 20) - 1}}}"

    @property
    def names(self) -> Sequence[str]:
        return self.tags

    @property
    def reading_hints(self) -> dict[str, Any]:
        return {"known_tags": tuple(self.tags)}

    def is_right(self, answer: str, expected: str) -> bool:
        return set(tags_in(answer.casefold())) == set(tags_in(expected.casefold()))

    def labels_in(self, answer: str) -> Sequence[str]:
        return tags_in(answer)

    def is_valid(self, answer: str) -> bool:
        return set(tags_in(answer)) <= set(self.tags)

    def prediction(self, answer: str) -> list[str]:
        return tags_in(answer)

    def instruction(self) -> tuple[str, Sequence[str]]:
        listed = ", ".join(self.tags[:MOST_LABELS])
        return f"List the tags that fit the message, with commas between them, or {NO_TAGS}. Tags: {listed}", ()

    def linear_answers(self, trained: Any, known: list[str], asked: Any) -> list[str]:
        rows, found = list(map(tags_in, known)), [list[str]() for _ in range(asked.shape[0])]
        for tag in _commonest(known, MOST_IN_BASELINE):
            has_it = [tag in tags for tags in rows]
            chosen = np.ones(len(found), bool)
            if not all(has_it):
                chosen = fit_classifier(trained, has_it, balanced=True).predict(asked)
            for row in np.flatnonzero(chosen):
                found[row].append(tag)
        return list(map(tags_text, found))

    def baseline_answers(self, eval_set: EvalSet) -> dict[str, list[str]]:
        # "No tags" may be the commonest answer, and scores nothing.
        return {"majority": [tags_text(_commonest(eval_set.known_answers, 1))] * len(eval_set.questions)}

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        spellings = {tag.casefold(): tag for tag in self.tags}
        expected, given = (
            [{spellings.get(tag.casefold(), tag) for tag in tags_in(each)} for each in answers]
            for answers in (eval_set.expected, after.answers)
        )
        per_label = label_scores(list(map(list, expected)), list(map(list, given)))
        return {
            "per_label": per_label,
            "macro_f1": float(np.mean([each["f1"] for each in per_label] or [1.0])),
            "same_tags": float(np.mean([due == found for due, found in zip(expected, given, strict=True)])),
            **confidence_details(eval_set, after),
        }


TASK = Tags
