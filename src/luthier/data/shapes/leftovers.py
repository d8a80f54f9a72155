"""Columns of prose that no name has made the prompt or the answer: does the model need to read them?"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from luthier.data.shapes import names
from luthier.data.shapes.advice import flags
from luthier.data.shapes.shape import Evidence, has_content
from luthier.data.shapes.turns import holds_turns
from luthier.data.shapes.values import is_constant, is_prose, text_in, typical_words

READ_ELSEWHERE = {*names.SYSTEMS, *names.REASONING, *names.TOOLS, "history"}
MOST = 0.8
"""The share of rows that makes a rule."""


class Use(Enum):
    NONE = auto()
    """It is no prose, repeats what is trained, or is another answer."""
    PROMPT = auto()
    REMARK = auto()
    """It is probably not for the model, and the user is told."""
    DOUBT = auto()


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text[:2000].lower()))


def _repeats_the_prompt(evidence: Evidence, column: str, prompts: list[str]) -> bool:
    """Whether the column is the prompt again: part of it, in a template, or in nearly the same words."""
    rows, repeating = [row for row in evidence.rows if has_content(row.get(column))], 0
    for row in rows:
        own, parts = text_in(row[column]).strip(), [text_in(row.get(each)).strip() for each in prompts]
        ours, theirs = _words(own), _words(" ".join(parts))
        is_quoted = len(_words(parts[0])) > 2 and parts[0] in own
        repeating += is_quoted or own in " ".join(parts) or len(ours & theirs) >= 0.6 * len(ours | theirs)
    return repeating >= (1 if len(rows) == 1 else 0.6 * len(rows))


def _share_of_rows(evidence: Evidence, columns: list[str], holds: Callable[..., bool]) -> float:
    """Among the rows with text in all the columns, the share for whose texts `holds` is true."""
    texts = ([text_in(row.get(column)).strip() for column in columns] for row in evidence.rows)
    found = [holds(*each) for each in texts if all(each)]
    return sum(found) / max(1, len(found))


def _is_the_example_again(own: str, prompt: str, answer: str) -> bool:
    return own == answer or (prompt in own and answer in own)


def _is_much_of_the_answer(own: str, answer: str) -> bool:
    """Whether one text is most of the other. A passage may hold a short answer, and is needed all the same."""
    shorter, longer = sorted((own, answer), key=len)
    return shorter in longer and 2 * len(shorter) > len(longer)


def _prompts_are_few(evidence: Evidence, prompts: list[str]) -> bool:
    different = {repr([row.get(each) for each in prompts]) for row in evidence.rows}
    return len(different) <= max(1, (1 - MOST) * len(evidence.rows))


def _tells_rows_apart(evidence: Evidence, column: str, prompts: list[str], answer: str) -> bool:
    """Whether many rows would give one prompt several answers without the column, and few with it."""

    def conflicts(columns: list[str]) -> int:
        pairs = {(repr([row.get(each) for each in columns]), repr(row.get(answer))) for row in evidence.rows}
        return sum(count for count in Counter(prompt for prompt, _ in pairs).values() if count > 1)

    without = conflicts(prompts)
    return without >= (1 - MOST) * len(evidence.rows) and conflicts([*prompts, column]) <= (1 - MOST) * without


def _comes_first(evidence: Evidence, column: str, prompts: list[str], answer: str | None) -> bool:
    """Whether the column stands before the question, in rows that are laid out in the order of reading."""
    order = next(list(row) for row in evidence.rows if has_content(row.get(column)))
    places = [order.index(each) for each in (column, prompts[0], answer) if each in order]
    is_alphabetical = len(order) > 3 and order == sorted(order)
    return prompts[0] in order and places == sorted(places) and not is_alphabetical


def _use_of_another_answer(evidence: Evidence, column: str, prompts: list[str], answer: str | None) -> Use:
    """The use of a second answer. It never joins the prompt unasked, but the task may be to correct it."""
    if answer is None or names.plain_name(column) in names.ANSWERS or not isinstance(evidence.values(column)[0], str):
        return Use.NONE
    if names.has_word(column, ("reject", "solution", "preference")):
        return Use.NONE
    if names.has_word(column, names.WORKING_WORDS):
        return Use.REMARK if _comes_first(evidence, column, prompts, answer) else Use.NONE
    if not evidence.holds_prose(column) or not _comes_first(evidence, column, [answer], None):
        return Use.NONE
    is_needed = _prompts_are_few(evidence, prompts) and _tells_rows_apart(evidence, column, prompts, answer)
    return Use.DOUBT if is_needed else Use.REMARK


def _use_beside_a_label(evidence: Evidence, column: str, prompts: list[str]) -> Use | None:
    """A label may be about two texts, of which the second is often short, or a paraphrase of the first."""
    name, first = names.plain_name(column), names.plain_name(prompts[0])
    if name == "hypothesis" or name in (first + end for end in ("2", "b", "pair")):
        return Use.PROMPT
    others = (*names.ANSWER_WORDS, *names.REMARK_WORDS, *names.TIDIED_WORDS)
    differs = len(set(map(text_in, evidence.values(column)))) > MOST * len(evidence.rows)
    if evidence.is_bookkeeping(column) or names.has_word(column, others) or not differs:
        return None
    if _comes_first(evidence, column, prompts, None):
        return None

    def is_related(own: str, prompt: str) -> bool:
        ours, theirs = _words(own), _words(prompt)
        return prompt not in own and len(ours) / 2 <= len(ours & theirs) < len(ours)

    is_text = isinstance(evidence.typical(column), str) and evidence.word_count(column) >= 2
    return Use.DOUBT if is_text and _share_of_rows(evidence, [column, prompts[0]], is_related) > 0.4 else None


def _heads_a_judged_text(evidence: Evidence, column: str, answer: str | None) -> bool:
    """As an email's subject does. One that recurs is a category, and might give the label away."""
    if evidence.settings.detection != "full" or names.plain_name(column) not in names.HEADINGS:
        return False
    is_own_text = evidence.word_count(column) >= 1 and not evidence.is_a_judgement(column)
    return is_own_text and answer is not None and evidence.is_a_judgement(answer)


