"""Weights for parts of turns. The parts go through the template in brackets, which show where they come out."""

import re
from bisect import bisect_right
from dataclasses import replace

from luthier.data.samples import Conversation, MarkedText, Span, Turn

OPEN, AFTER_WEIGHT, CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
"""Unicode keeps these for use inside programs."""
BRACKET = re.compile(f"{OPEN}([-+.e0-9]+){AFTER_WEIGHT}|{CLOSE}")
PLAIN_STRETCH = re.compile(r"(?:(?!</?think>)\S)(?:(?:(?!</?think>).)*(?:(?!</?think>)\S))?|</?think>", re.DOTALL)
"""Templates trim text and cut it at these tags, so brackets stay inside both."""


def _in_brackets(text: str, weight: float) -> str:
    def wrap(match: re.Match[str]) -> str:
        return match[0] if match[0] in ("<think>", "</think>") else f"{OPEN}{weight!r}{AFTER_WEIGHT}{match[0]}{CLOSE}"

    return PLAIN_STRETCH.sub(wrap, text)


def _bracketed(turn: Turn) -> Turn:
    parts = turn.parts or [Span(0, len(turn.content))]
    content = "".join(_in_brackets(turn.content[start:end], turn.weight * weight) for start, end, weight in parts)
    return replace(turn, content=content)


def bracket(conversation: Conversation, *, everything: bool) -> Conversation:
    """Put brackets around each part that has a weight of its own. With `everything`, in prompts too."""

    def is_weighted(turn: Turn) -> bool:
        return bool(turn.parts) or (everything and turn.weight != 1)

    if not any(map(is_weighted, conversation.turns)):
        return conversation
    return replace(conversation, turns=[_bracketed(turn) if is_weighted(turn) else turn for turn in conversation.turns])


def apply(marked: MarkedText) -> MarkedText:
    """Take the brackets out, and weigh what they held wherever it lies in a span that is trained."""
    ends, removed, parts, opened = [0], [0], [], None
    for match in BRACKET.finditer(marked.text):
        place = match.start() - removed[-1]
        if match[1]:
            opened = Span(place, place, float(match[1]))
        elif opened:
            parts.append(opened._replace(end=place))
        ends.append(match.end())
        removed.append(removed[-1] + len(match[0]))

    def moved(place: int) -> int:
        return place - removed[bisect_right(ends, place) - 1]

    spans = [Span(moved(span.start), moved(span.end), span.weight) for span in marked.spans]
    inside = [part for part in parts if any(span.start <= part.start < span.end for span in spans)]
    # A token that straddles two parts takes the later weight, and should rather be trained than not.
    return replace(
        marked, text=BRACKET.sub("", marked.text), spans=spans + sorted(inside, key=lambda part: part.weight)
    )
