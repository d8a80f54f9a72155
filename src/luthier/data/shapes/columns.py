"""Which columns are the prompt and the answer, and which are the options of a multiple-choice question."""

import re
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from luthier.data.shapes import names
from luthier.data.shapes.advice import ambiguous, flags, two_texts
from luthier.data.shapes.leftovers import with_needed_prose
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, Fields, embedded_json
from luthier.data.shapes.values import (
    counts_rows,
    is_a_phrase,
    is_constant,
    is_date,
    is_mark,
    is_quantity,
    is_yes_or_no,
    word_count,
)
from luthier.errors import InputError

NUMBERED_NAME = re.compile(r"(.*?)([a-j]|\d{1,2})", re.IGNORECASE)
LETTER_FIRST = re.compile(r"\(?[a-j]([).,:]|$)", re.IGNORECASE)
ROWS_TO_VARY = 8


class Options(NamedTuple):
    labels: dict[str, str]
    """By column, what the prompt calls that option."""
    keys: list[str]
    """The columns that name or repeat an option in every row."""
    indices: list[str]
    """The columns whose numbers could count the options, as many other things could."""


def _series(columns: list[str]) -> list[dict[str, str]]:
    """Columns such as a, b, c or option1, option2, each with the letter or number that ends its name."""
    groups: dict[tuple[str, bool], dict[str, str]] = {}
    for column in columns:
        if match := NUMBERED_NAME.fullmatch(re.sub(r"[\W_]", "", column)):
            groups.setdefault((match[1].lower(), match[2].isdigit()), {})[column] = match[2]
    complete = []
    for group in groups.values():
        ordered = dict(sorted(group.items(), key=lambda item: (len(item[1]), item[1].lower())))
        ends, size = [end.lower() for end in ordered.values()], len(group)
        numbers = [str(number) for number in range(size + 1)]
        if size > 1 and ends in (list(string.ascii_lowercase[:size]), numbers[:-1], numbers[1:]):
            complete.append(ordered)
    return complete


def labels_among(columns: list[str]) -> dict[str, str]:
    """The labels of those columns that are plainly a list of options. Two numbered ones may be a pair of texts."""
    lists = [series for series in _series(columns) if len(series) > 2 or not any(map(str.isdigit, series.values()))]
    return {column: label for series in lists for column, label in series.items()}


def _option_meant(row: Fields, value: Any, labels: dict[str, str]) -> str | None:
    said = names.plain_name(str(value))
    for column, label in labels.items():
        if said in (label.lower(), names.plain_name(column)) and not said.isdigit():
            return column
    return next((column for column in labels if str(row.get(column)).strip() == str(value).strip()), None)


def _counts(values: list[Any], size: int) -> bool:
    numbers = {str(value).strip() for value in values}
    return any(numbers <= {str(number) for number in range(first, first + size)} for first in (0, 1))


def _options(evidence: Evidence, labels: dict[str, str]) -> Options:
    keys: list[str] = []
    indices: list[str] = []
    # A row's options differ. Several people's labels for it, of which the answer is one too, mostly do not.
    differing = sum(len({str(row.get(column)) for column in labels}) > 0.7 * len(labels) for row in evidence.rows)
    if differing < 0.8 * len(evidence.rows):
        return Options(labels, keys, indices)
    are_words = all(evidence.word_count(column) for column in labels)
    for column in evidence.columns:
        rows = [row for row in evidence.rows if str(row.get(column, "")).strip() and row[column] is not None]
        if column in labels or not rows or evidence.is_bookkeeping(column):
            continue
        meant = [_option_meant(row, row[column], labels) for row in rows]
        if meant.count(None) <= len(rows) // 10 and (len(set(meant)) > 1 or len(rows) < ROWS_TO_VARY):
            keys.append(column)
        elif (are_words or names.has_word(column, ("answer",))) and _counts([row[column] for row in rows], len(labels)):
            indices.append(column)
    return Options(labels, keys, indices)


