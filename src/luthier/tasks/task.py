"""The base class of tasks, and what they score: an eval set, and a model's outputs on it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from luthier.tasks.linear import Doubt, TextFeatures
from luthier.tasks.scores import Metric, Question, RowScores

Form = Literal["answers", "plain text", "feedback", "prompts"]
TrainsLike = Literal["labels", "json", "text"]
Places = NDArray[np.intp]
MOSTLY = 0.9


@dataclass
class Answers:
    """What a task is decided from: the answers in the data, as text."""

    counts: Counter[str]
    form: Form = "answers"
    is_complete: bool = True
    """Whether these are all that the data has."""
    column_words: Sequence[str] = ()
    """The words in the name of their column."""
    are_tags: bool = False
    follow_pictures_alone: bool = False
    are_episodes: bool = False

    def share(self, holds: Callable[[str], object]) -> float:
        return sum(count for text, count in self.counts.items() if holds(text)) / max(1, self.counts.total())


class TrainingRow(NamedTuple):
    message: str
    answer: str


class Item(NamedTuple):
    """One example of an eval set, whether or not its answer is generated."""

    key: int
    example: int
    group: int
    """These two are its places among the examples and the groups that the eval set was built from."""
    weight: float
    is_good: bool | None = None


@dataclass
class Outputs:
    """What one model made of an eval set."""

    answers: list[str]
    ended: list[bool]
    losses: list[float] = field(default_factory=list)
    token_accuracies: list[float] = field(default_factory=list)
    """These two are for every item, and the others for every question."""
    rewards: list[float | None] = field(default_factory=list)
    constant_rewards: list[float | None] = field(default_factory=list)
    """What the commonest expected answer earned."""
    episodes: list[dict[str, float]] = field(default_factory=list)
    """Of each, whether it succeeded, its calls and turns, and whether it met a limit."""
    prompted: list[str] = field(default_factory=list)
    """Its answers when the prompt explains the task."""
    general: list[str] = field(default_factory=list)
    """Its answers to the general prompts that measure forgetting."""
    places: list[int] | None = None
    """Which of the questions it was asked, if not all."""
    confidences: list[float] = field(default_factory=list)
    """For each answer, the chance that it is right. It is the model's own, unless `is_calibrated`."""
    is_calibrated: bool = False
    nearness: list[float] = field(default_factory=list)
    """From an encoder of labels: the cosine between each text and its label."""


@dataclass
class EvalSet:
    """The rows that a model is scored on, and some training rows for the baselines."""

    task: "Task"
    items: list[Item]
    questions: list[Question]
    training_rows: list[TrainingRow] = field(default_factory=list)
    trained_rows: int = 0
    """How many of the given rows the model was trained on. They are left out, unless that is all of them."""
    is_all_trained: bool = False
    folds: list[int] = field(default_factory=list)
    """In cross-validation, each question's fold. The training rows are then the questions, in their order."""
    by_embeddings: list[str] = field(default_factory=list)
    """The answers of the `embeddings` baseline, if it could be had."""
    no_embeddings: str = ""
    """Why it could not."""
    were_known: bool = False
    """Whether these are the rows that an earlier run had right in cross-validation."""

    def parts(self) -> Iterator[tuple[Places, Places]]:
        """The questions, with the training rows that may be learnt from to answer them: all at once, or by fold."""
        folds = np.array(self.folds)
        for fold in np.unique(folds):
            yield np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if not self.folds:
            yield np.arange(len(self.questions)), np.arange(len(self.training_rows))

    def linear_answers(self, trained: Any, asked: Any) -> list[str]:
        """Those of the task's linear model, from a row of features for each training row and each question."""
        answers, known = np.empty(len(self.questions), object), np.array(self.known_answers, object)
        for questions, rows in self.parts():
            answers[questions] = self.task.linear_answers(trained[rows], known[rows].tolist(), asked[questions])
        return list(answers)

    def answered_in(self, outputs: Outputs) -> list[Question]:
        return self.questions if outputs.places is None else [self.questions[at] for at in outputs.places]

    def answers_by_example(self, outputs: Outputs) -> dict[int, str]:
        return {self.items[x.number].example: answer for x, answer in zip(self.questions, outputs.answers, strict=True)}

    @property
    def expected(self) -> list[str]:
        return [each.expected for each in self.questions]

    @property
    def known_answers(self) -> list[str]:
        return [each.answer for each in self.training_rows] or self.expected

    @property
    def has_pictures(self) -> bool:
        return any(min(each.prompt, default=0) < 0 for each in self.questions)

    @cached_property
    def features(self) -> TextFeatures | None:
        if not (self.training_rows and self.questions) or self.has_pictures:
            return None
        return TextFeatures([each.message for each in self.training_rows], [each.message for each in self.questions])


class Reason(NamedTuple):
    """One finding of a verdict. Only its example may quote a row or an answer, so that the rest can be published."""

    code: str
    finding: str
    advice: str = ""
    example: str = ""
    explains: bool = False
    """Whether it is the cause of a poor result, so that its advice replaces the general one."""

    def __str__(self) -> str:
        return f"{self.finding}{self.example}. {self.advice}".rstrip()


