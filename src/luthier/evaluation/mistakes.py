"""Where a model goes wrong: its worst examples and, for a classifier, the labels that it confuses."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.display import Progress, counting
from luthier.evaluation.samples import last_message, split_at_answer
from luthier.generation.engine import continuations
from luthier.generation.jobs import Sampling
from luthier.generation.prompting import Prompting, reply_text
from luthier.model.root import Model
from luthier.objectives.scoring import Scores
from luthier.runs.results import LabelSummary, Mistakes, WorstExample
from luthier.sequences.example import Example

MOST_LABELS, LONGEST_LABEL_TOKENS, SHOWN = 200, 24, 5


def expected_answer(example: Example, prompting: Prompting, vocabulary: Vocabulary) -> str:
    return reply_text(vocabulary, split_at_answer(example)[1], prompting.stop_tokens).strip()


def label_set(examples: Sequence[Example], prompting: Prompting, vocabulary: Vocabulary) -> list[str]:
    """The distinct answers, if they are few, short and mostly repeated. Otherwise none."""
    distinct: dict[tuple[int, ...], Example] = {}
    for example in examples if prompting.style in ("chat", "template") else ():
        answer = tuple(split_at_answer(example)[1])
        distinct[answer] = example
        if len(distinct) > MOST_LABELS or len(answer) > LONGEST_LABEL_TOKENS:
            return []
    labels = sorted({expected_answer(example, prompting, vocabulary) for example in distinct.values()})
    return labels if 2 <= len(labels) <= len(examples) / 2 else []


def answer_examples(
    model: Model,
    prompting: Prompting,
    examples: Sequence[Example],
    max_new_tokens: int,
    progress: Callable[[int], None] | None = None,
) -> list[str]:
    prompts, stops = [split_at_answer(example)[0] for example in examples], prompting.stop_tokens
    replies = continuations(model, prompts, Sampling(max_new_tokens, stop_tokens=stops), progress)
    return [reply_text(model.blueprint.vocabulary, reply, stops).strip() for reply in replies]


def _picked(text: str, pattern: re.Pattern[str]) -> str | None:
    """The last match's first group. 1,000 and 1000.0 are one number."""
    if not (matches := list(pattern.finditer(text))):
        return None
    part = (matches[-1][1 if pattern.groups else 0] or "").strip()
    if re.fullmatch(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d*)?", part):
        part = part.replace(",", "")
        return part.rstrip("0").rstrip(".") if "." in part else part
    return part


def is_right(answer: str, expected: str, pattern: re.Pattern[str] | None) -> bool:
    if pattern is None:
        return answer == expected
    picked = _picked(answer, pattern)
    return picked is not None and picked == (
        _picked(expected, pattern) or _picked(expected, re.compile(".+", re.DOTALL))
    )


@dataclass
class Analysis:
    model: Model
    prompting: Prompting
    examples: Sequence[Example]
    scores: Scores
    progress: Progress = lambda _: None

    def _expected(self, index: int) -> str:
        return expected_answer(self.examples[index], self.prompting, self.model.blueprint.vocabulary)

    def _label_answers(self, labels: Sequence[str], expected: list[str]) -> list[str]:
        """The model's answers. Greedy decoding repeats an exact match, so only the misses are generated."""
        misses, answers = np.flatnonzero(~self.scores.exact).tolist(), list(expected)
        length = max(len(self.model.blueprint.vocabulary.encode(label)) for label in labels) + 2
        missed, count_up = (
            [self.examples[at] for at in misses],
            counting(self.progress, "Answering the misses", len(misses)),
        )
        for index, answer in zip(
            misses, answer_examples(self.model, self.prompting, missed, length, count_up), strict=True
        ):
            answers[index] = answer
        return answers

    def _worst(self, answers: Sequence[str] | None) -> Iterator[WorstExample]:
        for index in np.argsort(-self.scores.losses)[:SHOWN].tolist():
            prompt = last_message(
                split_at_answer(self.examples[index])[0], self.prompting, self.model.blueprint.vocabulary
            )
            worst: WorstExample = {
                "prompt": prompt,
                "expected": self._expected(index),
                "loss": float(self.scores.losses[index]),
            }
            if answers:
                worst["answer"] = answers[index]
            yield worst

    def mistakes(self, labels: Sequence[str], answers: Sequence[str] | None = None) -> Mistakes:
        if not labels:
            return {"worst": list(self._worst(answers))}
        expected = list(map(self._expected, range(len(self.examples))))
        answers = answers or self._label_answers(labels, expected)
        return {"labels": _label_summary(labels, expected, answers), "worst": list(self._worst(answers))}


def _label_summary(labels: Sequence[str], expected: Sequence[str], answers: Sequence[str]) -> LabelSummary:
    valid, (majority, count) = {*labels, *expected}, Counter(expected).most_common(1)[0]
    confused = Counter(pair for pair in zip(expected, answers, strict=True) if pair[0] != pair[1] and pair[1] in valid)
    return {
        "count": len(valid),
        "majority": majority,
        "majority_baseline": count / len(expected),
        "invalid": sum(answer not in valid for answer in answers) / len(answers),
        "confused": [[*pair, times] for pair, times in confused.most_common(SHOWN)],
    }
