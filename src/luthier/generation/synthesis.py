"""`luthier synthesize`: a teacher's questions about passages, and which of them are worth training on."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from luthier.data.passages import Passage
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Turn
from luthier.display import Progress, shorten
from luthier.errors import InputError
from luthier.generation.completer import WantedAnswer
from luthier.generation.remote import Written
from luthier.generation.teaching import CachedTeacher
from luthier.runs.results import Synthesis
from luthier.storage import write_atomically

WORD = re.compile(r"(?:(?<![\w-])-)?\d+(?:[.,]\d+)*|[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]+")
NEGATION = re.compile(r"\b(no|not|never|cannot|without|none|neither|nor|nothing)\b|n['’]t\b", re.IGNORECASE)
ABOUT_THE_PASSAGE = re.compile(r"\b(th(e|is)|given|provided) (passage|excerpt)\b|\b(in|to) the text\b", re.IGNORECASE)
THOUSANDS = re.compile(r",(?=\d{3}\b)")
ENDING = re.compile("(?<=...)(ing|ed|es|s|e)$")
STEM_LETTERS, SUPPORTED_SHARE = 5, 0.75


NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate("zero one two three four five six seven eight nine ten eleven twelve".split())  # noqa: SIM905
    if word != "one"  # It is mostly a pronoun.
} | {"fifteen": "15", "twenty": "20", "thirty": "30", "forty": "40", "fifty": "50", "sixty": "60", "hundred": "100"}


@cache
def _stop_words() -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return frozenset((ENGLISH_STOP_WORDS - NUMBER_WORDS.keys()) | {"yes", "does", "did", "s", "t"})


def _stems(text: str) -> set[str]:
    words = (NUMBER_WORDS.get(word, word) for word in WORD.findall(text.casefold()) if word not in _stop_words())
    return {THOUSANDS.sub("", x) if x[-1].isdigit() else ENDING.sub("", x)[:STEM_LETTERS] for x in words}


def wording_of(question: str) -> str:
    """The same for two questions that differ only in case, spacing and a sentence's punctuation."""
    return " ".join(re.sub(r"[?!.,;:'\"`’“”？。，]", " ", question.casefold()).split())


def objection(question: str, answer: str, passage: str) -> str | None:
    if ABOUT_THE_PASSAGE.search(f"{question} {answer}"):
        return "it refers to the passage, which the model will not see"
    known, said = _stems(passage), _stems(answer)
    if not (new := said - _stems(question)):
        return "the answer adds nothing that can be checked"
    invents_number = any(word[-1].isdigit() for word in said - known)
    invents_denial = NEGATION.search(answer) and not NEGATION.search(passage)
    if invents_number or invents_denial or len(new & known) < SUPPORTED_SHARE * len(new):
        return "the passage does not support the answer"
    return None


TOKENS_A_PAIR, CHARACTERS_A_QUESTION = 110, 120
LABEL = r"^[\s>*#-]*(?:\d+[.)]\s*)?\**(?:{})\s*\d*\**\s*[:：]\**\s*"
QUESTION, ANSWER = (re.compile(LABEL.format(x), re.IGNORECASE | re.MULTILINE) for x in ("Q|Question", "A|Answer"))


class SynthesisOptions(NamedTuple):
    questions: int
    """The most for a passage."""
    about: str | None = None
    most_tokens: int | None = None
    """For a reply, in place of what its questions need. A teacher that reasons needs more room."""


def _request(passage: Passage, count: int, about: str | None) -> Conversation:
    source = "".join(
        f"{name}: {value}\n" for name, value in (("Subject", about), ("Section", passage.headings)) if value
    )
    text = (
        "You write questions and answers that teach the facts in a passage. Each question is about another fact, and "
        "names its subject, so that it makes sense without the passage. Each answer is one sentence, and says only "
        "what the passage says. Write in the passage's language, in this form:\n\nQ: the question\nA: the answer\n\n"
        f"{source}<passage>\n{passage.text}\n</passage>\n\nNumber of questions to write: {count}"
    )
    return Conversation([Turn("user", text)])


def _grammar(count: int) -> str:
    pair = r"Q: [^\n]{8,300}\nA: [^\n]{1,600}"
    return rf"start: /{pair}(\n\n?{pair}){{{count - 1}}}/"


def _pairs(written: Written) -> Iterator[tuple[str, str] | str]:
    """Each question with its answer, or why it has none."""
    parts = QUESTION.split(written.text)[1:]
    if written.problem or not parts:
        yield f"the teacher wrote no question{f' ({written.problem})' if written.problem else ''}"
    for number, part in enumerate(parts, 1):
        question, *answers = (each.strip().strip("*").strip() for each in ANSWER.split(part))
        if number == len(parts) and not written.ended:
            yield "the teacher's reply was cut off"
        elif len(answers) != 1 or not (question and answers[0]):
            yield "the question does not have one answer"
        else:
            yield question, answers[0]


def _rows(
    passages: Sequence[Passage], replies: Sequence[Written], teacher: str, tally: Tally
) -> Iterator[dict[str, Any]]:
    asked = set[str]()
    for passage, written in zip(passages, replies, strict=True):
        tally.place = passage.place
        for pair in _pairs(written):
            if isinstance(pair, str):
                tally.drop(pair)
                continue
            question, answer = pair
            reason = objection(question, answer, f"{passage.headings}\n{passage.text}")
            if reason or wording_of(question) in asked:
                tally.drop(reason or "a duplicate question", shorten(f"{question} {answer}", 160))
                continue
            asked.add(wording_of(question))
            yield {
                "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
                # As a column of its own, the passage would be trained as part of the prompt.
                "source": {
                    "file": passage.file,
                    "page": passage.page,
                    "section": passage.headings,
                    "passage": passage.text,
                },
                "origin": "model-written",
                "teacher": teacher,
            }


def synthesize(
    passages: Sequence[Passage],
    teacher: CachedTeacher,
    wanted: SynthesisOptions,
    out: Path,
    tally: Tally,
    progress: Progress,
) -> Synthesis:
    counts = [min(wanted.questions, 1 + len(each.text) // CHARACTERS_A_QUESTION) for each in passages]
    limit = wanted.most_tokens or TOKENS_A_PAIR * wanted.questions
    requests = [
        WantedAnswer(_request(passage, count, wanted.about), limit, grammar=_grammar(count))
        for passage, count in zip(passages, counts, strict=True)
    ]
    rows = list(_rows(passages, teacher.answers(requests, progress), teacher.completer.name, tally))
    if not rows:
        raise InputError(
            teacher.completer.place,
            " ".join(["wrote no row that can be kept.", *tally.messages()]),
            "Try a larger one.",
        )
    content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if out.exists() and out.read_bytes() != content.encode():
        fix = "Pick a new name: the teacher's replies are cached, and will not be asked for again."
        raise InputError(f"--out {out}", "holds other rows, and is never overwritten.", fix)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    return {
        "out": str(out),
        "files": len({passage.file for passage in passages}),
        "passages": len(passages),
        "rows": len(rows),
        "dropped": dict(tally.dropped),
        "resumed_at": teacher.reused,
        "warnings": tally.messages() + teacher.notices(),
    }
