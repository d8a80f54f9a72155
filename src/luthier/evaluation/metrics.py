"""`--metric`: a task's own, a function in the user's file, or a model as the judge."""

import inspect
import math
import runpy
from collections.abc import Sequence

from luthier.errors import InputError, did_you_mean, first_line
from luthier.generation.completer import JUDGE_KEY, open_completer
from luthier.recipe.schema import Teacher
from luthier.tasks import built_in_metrics
from luthier.tasks.scores import Metric, Question

WHICH_IS_BETTER = (
    "Which reply to the message is better?\n\n<message>\n{}\n</message>\n\n<A>\n{}\n</A>\n\n<B>\n{}\n</B>\n\n"
    "Answer with the letter A or B, and nothing else."
)


def _judge(name: str) -> Metric:
    """It compares each answer with the expected one in both orders, since judges favour a place."""
    completer = open_completer(Teacher(name=name), JUDGE_KEY, f"--metric judge:{name}")
    prefers_a: dict[str, bool] = {}

    def score_rows(questions: Sequence[Question], answers: Sequence[str]) -> list[float]:
        orders = [
            [WHICH_IS_BETTER.format(row.message, *pair) for pair in ((answer, row.expected), (row.expected, answer))]
            for row, answer in zip(questions, answers, strict=True)
        ]
        new = list({text for first, second in orders if first != second for text in (first, second)} - prefers_a.keys())
        prefers_a.update((text, a > b) for text, (a, b) in zip(new, completer.choose(new, "AB", "A or B"), strict=True))
        return [
            0.5 if first == second else (prefers_a[first] + (not prefers_a[second])) / 2 for first, second in orders
        ]

    return Metric("judge", "The share of wins against the expected answer", score_rows)


def _users_metric(given: str) -> Metric:
    file, _, name = given.rpartition(":")
    place, usage = f"--metric {given}", f"Write it as: def {name}(answer, expected) -> float"
    try:
        defined = runpy.run_path(file)
    except Exception as error:  # It is the user's program.
        cause = f"cannot be loaded ({type(error).__name__}: {first_line(error)})."
        raise InputError(place, cause, key="eval.metric") from error
    if not callable(function := defined.get(name)):
        raise InputError(place, f"the file has no function {name}.", did_you_mean(name, defined), key="eval.metric")
    signature = inspect.signature(function)
    takes_prompt = "prompt" in signature.parameters

    def arguments(prompt: str, answer: str, expected: str) -> inspect.BoundArguments:
        texts = {"answer": answer, "expected": expected} | ({"prompt": prompt} if takes_prompt else {})
        if texts.keys() <= signature.parameters.keys() or takes_prompt:
            return signature.bind(**texts)
        return signature.bind(answer, expected)

    try:
        arguments("", "", "")
    except TypeError:
        raise InputError(place, f"takes {signature}.", usage, key="eval.metric") from None

    def score(question: Question, answer: str) -> float:
        bound = arguments(question.message, answer, question.expected)
        try:
            if math.isfinite(value := float(function(*bound.args, **bound.kwargs))):
                return value
            cause = f"it gave {value}"
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(place, f"failed on the answer {answer!r:.80} to {question.message!r:.80} ({cause}).")

    return Metric(name, name, lambda questions, answers: list(map(score, questions, answers)), is_share=False)


def metric_named(given: str | None) -> Metric | None:
    """This runs the user's file, if it names one."""
    if not given:
        return None
    if given.startswith("judge:"):
        return _judge(given.removeprefix("judge:"))
    return built_in_metrics().get(given) or _users_metric(given)


def require_something_to_score(metric: Metric, expected: Sequence[str]) -> None:
    """Or every model would get full marks."""
    if metric.needs and expected and not any(map(metric.needs[0], expected)):
        cause = f"none of the expected answers {metric.needs[1]}."
        raise InputError(f"--metric {metric.name}", cause, "Leave it out.", key="eval.metric")
