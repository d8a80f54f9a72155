"""Plain text, whole or with its first turns as a prompt."""

import re

from luthier.data.rows import BadRow, Drop, Tally
from luthier.data.samples import Document, MarkedText, Sample, Span, Turn
from luthier.data.shapes.dialogue import RowExtras
from luthier.data.shapes.shape import Evidence, Fields, Shape, text_field
from luthier.data.shapes.written_chats import written_turns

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
    splits_chats = settings.format == "auto" and settings.checks_values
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
