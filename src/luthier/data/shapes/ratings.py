"""Where a row says which of its answers is better: in two columns, in a list, or in numbered columns."""

import json
import math
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from luthier.data.rows import BadRow, Drop, ShownCell, Tally, as_text
from luthier.data.shapes import names
from luthier.data.shapes.dialogue import turns_in
from luthier.data.shapes.names import has_word, plain_name
from luthier.data.shapes.shape import Evidence, Fields, embedded_json, field, has_content
from luthier.data.shapes.turns import has_speaker, holds_turns, speaker_role
from luthier.data.shapes.values import PHRASE_WORDS, is_number, is_true, is_yes_or_no, typical_words
from luthier.errors import InputError

TIES = ("tie", "draw", "equal", "both", "neither", "same")
PLACES = {"first": 0, "left": 0, "second": 1, "right": 1}
MOST_VALUES_SHOWN = 12
Rated = list[tuple[Any, float]]
"""Answers, each with a number that is higher for a better one."""


class Ratings(NamedTuple):
    columns: list[str]
    description: str
    read: Callable[[Fields], Rated]


def _spelt(value: Any) -> str:
    """A value without the ways in which files differ. A number keeps its sign."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    return f"{float(text):g}" if is_number(text) else re.sub(r"[\s_]", "", text.lower())


def _setting(sides: Mapping[str, list[Any]]) -> str:
    return "--set " + shlex.quote(f"data.winners={json.dumps(sides)}")


class Winners:
    """`answers` has each answer's column under the letter or number that ends its name."""

    def __init__(self, evidence: Evidence, answers: Mapping[str, str], column: str) -> None:
        self.evidence, self.answers, self.column = evidence, answers, column
        self.listed = {
            _spelt(value): "" if name == "tie" else evidence.chosen(name, "data.winners")
            for name, values in evidence.settings.winners.items()
            for value in values
        }
        self.values = sorted(set(map(_spelt, evidence.values(column))))
        unknown = [value for value in evidence.values(column) if self._named_by(_spelt(value)) is None]
        # One number that names no answer shows that the others are points on a scale too. A stray word is a bad row.
        self.is_a_scale = any(is_number(_spelt(each)) for each in unknown) or 2 * len(unknown) > len(evidence.rows)
        self.is_a_scale |= has_word(column, ("strength", "overall")) and any(map(is_number, self.values))

    def _named_by(self, said: str) -> str | None:
        """The winner's column, or nothing for a tie. `None` if the value names neither."""
        if said in self.listed:
            return self.listed[said]
        if plain_name(said).startswith(TIES):
            return ""
        if self.listed:
            return "" if said == "0" else None
        if said in PLACES and len(self.answers) == 2:
            return list(self.answers.values())[PLACES[said]]
        by_name = {plain_name(name): name for name in self.answers.values()}
        name = plain_name(said)
        end = said if is_number(said) else re.sub("^(model|response|answer|output|completion|reply)", "", name)
        return by_name.get(name) or self.answers.get(end)

    def _readings(self, values: list[str]) -> tuple[str, list[Any], list[Any]] | None:
        """For a scale with two ends: what its low end is called, and the values of each end."""
        if len(self.answers) != 2:
            return None
        if set(values) in ({"0", "1"}, {"0"}):
            return "0", [0], [1]
        if set(values) <= {"false", "true"}:
            return "false", ["false"], ["true"]
        if all(re.fullmatch(r"-?\d", each) for each in values) and any(each[0] == "-" for each in values):
            steps = list(range(1, max(abs(int(each)) for each in values) + 1))
            return "a negative number", [-step for step in steps], steps
        return None

    def _question(self, said: str) -> InputError:
        values, (first, second, *_) = sorted({*self.values, said}), self.answers.values()
        cause = f"cannot tell which answer wins, since {self.column} holds {', '.join(values[:MOST_VALUES_SHOWN])}."
        if reading := self._readings([each for each in values if not plain_name(each).startswith(TIES)]):
            end, low, high = reading
            fix = (
                f"\nIf {end} means that {first} is better: {_setting({first: low, second: high})}"
                f"\nIf it means that {second} is better: {_setting({first: high, second: low})}"
            )
        else:
            form = f"{{{first}: [...], {second}: [...], tie: [...]}}"
            fix = f"List the values with which each answer wins in the setting data.winners, as {form}."
        return InputError(self.evidence.file, cause, fix, key="data.winners")

    def ratings(self) -> Ratings:
        answers = list(self.answers.values())
        return Ratings([*answers, self.column], f"answers: {', '.join(answers)}, won as in {self.column}", self._read)

    def _read(self, row: Fields) -> Rated:
        value = field(row, self.column)
        winner = self._named_by(said := _spelt(value))
        if not self.listed and (self.is_a_scale or (winner is None and is_number(said))):
            raise self._question(said)  # Skipping such rows would leave the others read the wrong way round.
        if winner is None:
            known = self.listed or [*self.answers, "tie"]
            raise BadRow(f"{self.column} should be one of {', '.join(known)}, but is {value!r:.40}")
        if not winner:
            raise Drop("a tie")
        return [(field(row, each), each == winner) for each in self.answers.values()]