def find_options(evidence: Evidence) -> list[Options]:
    """Each group of columns that could be options: a series, or those that another column's values name."""
    groups = _series(evidence.columns)
    for column in evidence.columns if not groups else ():
        said = {names.plain_name(str(value)[:50]) for value in evidence.values(column)}
        named = [other for other in evidence.columns if names.plain_name(other) in said and other != column]
        if len(named) == len(said) > 1 and not any(map(names.is_known_name, named)):
            groups.append({other: other for other in named})
    are_marks = [all(is_yes_or_no(x) for column in labels for x in evidence.values(column)) for labels in groups]
    return [_options(evidence, labels) for labels, marks in zip(groups, are_marks, strict=True) if not marks]


def numbered_as_answered(evidence: Evidence, labels: dict[str, str], answer: str) -> dict[str, str]:
    """The options' labels, changed to numbers if the answers count the options."""
    said = {str(value).strip() for value in evidence.values(answer)}
    repeats_an_option = any(str(row.get(answer)) == str(row.get(each)) for row in evidence.rows for each in labels)
    if repeats_an_option or not _counts(list(said), len(labels)) or not said & {"0", str(len(labels))}:
        return labels
    return {column: str(number) for number, column in enumerate(labels, 0 if "0" in said else 1)}


def _is_picked_from(evidence: Evidence, column: str, answer: str) -> bool:
    """Whether a column holds a list from which the answer picks: by letter, by number or by repeating an item."""
    first = evidence.typical(column)
    if not isinstance(first, list | dict) or len(first) < 2:
        return False
    rows = [(embedded_json(row.get(column)), str(row.get(answer)).strip()) for row in evidence.rows]
    if not all(isinstance(items, type(first)) and len(items) > 1 for items, _ in rows):
        return False
    size = max(len(items) for items, _ in rows) + 1
    by_letter = all(said.lower() in list(string.ascii_lowercase[:size]) for _, said in rows)
    by_item = all(said in map(str, items) for items, said in rows)
    by_number = isinstance(first, list) and isinstance(first[0], str) and _counts([said for _, said in rows], size)
    return by_letter or by_item or by_number


def unused_options(evidence: Evidence, answer: str, unused: list[str]) -> list[str]:
    """The columns that hold the options from which the answer seems to pick, though the prompt lacks them."""
    for column in unused:
        may_be_options = names.has_word(column, names.OPTION_WORDS) or not names.has_word(column, names.ANSWER_WORDS)
        if may_be_options and _is_picked_from(evidence, column, answer):
            return [column]
    begin_with_letters = all(LETTER_FIRST.match(str(value)) for value in evidence.values(answer))
    for series in _series(unused):
        if names.has_word(next(iter(series)), names.OPTION_WORDS) or (len(series) > 2 and begin_with_letters):
            return list(series)
    return []


def column_picking_from(evidence: Evidence, answers: str, unused: list[str]) -> str | None:
    """The column that says which of several `answers` is right, so that they are options."""
    keys = evidence.named((*names.KEYS, "label"))
    return next((key for key in keys if key in unused and _is_picked_from(evidence, answers, key)), None)


JUDGING_WORDS = (
    *("relevant", "irrelevant", "correct", "incorrect", "wrong", "good", "bad", "safe", "unsafe", "toxic", "harm"),
    *("human", "machine", "entail", "contradict", "halluc", "faithful", "helpful", "unhelpful", "pass", "fail"),
)


class ColumnChoice(NamedTuple):
    prompts: list[str]
    answer: str
    labels: Mapping[str, str] = {}
    """By column, what the prompt calls each option of a multiple-choice question."""
    remarks: tuple[str, ...] = ()


def named_prompts(evidence: Evidence) -> list[str]:
    name = evidence.settings.prompt
    if name is None:
        return []
    parts = [name] if name in evidence.columns else name.split(",")
    return [evidence.chosen(part.strip(), "--prompt") for part in parts]