def use_of(evidence: Evidence, column: str, prompts: list[str], answer: str | None) -> Use:
    values, name = evidence.values(column), names.plain_name(column)
    if name in READ_ELSEWHERE:
        return Use.NONE
    if name == "source" and isinstance(evidence.typical(column), dict) and "model-written" in evidence.values("origin"):
        return Use.NONE  # The passage behind a row from `synthesize`, which holds the answer.
    if _heads_a_judged_text(evidence, column, answer):
        return Use.PROMPT
    is_labelled = answer and names.plain_name(answer) in names.LABELS and evidence.is_a_judgement(answer)
    may_be_a_pair = evidence.settings.detection == "full" and is_labelled and values
    if may_be_a_pair and (use := _use_beside_a_label(evidence, column, prompts)):
        return use
    if typical_words(values) < 2:
        is_structure = names.has_word(column, names.STRUCTURE_WORDS) and not evidence.is_bookkeeping(column)
        return Use.REMARK if is_structure and values else Use.NONE
    if holds_turns(evidence.typical(column)) or _repeats_the_prompt(evidence, column, prompts):
        return Use.NONE
    if answer and _share_of_rows(evidence, [column, prompts[0], answer], _is_the_example_again) >= MOST:
        return Use.NONE
    overlaps_answer = answer and _share_of_rows(evidence, [column, answer], _is_much_of_the_answer) >= MOST
    if overlaps_answer or names.has_word(column, names.ANSWER_WORDS):
        return _use_of_another_answer(evidence, column, prompts, answer)
    is_about_the_row = evidence.is_bookkeeping(column) and name not in ("title", "source")
    if answer and not is_about_the_row and _tells_rows_apart(evidence, column, prompts, answer):
        # Several answers to one prompt may each be followed by a text about that answer.
        is_sure = _prompts_are_few(evidence, prompts) or _comes_first(evidence, column, [answer], None)
        return Use.PROMPT if is_sure or names.has_word(column, names.CONTEXT_WORDS) else Use.DOUBT
    if not is_prose(values):
        return Use.NONE
    if is_about_the_row or names.has_word(column, names.REMARK_WORDS):
        return Use.REMARK
    if names.has_word(column, names.CONTEXT_WORDS) or _comes_first(evidence, column, prompts, answer):
        return Use.PROMPT
    is_harmless = evidence.is_bookkeeping(column) or is_constant(values) or isinstance(values[0], dict)
    return Use.REMARK if is_harmless else Use.DOUBT


def _in_row_order(evidence: Evidence, prompts: list[str], added: list[str]) -> list[str]:
    def is_before(column: str) -> bool:
        order = next(list(row) for row in evidence.rows if column in row)
        return prompts[0] in order[order.index(column) :]

    before = [column for column in added if is_before(column)]
    return [*before, *prompts, *(column for column in added if column not in before)]


def with_needed_prose(
    evidence: Evidence, prompts: list[str], answer: str | None, *, asks: bool = True, by_name_only: bool = False
) -> tuple[list[str], tuple[str, ...]]:
    """The prompt's columns with those that it needs, and remarks on the choice. Doubt is a question if `asks`.

    A conversation is usually whole, so beside one a column joins `by_name_only`.
    """
    if evidence.settings.detection == "names":
        return prompts, ()
    answered = [row for row in evidence.rows if answer is None or answer in row]
    evidence = replace(evidence, rows=answered)
    unused = [each for each in evidence.columns if each not in (*prompts, answer, evidence.settings.sort_field)]
    uses = {column: use_of(evidence, column, prompts, answer) for column in unused}
    if by_name_only:
        unnamed = [each for each in unused if uses[each] is Use.PROMPT and names.plain_name(each) not in names.CONTEXTS]
        uses |= dict.fromkeys(unnamed, Use.REMARK)
    needed, doubted = ([column for column in unused if uses[column] is use] for use in (Use.PROMPT, Use.DOUBT))
    joined = _in_row_order(evidence, prompts, needed)
    with_doubted = flags(_in_row_order(evidence, prompts, needed + doubted), answer)
    if doubted and asks:
        raise evidence.refusal(
            f"cannot tell which columns to train on, since the prompt may need the text in {' and '.join(doubted)}.",
            f"\nIf the model needs that text to answer: {with_doubted}\nTo leave it out: {flags(joined, answer)}",
        )
    remarks = [
        f"The column {column} holds text that the model does not see. "
        f"To show it: {flags(_in_row_order(evidence, prompts, [*needed, column]), None)}"
        for column in unused
        if uses[column] in (Use.REMARK, Use.DOUBT)
    ]
    if needed:
        added = " and ".join(needed)
        remarks.insert(0, f"The prompt also has the text in {added}. To leave it out: {flags(prompts, None)}")
    return joined, tuple(remarks)
