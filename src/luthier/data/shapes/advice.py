"""The question that is asked when a file's columns are in doubt, with flags that would train something sensible."""

import re
import shlex
from dataclasses import replace
from typing import Any

from luthier.data.shapes import names
from luthier.data.shapes.paths import with_objects_opened
from luthier.data.shapes.shape import Evidence, UnknownColumns
from luthier.data.shapes.turns import holds_turns, is_speaker
from luthier.data.shapes.values import SENTENCE_WORDS, is_constant, is_prose, text_in, word_count


def flags(prompts: list[str], answer: str | None) -> str:
    return f"--prompt {shlex.quote(','.join(prompts))}" + (f" --answer {shlex.quote(answer)}" if answer else "")


def _could_be_trained(evidence: Evidence, column: str) -> bool:
    values = evidence.values(column)
    if not values or evidence.is_bookkeeping(column) or is_constant(values) or all(map(is_speaker, values)):
        return False
    is_address = all(text_in(value).startswith(("http://", "https://")) for value in values)
    return not (is_address or isinstance(values[0], bytes) or holds_turns(values[0]))


def _by_last_name(columns: list[str], known: tuple[str, ...]) -> list[str]:
    return [each for name in known for each in columns if names.plain_name(each.rpartition(".")[2]) == name]


def _are_categories(values: list[Any]) -> bool:
    return not is_prose(values) and len(set(map(str, values))) <= max(3, len(values) / 2)


def _likeliest_answer(evidence: Evidence, candidates: list[str]) -> str | None:
    """The column to offer as the answer. `None` among equals: a wrong guess would be copied, and trained."""
    worded = [column for column in candidates if names.has_word(column, ("answer", "correct", "reply", "response"))]
    named = (
        _by_last_name(candidates, (*names.ANSWERS, *names.KEYS)) or worded or _by_last_name(candidates, names.LABELS)
    )
    if named or len(candidates) == 1:
        return (named or candidates)[0]
    texts = [column for column in candidates if text_in(evidence.values(column))]
    categories = [column for column in texts if not column.isdecimal() and _are_categories(evidence.values(column))]
    # Where all are categories, predicting any of them is a sensible task.
    return next(iter(_by_last_name(texts, names.TEXTS) or (categories if categories == candidates else ())), None)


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
        and is_prose(evidence.values(column))
    ]
    return [*passages, *prompts]


def _sensible_pair(evidence: Evidence, prompts: list[str], answers: list[str]) -> tuple[list[str], str] | None:
    usable = [column for column in evidence.columns if _could_be_trained(evidence, column)]
    usable = [column for column in usable if names.plain_name(column) not in names.SYSTEMS]
    answers = answers or _by_last_name(
        [each for each in usable if each not in prompts], (*names.ANSWERS, *names.LABELS)
    )
    texts = [column for column in usable if column not in answers and text_in(evidence.values(column)[0])]
    prose = [column for column in texts if is_prose(evidence.values(column))]
    if answers and not prompts:
        prompts = [column for column in prose if not names.has_word(column, names.ANSWER_WORDS)]
    prompts = prompts or (_by_last_name(texts, (*names.PROMPTS, *names.INPUTS)) or prose or texts)[:1]
    if not prompts:
        return None
    others = answers or [column for column in usable if column not in prompts]
    options = [
        column for column in others if len(others) > 1 and names.plain_name(column.partition(".")[0]) in names.CHOICES
    ]
    answer = _likeliest_answer(evidence, [column for column in others if column not in options])
    return ([*_with_passages(evidence, prompts, answer), *options], answer) if answer else None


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
    elif len(usable := [column for column in evidence.columns if _could_be_trained(evidence, column)]) > 2:
        lines += [f"  {column}: {evidence.values(column)[0]!r:.60}" for column in usable[:12]]
        lines.append("Name the prompt's columns with --prompt, and the answer's with --answer.")
    else:
        lines.append(
            "No two of them look like a prompt and its answer. If two are, name them with --prompt and --answer."
        )
    prose = [column for column in evidence.columns if is_prose(evidence.values(column))]
    texts = evidence.named(names.TEXTS) or (evidence.columns if len(evidence.columns) == 1 else [] if pair else prose)
    if texts and isinstance(evidence.values(texts[0])[:1] and evidence.values(texts[0])[0], str):
        lines.append(f"{'Or' if pair else 'To'} train on plain text: --format text --answer {shlex.quote(texts[0])}")
    cause = f"cannot tell which columns to train on{cause}. Found: {', '.join(evidence.columns[:30])}."
    return UnknownColumns(evidence.file, cause, "".join(f"\n{line}" for line in lines))