def guess_prompts(evidence: Evidence, taken: list[str]) -> list[str]:
    """The prompt's columns by their names. `taken` are those of the answer, then any others that are spoken for."""
    if prompts := named_prompts(evidence):
        return prompts

    def found(known: tuple[str, ...]) -> list[str]:
        return [column for column in evidence.named(known) if column not in taken]

    prompts, inputs, contexts = found(names.PROMPTS), found(names.INPUTS), found(names.CONTEXTS)
    if len(prompts) > 1 and plain_name(prompts[0]) == "instruction":
        # Some Alpaca files also carry the filled-in template, which repeats the instruction.
        prompts = prompts[:1] + [column for column in prompts[1:] if not _repeats(evidence, column, prompts[0])]
    if len(prompts) > 1 or len(inputs) > 1:
        raise ambiguous(evidence, [*prompts[:1], *inputs[:1], *contexts], taken)
    if prompts or inputs:
        if choices := found(names.CHOICES):
            series = [column for each in find_options(evidence) for column in each.labels]
            needed = [*prompts, *inputs, *contexts, *(series if choices[0] in series else choices)]
            raise ambiguous(evidence, needed, taken, f", since {choices[0]} may be needed")
        return [*prompts, *inputs, *contexts]
    targets = [plain_name(answer) in ("target", "tgt", "targettext") for answer in taken]
    texts = (found(names.TEXTS) or contexts or (found(names.SOURCES) if any(targets) else []))[:2]
    is_judged = taken and (evidence.is_a_judgement(taken[0]) or _holds_scores(evidence, taken[0]))
    return texts or (_only_text(evidence) if is_judged else [])


def _only_text(evidence: Evidence) -> list[str]:
    """A table's one column of prose, whatever it is called. A heading counts only where there is no other."""
    settings = evidence.settings
    if settings.detection != "full" or settings.format != "auto" or len(evidence.rows) < ROWS_TO_VARY:
        return []
    # Even a few words that differ from row to row may be the other half of a pair.
    worded = [each for each in evidence.columns if evidence.word_count(each) and not evidence.is_a_judgement(each)]
    headings = [each for each in worded if plain_name(each) in names.HEADINGS]
    others = [each for each in worded if not (evidence.is_bookkeeping(each) or is_date(evidence.values(each)[0]))]
    texts = [each for each in others if each not in headings] or headings
    if len(texts) != 1 or two_texts(evidence) or not isinstance(evidence.typical(column := texts[0]), str):
        return []
    # A long name may be the first row of a table that has no header.
    is_a_name = word_count(column) > 0 and not is_a_phrase(column) and not names.is_known_name(column)
    return texts if is_a_name and evidence.holds_prose(column) else []


def _holds_scores(evidence: Evidence, column: str) -> bool:
    values = evidence.values(column)
    return sum(is_mark(each) or is_quantity(each) for each in values) >= 0.9 * len(values)


def _repeats(evidence: Evidence, column: str, original: str) -> bool:
    return all(str(row.get(original) or "").strip() in str(row.get(column) or "") for row in evidence.rows)


def _others(evidence: Evidence, taken: list[str]) -> list[str]:
    """The columns that are left, without ids and the like unless there is nothing else."""
    others = [column for column in evidence.columns if column not in taken]
    return [column for column in others if not evidence.is_bookkeeping(column)] or others


def _holds_keys(evidence: Evidence, column: str) -> bool:
    are_letters = all(LETTER_FIRST.match(str(each)) for each in evidence.values(column))
    return are_letters or plain_name(column) != "correct"


