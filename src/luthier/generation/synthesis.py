"""Training data that a model writes: answers to prompts (`generate`), or questions about passages (`synthesize`)."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from luthier.data.corpus.preparing import read_prompts
from luthier.data.passages import Passage
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Turn, answered_row
from luthier.display import Progress, shorten
from luthier.errors import InputError, RunError
from luthier.generation.completer import CachedTeacher, WantedAnswer
from luthier.generation.engine import Engine
from luthier.generation.jobs import Job, Sampling
from luthier.generation.prompting import reply_text
from luthier.generation.remote import Written
from luthier.generation.target import Responder
from luthier.recipe.schema import Data
from luthier.runs.results import AnswerFile, Synthesis
from luthier.storage import Journal, digest, open_journal, write_atomically


def _already_written(journal: Journal, ids: Sequence[tuple[str, str]], name: str) -> list[bool]:
    """Whether each finished row was cut off. Only a last line that was left unfinished is removed."""
    lines, rows = list(journal.lines()), list(journal.records())
    # The id comes first, which tells a torn line from another file's last line.
    openings = [json.dumps({"id": each}).encode()[:-1] for pair in ids[len(rows) : len(rows) + 1] for each in pair]
    rest = b"".join(lines[len(rows) :])
    is_torn = b"\n" not in rest and any(each.startswith(rest[: len(each)]) for each in openings)
    are_ours = len(rows) <= len(ids) and all(
        isinstance(x, dict) and x.get("id") in pair for x, pair in zip(rows, ids, strict=False)
    )
    if not are_ours or (rest and not is_torn):
        cause = "holds something other than these prompts' answers with these settings."
        raise InputError(f"--out {name}", cause, "Pick a new file.")
    journal.keep_first(len(rows))
    return [row["cut_off"] for row in rows]


def write_answers(
    responder: Responder, data: Data, out: Path, sampling: Sampling, batch_size: int, progress: Progress
) -> AnswerFile:
    target, tally, prompting, vocabulary = responder.target, Tally(), responder.prompting, responder.vocabulary
    target.require_language_model("write text; luthier predict gives its answers")
    prompts = read_prompts(data, vocabulary, tally)
    settings = [target.model_spec.fingerprint(), sampling.max_new_tokens, sampling.temperature, sampling.seed]
    conditions = target.conditions(data.system)
    plain_ids = (digest([settings, *x])[:16] for x in enumerate(map(repr, prompts)))
    ids = [(digest([each, conditions])[:16], each) for each in plain_ids]  # A file of 0.2 has the second.

    def job_for(index: int) -> Job:
        tokens = prompting.tokens(prompts[index].turns, vocabulary, prompts[index].tools)
        return responder.free_job(tokens, replace(sampling, seed=[*np.ravel(sampling.seed or 0).tolist(), index]))

    with open_journal(out, f"--out {out}") as journal:
        cut_off = _already_written(journal, ids, str(out))
        found = len(cut_off)
        if found < len(prompts):
            engine = responder.engine
            assert isinstance(engine, Engine)
            engine.batch.most_rows = batch_size
            for index, job in enumerate(engine.in_order(map(job_for, range(found, len(prompts)))), found):
                if job.problem:
                    cause = f"Prompt {index + 1:,} cannot be answered: {job.problem}."
                    raise RunError(f"{cause} The earlier ones are kept.")
                cut_off.append(job.finish != "stop")
                row = answered_row(prompts[index], reply_text(vocabulary, job.tokens, prompting.stop_tokens))
                journal.append({"id": ids[index][0], **row, "cut_off": cut_off[-1]})
                progress(f"Answering: {index + 1:,} of {len(prompts):,}")
    warnings, cut = tally.messages(), sum(cut_off)
    if cut:
        warnings.append(f"{cut:,} answers reached --max-new-tokens. They are marked cut_off, and are not trained on.")
    return {"out": str(out), "rows": len(prompts), "resumed_at": found, "cut_off": cut, "warnings": warnings}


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
LABEL = r"^[\s>*#-]*(?:\d+[.)]\s*)?(?:\**(?:the\s+)?(?:{})\s*\d*\**\s*[:：]\**\s*)+"
"""It repeats, since a small teacher goes on from "Q: " with "The question: " in its own words."""
QUESTION, ANSWER = (re.compile(LABEL.format(x), re.IGNORECASE | re.MULTILINE) for x in ("Q|Question", "A|Answer"))


class SynthesisOptions(NamedTuple):
    questions: int
    """The most for a passage."""
    about: str | None = None
    most_tokens: int | None = None
    """For a reply, in place of what its questions need. A teacher that reasons needs more room."""


def _request(passage: Passage, count: int, about: str | None) -> Conversation:
    subjects = (("Subject", about), ("Section", passage.headings))
    source = "".join(f"{name}: {value}\n" for name, value in subjects if value)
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
            source = {"file": passage.file, "page": passage.page, "section": passage.headings, "passage": passage.text}
            yield {
                "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
                "source": source,  # As a column of its own, the passage would be trained as part of the prompt.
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
        cause = " ".join(["wrote no row that can be kept.", *tally.messages()])
        raise InputError(teacher.completer.place, cause, "Try a larger one.")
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
