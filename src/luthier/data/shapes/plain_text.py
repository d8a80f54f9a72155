"""Plain text: whole, with its first turns as a prompt, or as a conversation that was written out."""

import re

from luthier.data.rows import BadRow, Drop, Tally
from luthier.data.samples import Document, MarkedText, Sample, Span, Turn
from luthier.data.shapes.dialogue import TRANSCRIPT_TURN, RowExtras
from luthier.data.shapes.shape import Evidence, Fields, Shape, text_field

ROLES = {
    **dict.fromkeys(("system", "<<sys>>"), "system"),
    **dict.fromkeys(("user", "human", "instruction", "[inst]", "<</sys>>"), "user"),
    **dict.fromkeys(("assistant", "model", "response", "[/inst]"), "assistant"),
}
TURN_OPENINGS = [
    re.compile(each)
    for each in (
        r"<\|im_start\|>(\w+)\n",  # ChatML
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
        r"<start_of_turn>(\w+)\n",  # Gemma
        r"<\|(system|user|assistant)\|>",  # Zephyr, Phi
        r"(?:\[INST\]\s*(?=<<SYS>>))?(\[/?INST\]|<</?SYS>>)",  # Llama 2, Mistral
        r"### ?(System|User|Human|Assistant):",  # Guanaco, Orca
        r"### ?(Instruction|Response):",  # Alpaca
        TRANSCRIPT_TURN.pattern,  # Anthropic
    )
]
OPENING = re.compile(
    r"\A(<s>|<bos>|<\|begin_of_text\|>|\s)*(Below is an instruction that describes a task[^\n#]{0,200}\s*)?"
)
ENDINGS = (
    "</s>",
    "<s>",
    "<eos>",
    "<end_of_turn>",
    *(f"<|{each}|>" for each in ("im_end", "eot_id", "end", "endoftext", "end_of_text")),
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
    opening = next((each for each in TURN_OPENINGS if each.match(text)), None)
    if opening is None:
        return None
    _, *parts = opening.split(text)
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