def _guess_answers(evidence: Evidence, prompts: list[str]) -> list[str]:
    if evidence.settings.answer:
        return [evidence.chosen(evidence.settings.answer, "--answer")]
    answers = [column for column in evidence.named(names.ANSWERS) if column not in prompts]
    if not answers:
        # A column called "correct" may also mark rows as good or bad.
        answers = [key for key in evidence.named(names.KEYS) if key not in prompts and _holds_keys(evidence, key)]
    if not answers:
        answers = [column for column in evidence.named(names.LABELS) if column not in prompts]
        spelled_out = evidence.named(("labeltext", "labelname"))
        answers = spelled_out if spelled_out and len(answers) == 2 and evidence.first("label") else answers
    return answers or (_others(evidence, prompts) if prompts else _only_judgement(evidence))


def _only_judgement(evidence: Evidence) -> list[str]:
    """A column of labels or scores under any name, if all that stands beside it is one text."""
    if evidence.settings.detection != "full" or evidence.settings.format != "auto":
        return []
    unknown = [] if evidence.named(names.TEXTS) else _only_text(evidence)
    filled = [each for each in evidence.columns if not all(map(is_date, evidence.values(each)))]
    columns = [each for each in filled if each in unknown or not names.has_word(each, names.REMARK_WORDS)]
    without_ids = [each for each in columns if names.ID_WORDS.isdisjoint(names.name_words(each))]
    # Among other notes on a text, a score is one more of them.
    weights = [each for each in evidence.named(["weight"]) if not evidence.holds_marks(each)]  # With a unit.
    is_scored = len(without_ids) == 2 and any(each in without_ids for each in (evidence.first("score"), *weights))
    columns = without_ids if is_scored else [each for each in columns if not evidence.is_bookkeeping(each)]
    # A heading joins the prompt later. One that recurs may be the label itself, as the subject of a lesson is.
    columns = [each for each in columns if plain_name(each) not in names.HEADINGS or evidence.is_a_judgement(each)]
    texts = [each for each in columns if plain_name(each) in names.TEXTS or each in unknown]
    if (len(columns), len(texts)) != (2, 1):
        return []
    (other,) = (each for each in columns if each not in texts)
    if unknown and columns[0] == other:
        return []  # The text may be what to write about it.
    values = evidence.values(other)
    is_telling = len(values) >= ROWS_TO_VARY and not names.has_word(other, names.MEASURE_WORDS)
    are_plain = all(isinstance(each, str | int | float) for each in values)
    is_judged = _holds_scores(evidence, other) or evidence.is_a_judgement(other)
    return [other] if is_telling and are_plain and is_judged and not counts_rows(values) else []


def _multiple_choice(evidence: Evidence, answers: list[str]) -> tuple[str, dict[str, str]] | None:
    """The answer's column and the options' labels, if one column picks among others."""
    is_named = evidence.settings.answer is not None
    for found in find_options(evidence):
        picking = [column for column in answers if column in (*found.keys, *found.indices)]
        if len(picking) == 1 and (picking[0] in found.keys or len(found.labels) > 2):
            return picking[0], found.labels
        sure = [each for each in answers if each not in found.labels and plain_name(each) in names.ANSWERS]
        if is_named or (sure and not set(answers) & set(found.labels)):
            continue
        # Which of two responses won is a preference, and may not be what the model should learn to say.
        are_answers = any(names.has_word(column, names.ANSWER_WORDS) for column in found.labels)
        if len(found.keys) == 1 and not sure and not are_answers:
            return found.keys[0], found.labels
        if set(answers) & set(found.labels) or (len(found.labels) > 2 and (found.keys or found.indices)):
            keys = sure or found.keys or found.indices
            prompts = guess_prompts(evidence, [*keys, *found.labels])
            cause = f", since {', '.join(found.labels)} look like options"
            raise ambiguous(evidence, [*prompts, *found.labels], keys, cause)
    return None


