"""The question that is asked when a file's columns are in doubt, with flags that would train something sensible."""

import re
import shlex
from dataclasses import replace

from luthier.data.shapes import names
from luthier.data.shapes.nested import with_objects_opened
from luthier.data.shapes.shape import Evidence, UnknownColumns
from luthier.data.shapes.turns import holds_turns, role_of
from luthier.data.shapes.values import PHRASE_WORDS, SENTENCE_WORDS, are_categories, is_constant, text_in, word_count

TEXT_PAIRS = (("premise", "hypothesis"), ("claim", "evidence"), ("text", "textpair"))
NEXT_SUFFIX = {"1": "2", "a": "b", "0": "1"}


def flags(prompts: list[str], answer: str | None) -> str:
    return f"--prompt {shlex.quote(','.join(prompts))}" + (f" --answer {shlex.quote(answer)}" if answer else "")


def _could_be_trained(evidence: Evidence, column: str) -> bool:
    values = evidence.values(column)
    is_a_source_text = names.plain_name(column) == "source" and evidence.holds_prose(column)
    is_about_the_row = evidence.is_bookkeeping(column) and not is_a_source_text
    if not values or is_about_the_row or is_constant(values) or all(map(role_of, values)):
        return False
    is_address = all(text_in(value).startswith(("http://", "https://")) for value in values)
    return not (is_address or isinstance(values[0], bytes) or holds_turns(values[0]))


def _by_last_name(columns: list[str], known: tuple[str, ...]) -> list[str]:
    return [each for name in known for each in columns if names.plain_name(each.rpartition(".")[2]) == name]


def _are_many_marks(evidence: Evidence, columns: list[str]) -> bool:
    """Such columns are one answer together, as tags are, and any one of them is another task."""
    return sum(evidence.holds_marks(column) for column in columns) > 1


def _scores(evidence: Evidence) -> list[str]:
    """A column called score is mostly about its row, but beside two texts it may be what to predict."""
    named = evidence.named(("score",))
    return [each for each in named if evidence.holds_marks(each) and not is_constant(evidence.values(each))]


def two_texts(evidence: Evidence) -> list[str]:
    """Two columns whose names make them a pair to be judged together, as sentence1 and sentence2."""
    texts = [each for each in evidence.columns if evidence.word_count(each) >= 1]
    by_name = {names.plain_name(each): each for each in texts if not evidence.is_bookkeeping(each)}
    numbered = [(name, name[:-1] + NEXT_SUFFIX[name[-1]]) for name in by_name if name[-1:] in NEXT_SUFFIX]
    prose = {name for name, column in by_name.items() if evidence.holds_prose(column)}
    numbered = [pair for pair in numbered if pair[0] in prose or not prose]  # Not two lines of an address.
    for first, second in (*TEXT_PAIRS, *numbered):
        if first in by_name and second in by_name and len(first) > 2:
            pair = [by_name[first], by_name[second]]
            if not any(names.has_word(each, (*names.ANSWER_WORDS, *names.OPTION_WORDS, "model")) for each in pair):
                return pair
    return []


def _judged_pair(evidence: Evidence, texts: list[str], answers: list[str]) -> tuple[list[str], str] | None:
    others = [each for each in evidence.columns if each not in texts and _could_be_trained(evidence, each)]
    candidates = [x for x in others if evidence.holds_marks(x) or evidence.word_count(x) < PHRASE_WORDS]
    labels = [each for each in candidates if names.has_word(each, ("label", "duplicate", "similar"))]
    found = answers or labels or _scores(evidence) or candidates
    if len(found) != 1 or found[0] in texts:
        return None
    return _with_all_texts(evidence, _with_passages(evidence, texts, found[0]), found[0]), found[0]


def _is_an_end_of(evidence: Evidence, column: str, other: str) -> bool:
    texts = [(text_in(row.get(column)), text_in(row.get(other))) for row in evidence.rows]
    return all(whole != part and (whole.startswith(part) or whole.endswith(part)) for part, whole in texts)


def _with_all_texts(evidence: Evidence, prompts: list[str], answer: str) -> list[str]:
    """The prompt's columns, with the other texts that a label or a score may be about."""
    if not evidence.is_a_judgement(answer) or not set(evidence.columns) >= {*prompts, answer}:
        return prompts
    place = evidence.columns.index
    # What follows the answer, where that follows the question, tends to explain it.
    end = place(answer) if place(prompts[0]) < place(answer) else len(evidence.columns)

    def is_judged(column: str) -> bool:
        if column.partition(".")[0] in (*prompts, answer) or not _could_be_trained(evidence, column):
            return False
        if names.has_word(column, (*names.REMARK_WORDS, *names.WORKING_WORDS, "parse", "system")):
            return False
        if names.has_word(column, names.ANSWER_WORDS):  # An answer that is graded, and not the label in words.
            is_a_grade = evidence.holds_marks(answer) and names.plain_name(answer) not in names.ANSWERS
            return is_a_grade and evidence.holds_prose(column)
        is_quoted = all(str(row.get(column)) in text_in(row.get(prompts[0])) for row in evidence.rows)
        is_compared = len(prompts) == 2 and is_quoted  # As a word whose sense is compared.
        return is_compared or evidence.word_count(column) >= 3

    added = list(filter(is_judged, evidence.columns[:end]))
    texts = sorted([*prompts, *added], key=place) if added else prompts
    return [each for each in texts if not any(_is_an_end_of(evidence, each, other) for other in texts)]


