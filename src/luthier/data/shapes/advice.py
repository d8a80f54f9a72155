"""The question that is asked when a file's columns are in doubt, with flags that would train something sensible."""

import shlex
from dataclasses import replace

from luthier.data.shapes import names
from luthier.data.shapes.paths import with_objects_opened
from luthier.data.shapes.shape import Evidence, UnknownColumns
from luthier.data.shapes.turns import holds_turns, is_speaker
from luthier.data.shapes.values import is_constant, is_prose, text_in


def flags(prompts: list[str], answer: str | None) -> str:
    return f"--prompt {shlex.quote(','.join(prompts))}" + (f" --answer {shlex.quote(answer)}" if answer else "")


def _could_be_trained(evidence: Evidence, column: str) -> bool:
    values = evidence.values(column)
    if not values or evidence.is_bookkeeping(column) or is_constant(values) or all(map(is_speaker, values)):
        return False
    is_address = all(text_in(value).startswith(("http://", "https://")) for value in values)
    return not (is_address or isinstance(values[0], bytes) or holds_turns(values[0]))


def _by_last_name(columns: list[str], known: tuple[str, ...]) -> list[str]:
    return [column for column in columns if names.plain_name(column.rpartition(".")[2]) in known]


def _sensible_pair(evidence: Evidence, prompts: list[str], answers: list[str]) -> tuple[list[str], str] | None:
    usable = [column for column in evidence.columns if _could_be_trained(evidence, column)]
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
    others = [column for column in usable if column not in prompts]
    after = evidence.columns[evidence.columns.index(prompts[-1]) :] if prompts[-1] in evidence.columns else []
    answer = next(iter(answers or [column for column in others if column in after] or others), None)
    return (prompts, answer) if answer else None


def ambiguous(evidence: Evidence, prompts: list[str], answers: list[str], cause: str = "") -> UnknownColumns:
    """`prompts` and `answers` are the likeliest columns, as far as any are known."""
    evidence = replace(evidence, rows=[with_objects_opened(row) for row in evidence.rows])
    if evidence.columns == [str(number) for number in range(1, len(evidence.columns) + 1)]:
        cause = ", since it has no header. Columns go by number"
    lines = [
        f"{evidence.file}: cannot tell which columns to train on{cause}. Found: {', '.join(evidence.columns[:30])}."
    ]
    if pair := _sensible_pair(evidence, prompts, answers):
        lines.append(f"Name them, for example: {flags(*pair)}")
    else:
        lines.append(
            "No two of them look like a prompt and its answer. If two are, name them with --prompt and --answer."
        )
    prose = [column for column in evidence.columns if is_prose(evidence.values(column))]
    texts = evidence.named(names.TEXTS) or (evidence.columns if len(evidence.columns) == 1 else [] if pair else prose)
    if texts and isinstance(evidence.values(texts[0])[:1] and evidence.values(texts[0])[0], str):
        lines.append(f"{'Or' if pair else 'To'} train on plain text: --format text --answer {shlex.quote(texts[0])}")
    return UnknownColumns("\n".join(lines))