def _label_about_the_answer(evidence: Evidence, prompts: list[str], answer: str) -> str | None:
    """A label or a score that may be what to predict, with the supposed answer as part of the prompt."""
    if evidence.word_count(answer) < 1 or plain_name(answer) in names.LABELS:
        return None
    is_a_topic = plain_name(answer) == "target" and plain_name(prompts[0]) not in names.SOURCES
    spelt_out = evidence.named(("labeltext", "labelname"))
    for column in spelt_out or evidence.named(("label", "stance", "polarity", "sentiment", "score")):
        values = evidence.values(column)
        if column in (*prompts, answer) or not evidence.is_a_judgement(column) or is_constant(values):
            continue
        classes = len(set(map(str, values)))
        if len({(str(row.get(column)), str(row.get(answer))) for row in evidence.rows}) == classes:
            continue  # It is the answer under another name.
        # As "irrelevant" or "machine" does, where "easy" or "billing" is about the whole row.
        judges_an_answer = any(names.has_word(str(label), JUDGING_WORDS) for label in values)
        is_a_verdict = plain_name(column).startswith("label") and classes <= 3 and judges_an_answer
        if is_a_topic or is_a_verdict:
            return column
    return None


def _guessed_pair(evidence: Evidence, answers: list[str]) -> ColumnChoice | None:
    settings, labels = evidence.settings, dict[str, str]()
    reads_values = settings.detection != "names"
    if reads_values and (choice := _multiple_choice(evidence, answers)):
        answers, labels = [choice[0]], numbered_as_answered(evidence, choice[1], choice[0])
    if not answers:
        return None
    prompts = guess_prompts(evidence, [*answers, *labels])
    if settings.answer and not prompts and len(others := _others(evidence, [*answers, *labels])) == 1:
        prompts = others
    if not prompts or (len(prompts) > 1 and plain_name(prompts[0]) in names.TEXTS):
        raise ambiguous(evidence, [], answers)
    prompts, remarks = [*prompts, *labels], tuple[str, ...]()
    if reads_values:
        prompts, remarks = with_needed_prose(evidence, prompts, answers[0], asks=len(answers) == 1)
        unused = [column for column in evidence.columns if column not in (*prompts, *answers)]
        if listed := unused_options(evidence, answers[0], unused):
            raise ambiguous(evidence, [*prompts, *listed], answers, f", since {', '.join(listed)} may be needed")
        if not settings.answer and (key := column_picking_from(evidence, answers[0], unused)):
            raise ambiguous(evidence, [*prompts, answers[0]], [key], f", since {key} seems to pick from {answers[0]}")
    if len(answers) > 1:
        raise ambiguous(evidence, prompts, answers)
    may_ask = settings.detection == "full" and not (settings.answer or labels)
    if may_ask and (label := _label_about_the_answer(evidence, prompts, answers[0])):
        raise evidence.refusal(
            f"cannot tell which columns to train on, since {label} may be about {answers[0]}.",
            f"\nTo predict {label}: {flags([*prompts, answers[0]], label)}"
            f"\nTo write {answers[0]}, whatever {label} says: {flags(prompts, answers[0])}",
        )
    return ColumnChoice(prompts, answers[0], labels, remarks)


def guess_pair(evidence: Evidence) -> ColumnChoice | None:
    """The prompt's and the answer's columns, or `None` if nothing suggests an answer column."""
    prompts = named_prompts(evidence)
    answers = _guess_answers(evidence, prompts)
    if not prompts:
        return _guessed_pair(evidence, answers)
    reads_values = evidence.settings.detection != "names"
    if reads_values and not evidence.settings.answer and (choice := _multiple_choice(evidence, answers)):
        answers = [choice[0]]
    if not answers:
        return None
    if len(answers) > 1:
        raise ambiguous(evidence, prompts, answers)
    if answers[0] in prompts:
        cause = f"{answers[0]} is both the prompt and the answer."
        raise InputError(evidence.file, cause, "Name two different columns.")
    labels = labels_among(prompts) if reads_values else {}
    return ColumnChoice(prompts, answers[0], numbered_as_answered(evidence, labels, answers[0]))
