"""Checking that all the text of a conversation comes out of its template."""

import json
import re
from collections.abc import Iterator
from typing import Any

from luthier.data.rows import Tally
from luthier.data.samples import Conversation

MOST_COUNTED = 200
THINK_TAGS = re.compile("</?think>")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _supplied(conversation: Conversation) -> Iterator[tuple[str, str]]:
    """Each piece of text, with what it is part of."""
    for turn in conversation.turns:
        for piece in (turn.reasoning, *THINK_TAGS.split(turn.content)):
            yield piece.strip(), f"text of a {turn.role} turn"
        for call in turn.tool_calls:
            yield from ((piece.strip(), "part of a tool call") for piece in _strings(call["function"]))


def _times_in(texts: list[str], piece: str) -> int:
    """How often a piece is in the text: as it is, as JSON, or as Python prints it."""
    spellings = {piece, json.dumps(piece)[1:-1], json.dumps(piece, ensure_ascii=False)[1:-1], repr(piece)[1:-1]}
    return sum(text.count(spelling) for text in texts for spelling in spellings)


def report_lost_text(conversation: Conversation, texts: list[str], tally: Tally) -> None:
    if not texts:
        return
    supplied = [(piece, source) for piece, source in _supplied(conversation) if piece]
    place, out_of_order = 0, {}
    for piece, source in supplied:
        if (found := texts[-1].find(piece, place)) >= 0:
            place = found + len(piece)
        else:
            out_of_order[piece] = source
    # A lost piece may also stand inside another, as an argument does in the question, so occurrences are counted.
    doubted = dict(supplied) if out_of_order and len(supplied) <= MOST_COUNTED else out_of_order
    all_supplied = "\0".join(piece for piece, _ in supplied) if doubted else ""
    lost = {source for piece, source in doubted.items() if _times_in(texts, piece) < all_supplied.count(piece)}
    for tool in conversation.tools:
        function = tool["function"] if isinstance(tool["function"], dict) else {}
        pieces = _strings([function.get("name"), function.get("description")])
        if any(piece not in texts[-1] and not _times_in(texts, piece.strip()) for piece in pieces):
            lost.add("part of a tool's definition")
    for source in sorted(lost):
        tally.note(f"The chat template drops or rewrites {source}")
    speakers = (turn.extras["name"] for turn in conversation.turns if "name" in turn.extras and turn.role != "tool")
    if any(name not in texts[-1] for name in speakers):
        tally.leave_out(["name"])
