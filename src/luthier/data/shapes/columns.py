"""Which columns are the prompt and the answer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from luthier.data.shapes import names, options
from luthier.data.shapes.advice import ambiguous, flags, is_a_judgement
from luthier.data.shapes.leftovers import with_needed_prose
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, UnknownColumns
from luthier.data.shapes.values import is_constant, typical_words
from luthier.errors import InputError

JUDGING_WORDS = (
    *("relevant", "irrelevant", "correct", "incorrect", "wrong", "good", "bad", "safe", "unsafe", "toxic", "harm"),
    *("human", "machine", "entail", "contradict", "halluc", "faithful", "helpful", "unhelpful", "pass", "fail"),
)


class ColumnChoice(NamedTuple):
    prompts: list[str]
    answer: str
    labels: Mapping[str, str] = MappingProxyType({})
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
            series = [column for each in options.find_options(evidence) for column in each.labels]
            needed = [*prompts, *inputs, *contexts, *(series if choices[0] in series else choices)]
            raise ambiguous(evidence, needed, taken, f", since {choices[0]} may be needed")
        return [*prompts, *inputs, *contexts]
    targets = [plain_name(answer) in ("target", "tgt", "targettext") for answer in taken]
    return (found(names.TEXTS) or contexts or (found(names.SOURCES) if any(targets) else []))[:2]


def _repeats(evidence: Evidence, column: str, original: str) -> bool:
    return all(str(row.get(original) or "").strip() in str(row.get(column) or "") for row in evidence.rows)


def _others(evidence: Evidence, taken: list[str]) -> list[str]:
    """The columns that are left, without ids and the like unless there is nothing else."""
    others = [column for column in evidence.columns if column not in taken]
    return [column for column in others if not evidence.is_bookkeeping(column)] or others


def _holds_keys(evidence: Evidence, column: str) -> bool:
    return plain_name(column) != "correct" or all(
        options.LETTER_FIRST.match(str(each)) for each in evidence.values(column)
    )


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
    return answers or (_others(evidence, prompts) if prompts else [])


def _multiple_choice(evidence: Evidence, answers: list[str]) -> tuple[str, dict[str, str]] | None:
    """The answer's column and the options' labels, if one column picks among others."""
    is_named = evidence.settings.answer is not None
    for found in options.find_options(evidence):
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


def _is_about_an_answer(label: object) -> bool:
    """As "irrelevant" or "machine" is, where "easy" or "billing" is about the whole row."""
    return names.has_word(str(label), JUDGING_WORDS)


def _label_about_the_answer(evidence: Evidence, prompts: list[str], answer: str) -> str | None:
    """A label or a score that may be what to predict, with the supposed answer as part of the prompt."""
    if typical_words(evidence.values(answer)) < 1 or plain_name(answer) in names.LABELS:
        return None
    is_a_topic = plain_name(answer) == "target" and plain_name(prompts[0]) not in names.SOURCES
    spelt_out = evidence.named(("labeltext", "labelname"))
    for column in spelt_out or evidence.named(("label", "stance", "polarity", "sentiment", "score")):
        values = evidence.values(column)
        if column in (*prompts, answer) or not is_a_judgement(evidence, column) or is_constant(values):
            continue
        classes = len(set(map(str, values)))
        if len({(str(row.get(column)), str(row.get(answer))) for row in evidence.rows}) == classes:
            continue  # It is the answer under another name.
        is_a_verdict = plain_name(column).startswith("label") and classes <= 3 and any(map(_is_about_an_answer, values))
        if is_a_topic or is_a_verdict:
            return column
    return None


def _guessed_pair(evidence: Evidence, answers: list[str]) -> ColumnChoice | None:
    settings, labels = evidence.settings, dict[str, str]()
    reads_values = settings.detection != "names"
    if reads_values and (choice := _multiple_choice(evidence, answers)):
        answers, labels = [choice[0]], options.numbered_as_answered(evidence, choice[1], choice[0])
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
        if listed := options.unused_options(evidence, answers[0], unused):
            raise ambiguous(evidence, [*prompts, *listed], answers, f", since {', '.join(listed)} may be needed")
        if not settings.answer and (key := options.column_picking_from(evidence, answers[0], unused)):
            raise ambiguous(evidence, [*prompts, answers[0]], [key], f", since {key} seems to pick from {answers[0]}")
    if len(answers) > 1:
        raise ambiguous(evidence, prompts, answers)
    may_ask = settings.detection == "full" and not (settings.answer or labels)
    if may_ask and (label := _label_about_the_answer(evidence, prompts, answers[0])):
        raise UnknownColumns(
            evidence.file,
            f"cannot tell which columns to train on, since {label} may be about {answers[0]}. "
            f"Found: {', '.join(evidence.columns[:30])}.",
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
    labels = options.labels_among(prompts) if reads_values else {}
    return ColumnChoice(prompts, answers[0], options.numbered_as_answered(evidence, labels, answers[0]))
