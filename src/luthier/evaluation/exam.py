"""The rows that a model is scored on, the kind of task that they are, and the trained rows to set beside them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.evaluation.samples import last_message, split_at_answer
from luthier.generation.answer_kinds import MOST_LABELS, are_numbers
from luthier.generation.prompting import Prompting, reply_text
from luthier.generation.reading import calls_in, ends_in_number, fields_of
from luthier.runs.results import TaskKind
from luthier.sequences.example import Example

ANSWER_TOKENS = 16_000
"""What one model may write for all rows together, which bounds the time for long answers."""
LONGEST_ANSWER = {"labels": 40, "json": 512, "tool_calls": 512, "number": 512, "text": 64}
LONGEST_LABEL, LONGEST_PRECEDENT, SPARE_TOKENS, MOST_OF_ONE_KIND = 120, 2000, 16, 0.9


class Precedent(NamedTuple):
    """A trained row, as text."""

    message: str
    answer: str


class Question(NamedTuple):
    number: int
    """Among the examples."""
    prompt: list[int]
    message: str
    expected: str
    limit: int
    """Of an answer's tokens. Where free text is longer, only its beginning is expected."""
    has_room: bool
    """Whether an answer may be twice as long as the expected one."""


@dataclass
class Exam:
    kind: TaskKind
    questions: list[Question]
    precedents: list[Precedent]
    examples: int
    """Of which the questions may be only some."""
    unasked_labels: tuple[str, ...] = ()
    comparisons: Sequence[Sequence[int]] = ()
    """Of preferences: the good example and the bad one."""
    names: Sequence[str] = ()
    """A digest of each comparison's question and answers, by which another run's exam knows it."""
    trained_comparisons: Sequence[bool] = ()
    lengths: Sequence[float] = ()
    by_shift: bool = False
    """Whether an answer's reward is how much likelier training made it, as for DPO and KTO."""
    majority_rewards: Sequence[float | None] = ()
    """What the commonest expected answer earns on each question."""

    @property
    def labels(self) -> list[str]:
        answers = [each.answer for each in self.precedents] + [each.expected for each in self.questions]
        return sorted({*answers, *self.unasked_labels}) if self.kind == "labels" else []

    def were_trained(self) -> list[bool]:
        """Whether each question, or each comparison's good answer, is a trained row, word for word."""
        if self.kind == "preference":
            return list(self.trained_comparisons)
        trained = set(self.precedents)
        return [Precedent(each.message, each.expected) in trained for each in self.questions]

    def only(self, places: Sequence[int] | None) -> "Exam":
        """With just the questions at these places, or with all."""
        if places is None:
            return self
        return replace(self, questions=[self.questions[at] for at in places], unasked_labels=tuple(self.labels))

    def labels_answered(self, answers: list[str]) -> list[str] | None:
        """The answers, if they are labels and there is one for every example."""
        return answers if self.kind == "labels" and len(answers) == self.examples else None


def _split(example: Example, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """At the last answer; or at the last tool call, since the answer after that only retells its result."""
    answers = [(start, end) for start, end, trained in example.spans() if trained]
    for start, end in reversed(answers) if len(answers) > 1 else ():
        if calls_in(vocabulary.decode(example.tokens[start:end])):
            return example.tokens[:start].tolist(), example.tokens[start:end].tolist()
    return split_at_answer(example)


def precedents_of(examples: Iterable[Example], prompting: Prompting, vocabulary: Vocabulary) -> list[Precedent]:
    pairs = (_split(example, vocabulary) for example in (examples if prompting.answers_prompts else ()))
    return [
        Precedent(
            last_message(prompt, prompting, vocabulary)[:LONGEST_PRECEDENT],
            reply_text(vocabulary, answer, prompting.stop_tokens).strip()[:LONGEST_PRECEDENT],
        )
        for prompt, answer in pairs
    ]


def kind_of(answers: Sequence[str]) -> TaskKind:
    def share(holds: Iterable[object]) -> float:
        return sum(map(bool, holds)) / len(answers)

    distinct = list(set(answers))
    if share(map(calls_in, answers)) >= 0.5:
        return "tool_calls"
    if share(fields_of(each) is not None for each in answers) >= MOST_OF_ONE_KIND:
        return "json"
    are_few = 2 <= len(distinct) <= min(MOST_LABELS, len(answers) / 2)
    if are_few and max(map(len, distinct)) <= LONGEST_LABEL and not are_numbers(distinct):
        return "labels"
    return "number" if share(map(ends_in_number, answers)) >= MOST_OF_ONE_KIND else "text"


class Extent(NamedTuple):
    """How much may be generated."""

    tokens: float = ANSWER_TOKENS
    label_rows: float = 1000
    limit: int | None = None
    """For every answer, in place of one that follows the expected answer's length."""
    rows: float = np.inf


def set_exam(
    examples: Sequence[Example],
    precedents: list[Precedent],
    prompting: Prompting,
    vocabulary: Vocabulary,
    extent: Extent,
) -> Exam:
    if not prompting.answers_prompts:
        return Exam("tokens", [], [], len(examples))
    pairs, stops = [_split(example, vocabulary) for example in examples], prompting.stop_tokens
    expected = [reply_text(vocabulary, answer, stops).strip() for _, answer in pairs]
    # Trained answers tell the kind better than a few rows can, unless these rows are of another task.
    kind, together = kind_of(expected), kind_of(expected + [each.answer for each in precedents])
    is_known = np.isin(expected, [each.answer for each in precedents]).mean() > 0.5
    kind = together if together == "labels" and is_known else kind
    wanted = [2 * len(answer) + SPARE_TOKENS for _, answer in pairs]
    if kind == "labels":
        wanted = [max(len(answer) for _, answer in pairs) + 4] * len(pairs)
    limits = [extent.limit or min(each, LONGEST_ANSWER[kind]) for each in wanted]
    order = np.random.default_rng(0).permutation(len(pairs))
    affordable = int((np.cumsum(np.array(limits)[order]) <= extent.tokens).sum())
    count = int(min(len(order), extent.rows, extent.label_rows if kind == "labels" else affordable))
    questions = []
    for at in sorted(order[:count].tolist()):
        prompt, answer = pairs[at]
        is_cut = kind == "text" and extent.limit is None and len(answer) > limits[at]
        text = vocabulary.decode(answer[: limits[at]]).strip() if is_cut else expected[at]
        message = last_message(prompt, prompting, vocabulary)
        questions.append(Question(at, prompt, message, text, limits[at], limits[at] >= wanted[at]))
    return Exam(kind, questions, precedents, len(examples))
