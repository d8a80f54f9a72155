"""Rows of text: plain, written out as a conversation, filled into a prompt template, or pasted as pairs."""

import re

from luthier.data.chat.format import ESCAPED
from luthier.data.chat.prompt_template import PromptTemplate
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.rows import BadRow, Drop, Tally, TrainedColumns, as_text
from luthier.data.samples import Conversation, Document, MarkedText, Sample, Span, Turn
from luthier.data.shapes import columns, names
from luthier.data.shapes.advice import ambiguous
from luthier.data.shapes.dialogue import TRANSCRIPT_TURN, RowExtras, answer_text
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, Fields, Shape, UnknownColumns, field, optional_text, text_field
from luthier.errors import InputError

ROLES = {
    **dict.fromkeys(("system", "<<sys>>"), "system"),
    **dict.fromkeys(("user", "human", "instruction", "[inst]", "<</sys>>"), "user"),
    **dict.fromkeys(("assistant", "model", "response", "[/inst]"), "assistant"),
}
TURN_OPENINGS = (
    r"<\|im_start\|>(\w+)\n",  # ChatML
    r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
    r"<start_of_turn>(\w+)\n",  # Gemma
    r"<\|(system|user|assistant)\|>",  # Zephyr, Phi
    r"(?:\[INST\]\s*(?=<<SYS>>))?(\[/?INST\]|<</?SYS>>)",  # Llama 2, Mistral
    r"### ?(System|User|Human|Assistant):",  # Guanaco, Orca
    r"### ?(Instruction|Response):",  # Alpaca
    TRANSCRIPT_TURN.pattern,  # Anthropic
)
OPENING = re.compile(
    r"\A(<s>|<bos>|<\|begin_of_text\|>|\s)*(Below is an instruction that describes a task[^\n#]{0,200}\s*)?"
)
ENDINGS = (
    *("</s>", "<s>", "<eos>", "<end_of_turn>"),
    *("<|im_end|>", "<|eot_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
)
ALPACA_INPUT = re.compile(r"\s*### ?Input:\s*")


def _said(text: str) -> str:
    text = text.strip()
    while text.endswith(ENDINGS):
        text = text[: text.rindex("<")].rstrip()
    return text


def written_turns(text: str) -> list[Turn] | None:
    """The turns, or `None` unless all of the text is one conversation whose speakers take turns."""
    text = OPENING.sub("", text)
    opening = next((each for each in TURN_OPENINGS if re.match(each, text)), None)
    if opening is None:
        return None
    _, *parts = re.split(opening, text)
    turns = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        said = ALPACA_INPUT.sub("\n\n", said, count=1) if speaker == "Instruction" else said
        turns.append(Turn(ROLES.get(speaker.lower(), speaker), _said(said)))
    roles = [turn.role for turn in turns[turns[0].role == "system" :]]
    takes_turns = all(role == ("user", "assistant")[number % 2] for number, role in enumerate(roles))
    return turns if takes_turns and len(roles) > 1 else None


PART = "\0part"
"""The field in which the text reader says which end of a large file a row holds."""
FORMATTED_CHAT = re.compile(r"<\|im_start\|>|\[INST\]|### (Response|Assistant):|<\|(assistant|start_header_id)\|>")


def _after_prompt_turns(text: str, turns: object, separator: str) -> Sample:
    if not re.fullmatch(r"\d{1,9}(\.0)?", str(turns).strip()):
        raise BadRow(f"prompt_turns should be a whole number, but is {turns!r:.40}")
    count = int(float(str(turns)))
    parts = text.split(separator, count)
    if len(parts) <= count or not parts[-1].strip():
        raise Drop("no text after its prompt_turns")
    return MarkedText(text, [Span(len(text) - len(parts[-1]), len(text))])


def text_shape(evidence: Evidence, column: str) -> Shape:
    turns_column, settings = evidence.first("promptturns"), evidence.settings
    splits_chats = settings.format == "auto"
    extras = RowExtras(evidence, [column])

    def turns_in(fields: Fields) -> list[Turn] | None:
        text, is_whole = fields.get(column), all(fields.get(PART, ()))
        if not (splits_chats and is_whole and isinstance(text, str)):
            return None
        return evidence.vocabulary.split_chat(text) or (written_turns(text) if settings.detection == "full" else None)

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        text = text_field(fields, column, tally)
        if not text.strip():
            raise Drop("no text")
        turns = fields.get(turns_column or "prompt_turns")
        if turns not in (None, ""):
            return [_after_prompt_turns(text, turns, settings.separators.turns)]
        if conversation := turns_in(fields):
            tally.note("The text is a conversation, and is split back into turns; --format text trains it as it is")
            return [extras.conversation(conversation, fields, tally)]
        if FORMATTED_CHAT.search(text, 0, 4000):
            tally.note("The text looks like a formatted chat, and its prompts are trained too")
        return [Document(text, *fields.get(PART, ()))]

    if any(map(turns_in, evidence.rows)):
        return Shape("chat", f"conversations written out in {column}", [*extras.columns, turns_column, PART], convert)
    description = f"plain text in {column}" + (f", after the first {turns_column}" if turns_column else "")
    return Shape("text", description, [column, turns_column, PART], convert)


def _answer_column(evidence: Evidence, variables: tuple[str, ...]) -> str:
    if evidence.settings.answer:
        return evidence.chosen(evidence.settings.answer, "--answer")
    for known in (names.CHOSEN, ("output",), ("completion",), names.ANSWERS, names.LABELS):
        found = [column for column in evidence.named(known) if column not in variables]
        if len(found) == 1:
            return found[0]
    cause = f"cannot tell which column answers the template. Found: {', '.join(evidence.columns)}."
    fix = "\nName it with --answer. Conversations need the chat template: leave out --template."
    raise UnknownColumns(evidence.file, cause, fix)


def variable_columns(evidence: Evidence, template: PromptTemplate, answer: str) -> dict[str, str]:
    """The column that fills each of the template's variables."""
    sources = {name: column for name in template.variables if (column := evidence.first(plain_name(name)))}
    if "variables" not in evidence.columns and (evidence.settings.prompt or template.variables[0] not in sources):
        guessed = columns.guess_prompts(evidence, [answer])
        if evidence.settings.prompt and len(guessed) > len(template.variables):
            cause = f"names {len(guessed)} columns for {len(template.variables)} template variables."
            raise InputError("--prompt", cause, "Name one for each.", key="data.prompt")
        if evidence.settings.prompt or not sources or set(sources.values()) <= set(guessed):
            sources = dict(zip(template.variables, guessed, strict=False))
        if not sources:
            raise ambiguous(evidence, [], [answer], f" for the variables {', '.join(template.variables)}")
    context = evidence.first(*names.CONTEXTS)
    is_free = "input" in template.variables and "input" not in sources and not evidence.settings.prompt
    if is_free and context and context not in sources.values():
        sources["input"] = context
    return sources


def filled_prompt(
    template: PromptTemplate,
    sources: dict[str, str],
    system: str | None,
    fields: Fields,
    vocabulary: Vocabulary,
    tally: Tally,
) -> str:
    values = {name: optional_text(fields, column, tally) for name, column in sources.items()}
    variables = template.variables
    listed = fields.get("variables")
    if isinstance(listed, list) and len(listed) <= len(variables):
        listed = dict(zip(variables, listed, strict=False))
    if isinstance(listed, dict) and set(listed) <= set(variables):
        values |= {name: as_text(text, f"variables.{name}", tally) for name, text in listed.items()}
    elif listed is not None:
        raise BadRow(f"variables does not fit the template's variables ({', '.join(variables)}): {listed!r:.60}")
    if not "".join(values.values()).strip():
        raise Drop("no prompt")
    if (escaped := vocabulary.escape(values)) != values:
        tally.note(ESCAPED)
    return (f"{system}\n\n" if system else "") + template.fill(escaped)


def template_shape(evidence: Evidence, template: PromptTemplate) -> Shape:
    answer = _answer_column(evidence, template.variables)
    sources, system = variable_columns(evidence, template, answer), evidence.settings.system

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        if not (reply := answer_text(field(fields, answer), answer, tally)).strip():
            raise Drop("no answer")
        prompt = filled_prompt(template, sources, system, fields, evidence.vocabulary, tally)
        return [MarkedText(prompt + reply, [Span(len(prompt), len(prompt) + len(reply))])]

    filled = ", ".join(name if name == column else f"{name}: {column}" for name, column in sources.items())
    used = [*sources.values(), answer, "variables"]
    trained = TrainedColumns(list(sources.values()), answer, {column: name for name, column in sources.items()})
    description = f"template filled from {filled or 'variables'}, answer: {answer}"
    return Shape("template", description, used, convert, trained=trained)


def pasted_shape(evidence: Evidence) -> Shape:
    answer = _answer_column(evidence, ())
    system = [] if evidence.settings.system is None else [Turn("system", evidence.settings.system)]

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        variables = field(fields, "variables")
        variables = list(variables.values()) if isinstance(variables, dict) else variables
        variables = variables if isinstance(variables, list) else [variables]
        texts = [as_text(text, "variables", tally) for text in variables]
        prompt, reply = "\n\n".join(text for text in texts if text.strip()), text_field(fields, answer, tally)
        if not reply.strip() or not prompt:
            raise Drop("no prompt" if reply.strip() else "no answer")
        return [Conversation([*system, Turn("user", prompt), Turn("assistant", reply)])]

    return Shape("pasted", "inputs with their outputs", ["variables", answer], convert)