def _likeliest_answer(evidence: Evidence, candidates: list[str]) -> str | None:
    """The column to offer as the answer. `None` among equals: a wrong guess would be copied, and trained."""
    worded = [column for column in candidates if names.has_word(column, ("answer", "correct", "reply", "response"))]
    answers = _by_last_name(candidates, (*names.ANSWERS, *names.KEYS))
    named = answers or worded or _by_last_name(candidates, names.LABELS)
    if named or len(candidates) == 1:
        return (named or candidates)[0]
    if _are_many_marks(evidence, candidates) or sum(names.has_word(x, ("label", "tag")) for x in candidates) > 1:
        return None
    texts = [column for column in candidates if text_in(evidence.values(column))]
    categories = [column for column in texts if not column.isdecimal() and are_categories(evidence.values(column))]
    categories.sort(key=lambda column: evidence.word_count(column) >= 3)  # A sentence may recur too.
    if named := _by_last_name(texts, names.TEXTS):
        return named[0]
    # Where all are categories, predicting any of them is a sensible task.
    return categories[0] if categories and len(categories) == len(candidates) else None


def _with_passages(evidence: Evidence, prompts: list[str], answer: str) -> list[str]:
    """The prompt's columns, after any prose that stands before them or is named as context."""
    question = min((evidence.columns.index(each) for each in prompts if each in evidence.columns), default=0)
    passages = [
        column
        for place, column in enumerate(evidence.columns)
        if {column, column.partition(".")[0]}.isdisjoint((*prompts, answer))
        and (place < question or names.has_word(column, names.CONTEXT_WORDS))
        and not names.has_word(column, (*names.ANSWER_WORDS, *names.REMARK_WORDS))
        and names.plain_name(column) not in (*names.SYSTEMS, *names.PROMPTS, "text")
        and _could_be_trained(evidence, column)
        and evidence.holds_prose(column)
    ]
    return [*passages, *prompts]


def _sensible_pair(evidence: Evidence, prompts: list[str], answers: list[str]) -> tuple[list[str], str] | None:
    if (pair := two_texts(evidence)) and set(prompts) <= set(pair):
        return _judged_pair(evidence, pair, answers)
    usable = [column for column in evidence.columns if _could_be_trained(evidence, column)]
    usable = [column for column in usable if names.plain_name(column) not in names.SYSTEMS]
    free = [column for column in usable if column not in prompts]
    answers = answers or _by_last_name(free, (*names.ANSWERS, *names.LABELS))
    texts = [column for column in usable if column not in answers and text_in(evidence.values(column)[0])]
    prose = [column for column in texts if evidence.holds_prose(column)]
    if answers and not prompts:
        prompts = [column for column in prose if not names.has_word(column, names.ANSWER_WORDS)]
    prompts = prompts or (_by_last_name(texts, (*names.PROMPTS, *names.INPUTS)) or prose or texts)[:1]
    if not prompts:
        return None
    others = answers or [column for column in usable if column not in prompts]
    options = [each for each in others if len(others) > 1 and names.plain_name(each.partition(".")[0]) in names.CHOICES]
    answer = _likeliest_answer(evidence, [column for column in others if column not in options])
    is_guessed = answer and not answers and not names.has_word(answer, names.ANSWER_WORDS)
    if answer is None or (is_guessed and _scores(evidence) and evidence.holds_prose(answer)):
        return None  # Beside a score, the second text may be the answer or be judged with the first.
    return _with_all_texts(evidence, [*_with_passages(evidence, prompts, answer), *options], answer), answer


def _header_advice(evidence: Evidence, has_header: bool) -> list[str]:
    if not has_header:
        return ["If its first line does name the columns, set data.header to true."]
    is_table = re.search(r"\.(csv|tsv|txt|xlsx)\b", evidence.file, re.IGNORECASE)
    has_sentence = any(word_count(column) >= SENTENCE_WORDS for column in evidence.columns)
    if is_table and (has_sentence or not any(map(names.is_known_name, evidence.columns))):
        return ["If those are a row and no names, name the columns by number, and set data.header to false."]
    return []


def ambiguous(evidence: Evidence, prompts: list[str], answers: list[str], cause: str = "") -> UnknownColumns:
    """The question to ask about a file. `prompts` and `answers` are the likeliest columns, if any."""
    evidence = replace(evidence, rows=[with_objects_opened(row) for row in evidence.rows])
    has_header = evidence.columns != [str(number) for number in range(1, len(evidence.columns) + 1)]
    if not has_header:
        cause = ", since it has no header. Columns go by number"
    lines = _header_advice(evidence, has_header)
    if pair := _sensible_pair(evidence, prompts, answers):
        lines.append(f"Name them, for example: {flags(*pair)}")
    elif len(usable := [x for x in evidence.columns if _could_be_trained(evidence, x)] + _scores(evidence)) > 2:
        lines += [f"  {column}: {evidence.values(column)[0]!r:.60}" for column in usable[:12]]
        lines.append("Name the prompt's columns with --prompt, and the answer's with --answer.")
    else:
        lines.append(
            "No two of them look like a prompt and its answer. If two are, name them with --prompt and --answer."
        )
    prose = [column for column in evidence.columns if evidence.holds_prose(column)]
    texts = evidence.named(names.TEXTS) or (evidence.columns if len(evidence.columns) == 1 else [] if pair else prose)
    labels = [column for column in evidence.columns if column not in texts and _could_be_trained(evidence, column)]
    is_labelled = two_texts(evidence) or _are_many_marks(evidence, labels) or (len(prose) > 1 and _scores(evidence))
    if texts and not is_labelled and isinstance(evidence.values(texts[0])[:1] and evidence.values(texts[0])[0], str):
        lines.append(f"{'Or' if pair else 'To'} train on plain text: --format text --answer {shlex.quote(texts[0])}")
    return evidence.refusal(f"cannot tell which columns to train on{cause}.", "".join(f"\n{line}" for line in lines))
