"""Columns that say how much of a row to train: marks of bad and of unfinished answers, and weights."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import filterfalse
from typing import Any

from luthier.data.rows import BadRow, Drop, Tally
from luthier.data.samples import Conversation, MarkedText, Sample
from luthier.data.shapes import names
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, Fields, Shape, has_content
from luthier.data.shapes.turns import is_cut_short, weight_factor
from luthier.data.shapes.values import are_categories, is_false, is_mark, is_number, is_true, is_yes_or_no, thumb_in
from luthier.errors import InputError

VERDICTS = ("label", "ktotag", "isgood", "iscorrect", "correct", "accepted", "desirable")
THUMBS = ("thumb", "thumbs", "liked")
OPINIONS = ("feedback", "vote", "rating")
"""Unless it holds plain thumbs, such a column may be about the prompt, as the rating of a review is."""
REJECTIONS = ("rejected", "isrejected", "isbad")
UNFINISHED = ("cutoff", "truncated", "istruncated")
ENDINGS = ("finishreason", "stopreason", "donereason")
WEIGHTS = ("sampleweight", "lossweight", "exampleweight", "rowweight", "weight")
MEASURES = ("height", "width", "depth", "price", "age", "size", "bmi", "quantity", "volume", "unit", "sku")
"""Beside one of these, a column called weight says how heavy something is."""
HEAVIEST, WITH_UNIT = 100, re.compile(r"[\d.]+ ?[^\W\d]")
NO_MARK = ("", "n/a", "na", "nan", "none", "null", "-", "?", "unknown", "unrated", "neutral")


def is_unmarked(evidence: Evidence, value: Any) -> bool:
    """Whether the cell says that nobody has judged its row."""
    return evidence.settings.detection == "full" and str(value).strip().lower() in NO_MARK


def _given(evidence: Evidence, column: str) -> list[Any]:
    return [each for each in evidence.values(column) if not is_unmarked(evidence, each)]


def _marks_in(evidence: Evidence, column: str, is_one: Callable[[Any], bool]) -> list[Any]:
    """Empty unless it is a column of marks. A stray word must not void them all, but a number makes it a scale."""
    values = _given(evidence, column)
    marks, strays = list(filter(is_one, values)), list(filterfalse(is_one, values))
    return marks if len(marks) > 0.9 * len(values) and not any(map(is_number, strays)) else []


def _switches(shape: Shape, evidence: Evidence, known: tuple[str, ...]) -> list[str]:
    def is_one(column: str) -> bool:
        # A third value under `label` may be a third class.
        allows_strays = evidence.settings.detection == "full" and plain_name(column) != "label"
        is_clean = all(map(is_yes_or_no, evidence.values(column)))
        return is_clean or (allows_strays and bool(_marks_in(evidence, column, is_yes_or_no)))

    return [column for column in evidence.named(known) if column not in shape.columns and is_one(column)]


def thumb_column(evidence: Evidence) -> str | None:
    def is_one(column: str) -> bool:
        thumbs = [thumb_in(value) is not None for value in _given(evidence, column)]
        is_a_scale = {"-1", "0"} <= {str(value).strip().removesuffix(".0") for value in evidence.values(column)}
        return sum(thumbs) > 0.9 * len(thumbs) and not is_a_scale

    return next(filter(is_one, evidence.named((*VERDICTS, *THUMBS, *OPINIONS))), None)


def _numbers_the_answers(shape: Shape, evidence: Evidence, column: str) -> bool:
    """Whether the column is the answer again as a number, as 0 is for every "unhappy" and 1 for every "happy"."""
    answers, prompts = defaultdict(set), defaultdict(set)
    for fields in evidence.rows:
        try:
            sample = shape.convert(fields, Tally())[-1]
        except (BadRow, Drop):
            continue
        if isinstance(sample, Conversation):
            prompt, answer = repr(sample.turns[:-1]), sample.turns[-1].content
        elif isinstance(sample, MarkedText):
            prompt, answer = sample.text[: sample.spans[0].start], sample.text[sample.spans[0].start :]
        else:
            continue
        answers[str(fields.get(column))].add(answer)
        prompts[prompt].add(answer)
    is_one_each = all(len(each) == 1 for each in (*answers.values(), *prompts.values()))
    return is_one_each and len(answers) == len(set().union(*answers.values())) < len(prompts)


def _is_classified(shape: Shape) -> bool:
    """Beside a class, a column such as rejected or truncated is about the text."""
    return names.names_a_class(shape.trained.answer or "")


def _judges_answers(shape: Shape, evidence: Evidence, column: str) -> bool:
    """Whether a column with such a name says which answers are good, and is no class of its own."""
    answer = plain_name(shape.trained.answer or "completion")
    is_reply = answer in (*names.ANSWERS, *names.CHOSEN) or names.has_word(answer, names.ANSWER_WORDS[:6])
    if shape.name == "text":
        return False
    if _is_classified(shape):
        return plain_name(column) in ("correct", "iscorrect", "ktotag")
    if plain_name(column) != "label":
        return True
    if evidence.named(("labeltext", "labelname")):
        return False
    is_reply = is_reply or not are_categories(evidence.values(str(shape.trained.answer)))
    # True and false, as TRL writes them for KTO, number nothing.
    is_thumb = answer in ("completion", "response") and not any(map(is_number, evidence.values(column)))
    return is_reply and bool((is_thumb and shape.trained.answer) or not _numbers_the_answers(shape, evidence, column))


def _thumbs_on_replies(shape: Shape, evidence: Evidence) -> tuple[list[str], list[str]]:
    """The columns that surely give the answers a thumb up or down, and those that may."""
    sure, doubted = list[str](), list[str]()
    answers = evidence.values(str(shape.trained.answer))
    if evidence.settings.detection != "full" or shape.name == "text" or _is_classified(shape):
        return sure, doubted
    for column in evidence.named((*THUMBS, *OPINIONS)):
        values = _marks_in(evidence, column, lambda each: thumb_in(each) is not None)
        if column in shape.columns or not values:
            continue
        are_plain = all(thumb_in(each, plain_only=True) is not None for each in values)
        is_sure = (are_plain or plain_name(column) in THUMBS) and not (answers and are_categories(answers))
        (sure if is_sure else doubted).append(column)
    return sure, doubted


def _is_a_quantity(value: str) -> bool:
    return not 0 <= float(value) <= HEAVIEST if is_number(value) and value != "-1" else bool(WITH_UNIT.match(value))


def _weight_column(shape_columns: list[str | None], evidence: Evidence) -> str | None:
    for column in evidence.named(WEIGHTS):
        values = [str(each).replace(",", ".") for each in evidence.values(column)]
        is_beside_measures = any(names.has_word(each, MEASURES) for each in evidence.columns)
        is_a_measure = plain_name(column) == "weight" and (is_beside_measures or any(map(_is_a_quantity, values)))
        are_numbers = 2 * sum(map(is_mark, values)) >= len(values)
        if column not in shape_columns and are_numbers and (evidence.settings.row_weights or not is_a_measure):
            return column
    return None


def _weight_in(fields: Fields, column: str | None) -> float:
    if column is None or not has_content(value := fields.get(column)) or is_true(value):
        return 1.0
    if is_false(value):
        raise Drop(f"marked as bad by {column}")
    try:
        return weight_factor(str(value).replace(",", ".") if isinstance(value, str) else value, column)
    except BadRow as error:
        raise BadRow(f"{error}. If it is no weight for the loss, add --set data.row_weights=false") from None


def with_marks_read(shape: Shape, evidence: Evidence) -> Shape:
    """The shape of rows with one answer, less those marked as bad or unfinished, and with their weights."""
    verdicts = [each for each in _switches(shape, evidence, VERDICTS) if _judges_answers(shape, evidence, each)]
    if "label" not in evidence.columns and _judges_answers(shape, evidence, "label"):
        verdicts.append("label")  # It may first appear far below the rows that were looked at.
    rejections, weight = _switches(shape, evidence, REJECTIONS), _weight_column(list(shape.columns), evidence)
    endings = [] if shape.name == "text" else [*_switches(shape, evidence, UNFINISHED), *evidence.named(ENDINGS)]
    endings = [column for column in endings if column not in shape.columns]
    thumbs, doubted = _thumbs_on_replies(shape, evidence)
    remarks = shape.remarks + tuple(
        f"All answers are trained, whatever {each} says. If it tells good ones from bad: --objective kto"
        for each in doubted
    )
    if _is_classified(shape):
        remarks += tuple(f"The column {each} is taken to be about the text, and drops no row." for each in rejections)
        rejections, endings = [], []
    scale = None if evidence.settings.row_weights is False else weight

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        for column in (*verdicts, *thumbs):
            if thumb_in(fields.get(column)) is False if column in thumbs else is_false(fields.get(column)):
                tally.warn("To learn from the answers that are marked as bad too: --objective kto")
                raise Drop(f"marked as bad by {column}")
        for column in rejections:
            if is_true(fields.get(column)):
                raise Drop(f"marked as bad by {column}")
        for column in endings:
            if is_true(fields.get(column)) or is_cut_short(fields.get(column)):
                raise Drop(f"{column} marks its answer as unfinished")
        if weight and is_false(fields.get(weight)):
            raise Drop(f"marked as bad by {weight}")
        if _weight_in(fields, scale) != 1:
            effect = f"The row's {weight} scales its loss, but not its part in the score"
            tally.note(f"{effect}; to ignore it, add --set data.row_weights=false")
        return shape.convert(fields, tally)

    read = [*shape.columns, *verdicts, *thumbs, *rejections, *endings, scale]
    return replace(shape, convert=convert, columns=read, remarks=remarks, weight=lambda row: _weight_in(row, scale))


def without_weights(shape: Shape, evidence: Evidence) -> Shape:
    """The shape for an objective that cannot weigh rows. A weight of 0 drops its row, and any other is refused."""
    column = _weight_column([*shape.trained.prompts, shape.trained.answer], evidence)
    if column is None or evidence.settings.row_weights is False:
        return shape

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        if _weight_in(fields, column) != 1:
            cause = f"its {column} is {fields[column]}, and only supervised training can weigh rows."
            raise InputError(tally.place, cause, "To count every row alike, add: --set data.row_weights=false")
        return shape.convert(fields, tally)

    return replace(shape, convert=convert, columns=[*shape.columns, column])