SIDES = (
    (names.CHOSEN, names.REJECTED),
    *(((f"good{kind}",), (f"bad{kind}",)) for kind in ("", "answer", "response", "output")),
    *(((f"better{kind}",), (f"worse{kind}",)) for kind in ("", "answer", "response")),
    (("accepted",), names.REJECTED),
    (("winner",), ("loser",)),
    (("response", "answer", "output", "completion"), names.REJECTED),
)
LISTS = ("answers", "responses", "completions", "outputs", "candidates", "generations")
SCORES = ("score", "overallscore", "rating", "reward", "scores", "ratings", "rewards")
RANKS = ("rank", "ranks")
WINNERS = (
    *("winner", "preferred", "preference", "better", "best", "choice", "chosen", "betterresponseid"),
    *("overallpreference", "preferencestrength", "humanpreference", "vote", "label", "labels"),
)
ABOUT_AN_ANSWER = ("model", "policy", "generator", "score", "rating", "id")
WON = "(winner|wins|won|preferred|chosen|better)"
NUMBERED = re.compile(r"(response|answer|output|completion|reply|conversation|summary|humanref)([a-h]|\d{1,2})")
THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
MOST_ANSWERS, MOST_NAMES = 16, 4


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
    if plain_name(good) in names.ANSWERS:
        has_thumbs = any(all(map(is_yes_or_no, evidence.values(each))) for each in evidence.named(("label", "ktotag")))
        if has_thumbs or all(map(is_yes_or_no, evidence.values(bad))):
            return False
    are_marks = all(map(is_yes_or_no, (*evidence.values(good), *evidence.values(bad))))
    others = set(evidence.named((*names.ANSWERS, *names.CHATS, *names.TEXTS))) - {good, bad}
    has_numbered = any(NUMBERED.fullmatch(plain_name(each)) for each in evidence.columns)
    if has_numbered and len({str(each) for each in (*evidence.values(good), *evidence.values(bad))}) <= MOST_NAMES:
        return False  # They name the answers, as A and B.
    return not (are_marks and (others or has_numbered or plain_name(good) not in names.CHOSEN))


def _answers_in(value: Any) -> list[Any]:
    """A side may list several answers, or hold its text beside a model's name. Other JSON is the answer itself."""
    inner = embedded_json(value)
    if isinstance(inner, list) and 0 < len(inner) <= MOST_ANSWERS // 2 and all(isinstance(x, str) for x in inner):
        return inner if typical_words(inner) >= PHRASE_WORDS else [value]
    if isinstance(inner, dict) and not has_speaker(inner):
        texts = [key for key in inner if key in ("text", "content", *names.ANSWERS) and isinstance(inner[key], str)]
        is_wrapped = len(texts) == 1 and all(key in texts or names.has_word(key, ABOUT_AN_ANSWER) for key in inner)
        return [inner[texts[0]]] if is_wrapped and len(inner) > 1 else [value]
    return [value]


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

    def read(row: Fields) -> Rated:
        return [(each, score) for side, score in ((good, 1), (bad, 0)) for each in _answers_in(field(row, side))]

    return Ratings(found[0], f"chosen: {good}, rejected: {bad}", read)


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


def _as_conversation(prompt: Any, answer: Any) -> Any:
    """An answer; or the turns, if it lists a reply to each of a list of prompts, as Chatbot Arena's files do."""
    prompts, replies = embedded_json(prompt), embedded_json(answer)
    if not (isinstance(prompts, list) and isinstance(replies, list) and len(prompts) == len(replies)):
        return answer
    exchanges = (zip(("user", "assistant"), texts, strict=True) for texts in zip(prompts, replies, strict=True))
    return [{"role": role, "content": text or ""} for exchange in exchanges for role, text in exchange]


def _with_listed_prompts(evidence: Evidence, ratings: Ratings) -> Ratings:
    prompt = evidence.first(*names.PROMPTS)
    values = [evidence.typical(column) for column in (prompt, ratings.columns[0]) if column]
    if prompt is None or not all(isinstance(each, list) and each and isinstance(each[0], str) for each in values):
        return ratings
    return Ratings(
        [*ratings.columns, prompt],
        f"prompts: {prompt}, {ratings.description}",
        lambda row: [(_as_conversation(field(row, prompt), answer), score) for answer, score in ratings.read(row)],
    )


