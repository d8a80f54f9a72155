"""Where a row says which of its answers is better: in two columns, in a list, or in numbered columns."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from luthier.data.rows import BadRow, Drop, ShownCell
from luthier.data.shapes import names
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, Fields, embedded_json, field, has_content
from luthier.data.shapes.weights import is_false, is_true

SIDES = (
    (names.CHOSEN, names.REJECTED),
    *(((f"good{kind}",), (f"bad{kind}",)) for kind in ("", "answer", "response", "output")),
    *(((f"better{kind}",), (f"worse{kind}",)) for kind in ("", "answer", "response")),
    (("accepted",), names.REJECTED),
    (("winner",), ("loser",)),
)
LISTS = ("answers", "responses", "completions", "outputs", "candidates", "generations")
SCORES = ("score", "overallscore", "rating", "reward", "scores", "ratings", "rewards")
RANKS = ("rank", "ranks")
WINNERS = ("winner", "preferred", "preference", "better", "best", "choice", "chosen", "betterresponseid", "label")
TIES = ("tie", "draw", "equal", "both", "neither", "same")
NUMBERED = re.compile(r"(response|answer|output|completion|reply)([a-h]|\d{1,2})")
THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
MOST_ANSWERS = 16
Rated = list[tuple[Any, float]]
"""Answers, each with a number that is higher for a better one."""


class Ratings(NamedTuple):
    columns: list[str]
    description: str
    read: Callable[[Fields], Rated]


def goodness(value: Any, column: str) -> float:
    """A score, or minus a rank."""
    if isinstance(value, str) and not isinstance(value, ShownCell) and THOUSANDS.fullmatch(value.strip()):
        raise BadRow(f"{column} is {value!r:.40}, whose comma may mark thousands or decimals; write it without one")
    try:
        number = float(value.value if isinstance(value, ShownCell) else str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadRow(f"{column} should be a number, but is {value!r:.40}")
    return -number if plain_name(column).startswith("rank") else number


def _by(column: str) -> str:
    return f"by {column}, {'lowest' if plain_name(column).startswith('rank') else 'highest'} first"


def _are_sides(evidence: Evidence, good: str, bad: str) -> bool:
    """Columns of these names may also mark a row's one answer, or say which of several won."""
    are_marks = all(is_true(value) or is_false(value) for value in (*evidence.values(good), *evidence.values(bad)))
    others = set(evidence.named((*names.ANSWERS, *names.CHATS, *names.TEXTS))) - {good, bad}
    has_others = bool(others) or any(NUMBERED.fullmatch(plain_name(each)) for each in evidence.columns)
    return not (are_marks and (has_others or plain_name(good) not in names.CHOSEN))


def _two_columns(evidence: Evidence) -> Ratings | None:
    named = evidence.settings.answer
    if named and named not in evidence.columns and named.count(",") == 1:
        found = [[evidence.chosen(name.strip(), "--answer") for name in named.split(",")]]
    else:
        first = evidence.chosen(named, "--answer") if named else None
        pairs = ((first or evidence.first(*good), evidence.first(*bad)) for good, bad in SIDES)
        found = [[good, bad] for good, bad in pairs if good and bad and good != bad and _are_sides(evidence, good, bad)]
    if not found:
        return None
    good, bad = found[0]
    return Ratings(
        found[0], f"chosen: {good}, rejected: {bad}", lambda row: [(field(row, good), 1), (field(row, bad), 0)]
    )


def _listed(value: Any, column: str) -> list[Any]:
    if not isinstance(items := embedded_json(value), list):
        raise BadRow(f"{column} should be a list, but is {value!r:.40}")
    if len(items) > MOST_ANSWERS:
        raise BadRow(f"{column} has {len(items)} answers, more than the limit of {MOST_ANSWERS} for one prompt")
    return items


def _objects(evidence: Evidence, column: str, example: Fields) -> Ratings | None:
    inner = Evidence(evidence.file, [example], evidence.settings, evidence.vocabulary)
    text, score = inner.first(*names.ANSWERS, "text", "content"), inner.first(*SCORES, *RANKS)
    if not (text and score):
        return None

    def read(row: Fields) -> Rated:
        items = _listed(field(row, column), column)
        if not all(isinstance(item, dict) for item in items):
            raise BadRow(f"{column} should be a list of objects with {text} and {score}")
        return [(field(item, text), goodness(field(item, score), score)) for item in items]

    return Ratings([column], f"answers: {column}.{text} {_by(score)}", read)


def _in_a_list(evidence: Evidence) -> Ratings | None:
    named = evidence.settings.answer
    column = evidence.chosen(named, "--answer") if named else evidence.first(*LISTS)
    if column is None or not isinstance(example := evidence.typical(column), list) or not example:
        return None
    if isinstance(example[0], dict) and (found := _objects(evidence, column, example[0])):
        return found
    scores = next((each for each in evidence.named(SCORES + RANKS) if isinstance(evidence.typical(each), list)), None)
    if scores is None:
        return None

    def read(row: Fields) -> Rated:
        answers, numbers = _listed(field(row, column), column), _listed(field(row, scores), scores)
        if len(answers) != len(numbers):
            raise BadRow(f"has {len(answers)} {column}, but {len(numbers)} {scores}")
        return [(answer, goodness(number, scores)) for answer, number in zip(answers, numbers, strict=True)]

    return Ratings([column, scores], f"answers: {column} {_by(scores)}", read)


def _with_winner(answers: dict[str, str], column: str) -> Ratings:
    def read(row: Fields) -> Rated:
        said = plain_name(str(field(row, column)).removesuffix(".0"))
        if said.startswith(TIES):
            raise Drop("a tie")
        winner = re.sub("^(model|response|answer|output|completion|reply)", "", said)
        if winner not in answers or str(row[column]).strip().startswith(("-", "\N{MINUS SIGN}")):
            raise BadRow(f"{column} should be {', '.join(answers)} or tie, but is {row[column]!r:.40}")
        return [(field(row, each), suffix == winner) for suffix, each in answers.items()]

    return Ratings([*answers.values(), column], f"answers: {', '.join(answers.values())}, won as in {column}", read)


def _numbered(evidence: Evidence) -> Ratings | None:
    answers = {found[2]: each for each in evidence.columns if (found := NUMBERED.fullmatch(plain_name(each)))}
    if len(answers) < 2:
        return None
    scores = {
        answer: column
        for suffix, answer in answers.items()
        for kind in (*SCORES, *RANKS)
        if (column := evidence.first(kind + suffix, plain_name(answer) + kind))
    }
    if len(scores) < len(answers):
        return _with_winner(answers, winner) if (winner := evidence.first(*WINNERS)) else None

    def read(row: Fields) -> Rated:
        kinds = {each: "rank" if "rank" in plain_name(each) else each for each in scores.values()}
        given = (answer for answer in scores if has_content(row.get(answer)))
        return [(row[answer], goodness(field(row, scores[answer]), kinds[scores[answer]])) for answer in given]

    return Ratings([*scores, *scores.values()], f"answers: {', '.join(scores)} by {', '.join(scores.values())}", read)


def find_ratings(evidence: Evidence) -> Ratings | None:
    return _two_columns(evidence) or _in_a_list(evidence) or _numbered(evidence)