@dataclass(frozen=True)
class Task:
    """A subclass needs the first four attributes and `fits`. Its fields are stored with the model, as JSON."""

    kind: ClassVar[str]
    title: ClassVar[str]
    rank: ClassVar[int]
    """Detection tries the lowest first."""
    metrics: ClassVar[tuple[Metric, ...]]
    form: ClassVar[Form] = "answers"
    longest_answer: ClassVar[int] = 512
    """In tokens."""
    most_questions: ClassVar[float] = math.inf
    """Where the score needs no generated answers, a few are still written for people to read."""
    has_short_answers: ClassVar[bool] = False
    """Then every row is answered, however many there are."""
    has_long_rows: ClassVar[bool] = False
    """Such rows take longer to score and each says more, so fewer are held out."""
    scores_beginnings: ClassVar[bool] = False
    scores_every_turn: ClassVar[bool] = False
    must_beat: ClassVar[str | None] = "majority"
    """The baseline that a better model has to beat."""
    loss_counts: ClassVar[Literal["never", "when it rises", "always"]] = "when it rises"
    """When the held-out loss decides the verdict."""
    shows_damage: ClassVar[bool] = True
    """Whether empty, endless or ever equal answers mean that the model is broken."""
    invalid_answers: ClassVar[str] = ""
    """What the verdict says of the answers that `is_valid` refuses."""
    suits_an_encoder: ClassVar[bool] = False
    """Such a task needs nothing written. It has `linear_answers`, and a confidence that is calibrated."""

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        """Whether these answers are detected as this task."""
        return True

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        """Why `--task` cannot name it for these answers."""
        return None

    @classmethod
    def of(cls, answers: Answers) -> Self:
        return cls()

    def accepts(self, answers: Answers) -> bool:
        """Whether these answers, perhaps very few, are more of the same task."""
        return self.fits(answers)

    def inheriting(self, earlier: Self) -> Self:
        """The task of a model that has learnt `earlier` before it."""
        return self

    def remarks(self, answers: Answers, earlier: "Task | None") -> Iterator[str]:
        """What the plan should say about the answers that it was made from."""
        return iter(())

    def stored(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @property
    def description(self) -> str:
        return self.title

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    def margin_of_error(self, rows: int) -> float:
        """Half the width of the score's 95% interval on so many rows, at worst."""
        return 0.98 / math.sqrt(rows + 3.84)

    @property
    def trains_like(self) -> TrainsLike:
        """Which training defaults suit it."""
        return "text"

    @property
    def reward(self) -> str | None:
        """The built-in reward that checks its answers."""
        return None

    @property
    def choices(self) -> Sequence[str]:
        """The only answers that a trained model may give, if they can be listed."""
        return ()

    @property
    def names(self) -> Sequence[str]:
        """The labels or tags, each of which has a probability."""
        return ()

    def is_represented_by(self, expected: Sequence[str]) -> bool:
        """Whether rows with these answers could be a fair sample of the task."""
        return True

    @property
    def reading_hints(self) -> dict[str, Any]:
        """The data settings by which more rows are read as this task's own were."""
        return {"known_labels": tuple(self.names)}

    @property
    def constraint(self) -> dict[str, Any] | str | None:
        """Otherwise a JSON Schema or a regular expression that its answers are held to."""
        return None

    def goes_on_with(self, earlier: "Task | None") -> bool:
        """Whether it is that task, perhaps with more labels."""
        return earlier is not None and earlier.kind == self.kind and set(earlier.names) <= set(self.names)

    def labels_in(self, answer: str) -> Sequence[str]:
        """What the split should have on both sides."""
        return ()

    def is_valid(self, answer: str) -> bool:
        return True

    def is_right(self, answer: str, expected: str) -> bool:
        """What a confidence is the chance of."""
        return answer == expected

    def is_same(self, answer: str, other: str) -> bool:
        """Whether two answers differ by no more than rounding would explain."""
        return answer == other

    def prediction(self, answer: str) -> Any:
        """An answer as `predict` gives it."""
        return answer

    def answer_limits(self, lengths: Sequence[int]) -> list[int]:
        """The tokens within which a sound answer ends, given those of the expected ones."""
        return [2 * length + 16 for length in lengths]

    def instruction(self) -> tuple[str, Sequence[str]] | None:
        """What a person would write before the message, and any answers to choose from. `None` for examples."""
        return None

    def scores(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> RowScores:
        return metric(eval_set.answered_in(outputs), outputs.answers)

    def linear_answers(self, trained: Any, known: list[str], asked: Any) -> list[str]:
        """The answers for the `asked` features, by a linear model of the `trained` ones and their `known` answers."""
        raise NotImplementedError

    def baseline_answers(self, eval_set: EvalSet) -> dict[str, list[str]]:
        return {"majority": [Counter(eval_set.known_answers).most_common(1)[0][0]] * len(eval_set.questions)}

    def baselines(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> dict[str, RowScores]:
        answers = self.baseline_answers(eval_set)
        if self.suits_an_encoder and (features := eval_set.features):
            answers["linear"] = eval_set.linear_answers(features.trained, features.asked)
        if eval_set.by_embeddings:
            answers["embeddings"] = eval_set.by_embeddings
        return {name: self.scores(eval_set, replace(outputs, answers=each), metric) for name, each in answers.items()}

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        """Its further figures in the result."""
        return {}

    def findings(self, eval_set: EvalSet, details: dict[str, Any]) -> Iterator[Reason]:
        """What those figures add to the verdict."""
        return iter(())

    def rows_to_add(self, eval_set: EvalSet) -> str | None:
        """Advice for an unclear score, if more rows of just any kind would not settle it."""
        return None

    def doubts(self, eval_set: EvalSet) -> list[Doubt]:
        """The training rows whose answer is probably wrong, the surest first."""
        return []


def reading_hints(task: Task | None) -> dict[str, Any]:
    return task.reading_hints if task else {}