def _with_flags(evidence: Evidence, answers: dict[str, str]) -> Ratings | None:
    """A column for each answer that says whether it won, as winner_model_a and winner_model_b."""
    flags = {}
    for end, answer in answers.items():
        pattern = re.compile(f"(is)?({WON}(model|response|answer)?{end}|(model|response|answer)?{end}(is)?{WON})")
        found = [each for each in evidence.columns if pattern.fullmatch(plain_name(each))]
        if not found or 2 * sum(map(is_yes_or_no, values := evidence.values(found[0]))) < len(values):
            return None
        flags[answer] = found[0]

    def read(row: Fields) -> Rated:
        for flag in flags.values():
            if has_content(value := field(row, flag)) and not is_yes_or_no(value):
                raise BadRow(f"{flag} should be 0 or 1, but is {value!r:.40}")
        rated: Rated = [(field(row, answer), is_true(field(row, flag))) for answer, flag in flags.items()]
        if len({score for _, score in rated}) == 1:
            raise Drop("a tie")
        return rated

    columns = [*flags, *flags.values(), *evidence.named(("winnertie", "tie"))]
    return Ratings(columns, f"answers: {', '.join(flags)}, won as in {', '.join(flags.values())}", read)


def _with_scores(evidence: Evidence, answers: dict[str, str]) -> Ratings | None:
    scores = {
        answer: column
        for suffix, answer in answers.items()
        for kind in (*SCORES, *RANKS)
        if (column := evidence.first(kind + suffix, plain_name(answer) + kind))
    }
    if len(scores) < len(answers):
        return None

    def read(row: Fields) -> Rated:
        kinds = {each: "rank" if "rank" in plain_name(each) else each for each in scores.values()}
        given = (answer for answer in scores if has_content(row.get(answer)))
        return [(row[answer], goodness(field(row, scores[answer]), kinds[scores[answer]])) for answer in given]

    return Ratings([*scores, *scores.values()], f"answers: {', '.join(scores)} by {', '.join(scores.values())}", read)


def _side_by_side(evidence: Evidence) -> Ratings | None:
    # The answers' columns, each under the letter or number that ends its name.
    answers = {found[2]: each for each in evidence.columns if (found := NUMBERED.fullmatch(plain_name(each)))}
    if listed := [evidence.chosen(name, "data.winners") for name in evidence.settings.winners if name != "tie"]:
        answers = {str(number): column for number, column in enumerate(listed)}
    named = (evidence.settings.answer or "").split(",")
    named_columns = {column for name in named for column in evidence.find(name.strip())}
    if len(named) == 2 and not named_columns.issubset(answers.values()):
        return None
    if len(answers) < 2:
        return None
    column = next((each for each in evidence.named(WINNERS) if each not in answers.values()), None)
    winners = Winners(evidence, answers, column) if column else None
    ratings = winners.ratings() if winners else None
    # A vote counts for more than scores, which are often a reward model's. Those settle only what a scale leaves open.
    if not evidence.settings.winners and (winners is None or winners.is_a_scale):
        ratings = _with_flags(evidence, answers) or _with_scores(evidence, answers) or ratings
    return ratings and _with_listed_prompts(evidence, ratings)


def _beside_a_chat(evidence: Evidence) -> Ratings | None:
    """A conversation that ends in the chosen answer, with the rejected one in a column of its own."""
    bad, chats = evidence.first(*names.REJECTED), evidence.named(names.CHATS)
    if not (bad and chats) or all(map(is_yes_or_no, evidence.values(bad))):
        return None
    if not holds_turns(example := evidence.typical(chats[0])) or speaker_role(example[-1]) != "assistant":
        return None

    def read(row: Fields) -> Rated:
        turns, rejected = embedded_json(field(row, chats[0])), field(row, bad)
        if not holds_turns(turns):
            raise BadRow(f"{chats[0]} should be a list of turns, but is {turns!r:.40}")
        others = turns_in(rejected)
        if speaker_role(others):
            others = [others]
        elif not holds_turns(others):
            others = [{"role": "assistant", "content": as_text(rejected, bad, Tally())}]
        if speaker_role(others[0]) == "assistant":
            asked = max((at for at, turn in enumerate(turns) if speaker_role(turn) in ("user", "tool")), default=0)
            others = [*turns[: asked + 1], *others]
        return [(turns, 1), (others, 0)]

    return Ratings([chats[0], bad], f"chosen: the last answer in {chats[0]}, rejected: {bad}", read)


def find_ratings(evidence: Evidence) -> Ratings | None:
    if "," in (evidence.settings.answer or "") or evidence.settings.winners:
        # Where a column says which of the two has won, that counts, and not the order in which they were named.
        return _side_by_side(evidence) or _two_columns(evidence)
    return _two_columns(evidence) or _in_a_list(evidence) or _side_by_side(evidence) or _beside_a_chat(evidence)
