"""Which columns are the prompt and the answer."""

import shlex
from typing import NamedTuple

from luthier.data.shapes.shape import Evidence, plain_name
from luthier.errors import InputError

PROMPTS = (
    *("instruction", "prompt", "question", "query", "problem", "request", "user", "human", "q", "ques", "qn"),
    *("questions", "prompts", "instructions", "instruct", "inst", "instr", "usermessage", "userinput", "userprompt"),
    *("questiontext", "prompttext"),
)
INPUTS = ("input", "inputs", "inputtext", "textinput", "in", "inp")
CONTEXTS = ("context", "passage")
SOURCES = ("source", "src", "sourcetext")
ANSWERS = (
    *("output", "completion", "answer", "response", "reply", "solution", "target", "assistant", "bot", "gpt"),
    *("a", "ans", "resp", "out", "tgt", "outputs", "completions", "answers", "responses", "targets", "outputtext"),
    *("targettext", "answertext", "responsetext", "bestanswer", "correctanswer", "assistantresponse"),
)
TEXTS = ("text", "content", "document", "sentence", "article", "story", "body", "review", "utterance", "tweet")
LABELS = ("label", "labeltext", "labelname", "labels", "category", "class", "intent", "sentiment", "emotion", "summary")
CHOICES = ("choices", "options", "optiona", "option1", "choice1", "answerchoices", "endings")
SYSTEMS = ("system", "systemprompt", "systemmessage", "systeminstruction")
ABOUT_THE_ROW = {
    *("id", "idx", "index", "uuid", "url", "source", "meta", "metadata", "title", "date", "timestamp", "language"),
    *("lang", "author", "license", "file", "filename", "path", "split", "subset", "dump", "filepath", "score"),
    *("promptturns", "promptnumber", "tokencount", "length", "languagescore", "intscore", "weight", "column1"),
}


class Pair(NamedTuple):
    prompts: list[str]
    answer: str


def ambiguous(evidence: Evidence, prompts: list[str], answers: list[str], cause: str = "") -> InputError:
    texts = sorted(evidence.columns, key=lambda column: -len(str(evidence.typical(column) or "")))
    prompt = ",".join(prompts) or next((column for column in texts if column not in answers[:1]), "COLUMN")
    others = [column for column in evidence.columns if column != prompt and not describes_the_row(column)]
    answer = next(iter(answers or others), "COLUMN")
    message = (
        f"{evidence.file}: cannot tell which columns to train on{cause}. Found: {', '.join(evidence.columns[:30])}.\n"
        f"Name them, for example: --prompt {shlex.quote(prompt)} --answer {shlex.quote(answer)}"
    )
    if len(evidence.columns) == 1 or evidence.named(TEXTS):
        column = next(iter(evidence.named(TEXTS)), prompt)
        message += f"\nOr train on plain text: --format text --answer {shlex.quote(column)}"
    return InputError(message)


def describes_the_row(column: str) -> bool:
    return plain_name(column) in ABOUT_THE_ROW or column.lower().endswith("_id")


def named_prompts(evidence: Evidence) -> list[str]:
    name = evidence.settings.prompt
    if name is None:
        return []
    parts = [name] if name in evidence.columns else name.split(",")
    return [evidence.chosen(part.strip(), "--prompt") for part in parts]


def guess_prompts(evidence: Evidence, answers: list[str]) -> list[str]:
    if prompts := named_prompts(evidence):
        return prompts

    def found(names: tuple[str, ...]) -> list[str]:
        return [column for column in evidence.named(names) if column not in answers]

    prompts, inputs, contexts = found(PROMPTS), found(INPUTS), found(CONTEXTS)
    if len(prompts) > 1 and plain_name(prompts[0]) == "instruction":
        # Some Alpaca files also carry the filled-in template, which repeats the instruction.
        prompts = prompts[:1] + [column for column in prompts[1:] if not _repeats(evidence, column, prompts[0])]
    if len(prompts) > 1 or len(inputs) > 1:
        raise ambiguous(evidence, (prompts or inputs)[:1], answers)
    if prompts or inputs:
        if choices := found(CHOICES):
            raise ambiguous(evidence, [*prompts, *inputs, *choices], answers, f", since {choices[0]} may be needed")
        return [*prompts, *inputs, *contexts]
    targets = [plain_name(answer) in ("target", "tgt", "targettext") for answer in answers]
    return (found(TEXTS) or contexts or (found(SOURCES) if any(targets) else []))[:2]


def _repeats(evidence: Evidence, column: str, original: str) -> bool:
    return all(str(row.get(original) or "").strip() in str(row.get(column) or "") for row in evidence.rows)


def guess_pair(evidence: Evidence) -> Pair | None:
    """`None` if nothing suggests an answer column."""
    settings = evidence.settings
    prompts = named_prompts(evidence)
    if settings.answer:
        answers = [evidence.chosen(settings.answer, "--answer")]
    else:
        answers = [column for column in evidence.named(ANSWERS) if column not in prompts]
        if not answers:
            answers = [column for column in evidence.named(LABELS) if column not in prompts]
            spelled_out = evidence.named(("labeltext", "labelname"))
            answers = spelled_out if spelled_out and len(answers) == 2 and evidence.first("label") else answers
        if not answers and prompts:
            answers = [column for column in evidence.columns if column not in prompts]
    if not answers:
        return None
    if not prompts:
        prompts = guess_prompts(evidence, answers)
        if settings.answer and not prompts and len(evidence.columns) == 2:
            prompts = [column for column in evidence.columns if column not in answers]
        if not prompts or (len(prompts) > 1 and plain_name(prompts[0]) in TEXTS):
            raise ambiguous(evidence, prompts[:1], answers)
    if len(answers) > 1:
        raise ambiguous(evidence, prompts, answers)
    if answers[0] in prompts:
        raise InputError(
            f"{evidence.file}: {answers[0]} is both the prompt and the answer. Name two different columns."
        )
    return Pair(prompts, answers[0])
