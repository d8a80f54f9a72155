"""From held-out rows, which are tokens, to the eval set: what to ask a model, and what it should answer."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.split import Keys
from luthier.data.pictures import pictures_in, with_names
from luthier.errors import InputError
from luthier.generation.prompting import Prompting, reply_text
from luthier.model.scoring import Scores
from luthier.runs.results import SampleAnswer, WorstExample
from luthier.sequences.rows import Example, Group, Pair, Prompt, examples_of
from luthier.storage import bytes_key, text_key
from luthier.tasks import choose_task
from luthier.tasks.linear import longest_to_read
from luthier.tasks.scores import Question
from luthier.tasks.task import Answers, EvalSet, Form, Item, Outputs, Task, TrainingRow

TEXT_PROMPT_TOKENS, LONGEST_TRAINING_TEXT, WORST_SHOWN = 24, 2000, 5
Each = TypeVar("Each")


class AnswerBudget(NamedTuple):
    """How much one model may generate."""

    tokens: float = 16_000
    """For all rows together, unless the task's answers are short."""
    rows: float = math.inf
    limit: int | None = None
    """For every answer, in place of one that follows the expected answer's length."""


def evenly(items: Sequence[Each], count: int) -> list[Each]:
    """Up to `count` of them. They are evenly spaced, since files are often sorted by label."""
    count = min(count, len(items))
    return [items[len(items) * index // count] for index in range(count)]


def split_at_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the last answer, and those of it. In plain text, the beginning serves as the prompt."""
    start, end = example.last_answer if len(example.trained) else (len(example), len(example))
    start = max(1, min(TEXT_PROMPT_TOKENS, end // 2)) if start == 1 else start
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()


@dataclass(frozen=True)
class Decoder:
    """Turns a model's tokens back into the text that a person would quote."""

    prompting: Prompting
    vocabulary: Vocabulary

    def answer(self, tokens: Sequence[int]) -> str:
        return reply_text(self.vocabulary, tokens, self.prompting.stop_tokens).strip()

    def message(self, prompt: Sequence[int]) -> str:
        return self.prompting.message(prompt, self.vocabulary)

    def texts(self, group: Group) -> TrainingRow:
        prompt, answer = split_at_answer(group.examples[0])
        expected = group.asked.expected or "" if isinstance(group, Prompt) else self.answer(answer)
        return TrainingRow(self.message(prompt), expected)

    def key(self, group: Group) -> int:
        """Rows that were stored without their keys are known by their last message."""
        if group.key or not self.prompting.answers_prompts:
            return group.key or bytes_key(group.examples[0].tokens, group.examples[0].weights)
        return text_key(self.texts(group).message)

    def training_rows(self, groups: Iterable[Group]) -> list[TrainingRow]:
        good = (group for group in groups if not isinstance(group, Pair) or group.are_good[0])
        rows = list(map(self.texts, good if self.prompting.answers_prompts else ()))
        longest = 2 * longest_to_read([row.message for row in rows])  # More, so that a baseline can tell that it cuts.
        return [TrainingRow(row.message[:longest], row.answer[:LONGEST_TRAINING_TEXT]) for row in rows]


class _Turn(NamedTuple):
    """An answer that may be asked for."""

    item: int
    prompt: list[int]
    answer: list[int]


def _turns(task: Task, groups: Sequence[Group], items: Sequence[Item]) -> list[_Turn]:
    examples, turns = examples_of(groups), list[_Turn]()
    # Of a pair only the first answer is asked for, and plain text among conversations has no prompt to ask.
    firsts = [at for at, item in enumerate(items) if at == 0 or item.group != items[at - 1].group]
    for at in [at for at in firsts if not examples[items[at].example].weights[1:2].any()] or firsts:
        example = examples[items[at].example]
        if task.scores_every_turn:
            answers = [(start, end) for start, end, is_trained in example.spans() if is_trained]
            turns += [_Turn(at, example.tokens[:a].tolist(), example.tokens[a:b].tolist()) for a, b in answers]
        else:
            turns.append(_Turn(at, *split_at_answer(example)))
    return turns if task.form != "feedback" else list({tuple(turn.prompt): turn for turn in turns}.values())


def _questions(
    task: Task, groups: Sequence[Group], items: Sequence[Item], decoder: Decoder, budget: AnswerBudget
) -> list[Question]:
    turns = _turns(task, groups, items)
    wanted = task.answer_limits([len(turn.answer) for turn in turns])
    limits = [budget.limit or min(each, task.longest_answer) for each in wanted]
    tokens_by_key: dict[int, int] = {}
    for turn, limit in zip(turns, limits, strict=True):
        tokens_by_key[items[turn.item].key] = tokens_by_key.get(items[turn.item].key, 0) + limit
    keys = sorted(tokens_by_key)  # They are hashes, so the first are a random sample.
    if task.form != "prompts":
        affordable = (np.cumsum([tokens_by_key[key] for key in keys]) <= budget.tokens).sum()
        keys = keys[: int(min(budget.rows, task.most_questions, len(keys) if task.has_short_answers else affordable))]
    chosen, questions = set(keys), []
    for turn, limit, room in zip(turns, limits, wanted, strict=True):
        item = items[turn.item]
        if item.key in chosen:
            is_cut = task.scores_beginnings and budget.limit is None
            group, expected = groups[item.group], decoder.answer(turn.answer[: limit if is_cut else None])
            expected = group.asked.expected or "" if isinstance(group, Prompt) else expected
            message = decoder.message(turn.prompt)
            questions.append(Question(turn.item, turn.prompt, message, expected, limit, limit >= room, item.key))
    return questions


def build_eval_set(
    task: Task, groups: Sequence[Group], decoder: Decoder, trained: Keys, budget: AnswerBudget
) -> EvalSet:
    """Rows whose prompts were `trained` are left out, unless there are no others."""
    groups, items = list(groups), list[Item]()
    for number, group in enumerate(groups):
        key, sides = decoder.key(group), group.are_good if isinstance(group, Pair) else [None] * len(group.examples)
        for example, is_good in zip(group.examples, sides, strict=True):
            items.append(Item(key, len(items), number, float(example.weights.sum()), is_good))
    were_trained = np.isin(np.array([item.key for item in items], np.uint64), trained)
    trained_rows = len({item.key for item, was in zip(items, were_trained, strict=True) if was})
    if not were_trained.all():
        items = [item for item, was in zip(items, were_trained, strict=True) if not was]
    questions = _questions(task, groups, items, decoder, budget)
    return EvalSet(task, items, questions, trained_rows=trained_rows, is_all_trained=bool(were_trained.all()))


def rows_in_score(groups: Sequence[Group]) -> int:
    """Rows with the same prompt count as one, and so do a good and a bad answer that are set against each other."""
    singles = Counter(each.are_good for each in groups if isinstance(each, Pair) and len(each.are_good) == 1)
    compared = len(groups) - singles.total() + min(singles[True,], singles[False,])
    return min(compared, len({group.key for group in groups}))


def task_of(groups: Sequence[Group], decoder: Decoder, named: str | None = None) -> Task:
    """For rows of which only the tokens are left."""
    form: Form = "answers" if decoder.prompting.answers_prompts else "plain text"
    form = "feedback" if isinstance(groups[0], Pair) else "prompts" if isinstance(groups[0], Prompt) else form
    answers = Answers(Counter(decoder.texts(each).answer for each in groups), form)
    answers.are_episodes = isinstance(groups[0], Prompt) and bool(groups[0].asked.turns)
    return choose_task(answers, named, decoder.prompting.task)


def sample_answers(eval_set: EvalSet, outputs: Outputs, count: int) -> list[SampleAnswer]:
    """A few answers to read beside the scores."""
    last_of_row = list({question.key: at for at, question in enumerate(eval_set.questions)}.values())
    if eval_set.task.scores_every_turn:
        last_of_row = list(range(len(eval_set.questions)))
    samples: list[SampleAnswer] = []
    for at in evenly(last_of_row, count):
        question, answer = eval_set.questions[at], outputs.answers[at] + ("" if outputs.ended[at] else "…")
        samples.append({"prompt": with_names(question.message), "expected": question.expected, "answer": answer})
    return samples


def worst_examples(
    groups: Sequence[Group], scores: Scores, decoder: Decoder, answers: dict[int, str]
) -> list[WorstExample]:
    """Those with the highest loss. `answers` are the model's, by example, as far as they are known."""
    worst: list[WorstExample] = []
    for at in np.argsort(-scores.losses)[:WORST_SHOWN].tolist():
        prompt, expected = decoder.texts(groups[at])
        worst.append({"prompt": with_names(prompt), "expected": expected, "loss": float(scores.losses[at])})
        if at in answers:
            worst[-1]["answer"] = answers[at]
        if pictures := pictures_in([prompt]):
            with suppress(InputError):  # A picture that has been moved since should not cost the verdict.
                worst[-1]["thumbnails"] = [each.thumbnail() for each in pictures[:2]]
    return worst
