"""What a row means, before tokenizing."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from luthier.sequences.rows import Asked


class Span(NamedTuple):
    start: int
    end: int
    weight: float = 1.0


@dataclass
class Turn:
    role: str
    content: str
    weight: float = 1.0
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    extras: dict[str, str] = field(default_factory=dict)
    """`name` and `tool_call_id`, which some chat templates read."""
    parts: list[Span] = field(default_factory=list, repr=False)
    """All of the content in order, if its parts differ in weight. `generate` keys its rows by the repr."""

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.tool_calls or self.reasoning)

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and self.weight > 0 and not self.is_empty


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def tools_text(self) -> str:
        """The tools as JSON, one a line."""
        return "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in self.tools)


@dataclass
class MarkedText:
    """Text in which only the character spans are trained. Later spans override earlier ones."""

    text: str
    spans: list[Span]
    templated: bool = False
    """A chat template has already placed the start and end tokens."""


@dataclass
class Document:
    """Plain text, all of it trained. A large file arrives as several parts."""

    text: str
    first_part: bool = True
    last_part: bool = True


@dataclass
class TokenRow:
    tokens: NDArray[np.int64]
    weights: NDArray[np.float32]
    context: int = 0
    """Leading tokens that may be cut before any target is."""


@dataclass
class Feedback:
    """A chosen and a rejected answer with their prompt, or one answer that is good or bad."""

    sides: tuple[Conversation | MarkedText, ...]
    are_good: tuple[bool, ...]


@dataclass
class OpenPrompt:
    """A conversation or a filled template that ends where the model is to answer."""

    content: Conversation | str
    asked: Asked
    identity: str = ""
    """What tells its row from others, where its prompt does not."""


def as_messages(turns: Iterable[Turn]) -> list[dict[str, Any]]:
    return [
        {"role": turn.role, "content": turn.content, **turn.extras}
        | ({"tool_calls": turn.tool_calls} if turn.tool_calls else {})
        for turn in turns
    ]


def with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """A message as OpenAI's API takes it."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def answered_row(prompt: Conversation, answer: str) -> dict[str, Any]:
    """A row that trains only this answer: earlier ones are context, and not the model's own."""
    earlier = [each | ({"weight": 0} if each["role"] == "assistant" else {}) for each in as_messages(prompt.turns)]
    tools = {"tools": prompt.tools} if prompt.tools else {}
    return {"messages": [*earlier, {"role": "assistant", "content": answer}], **tools}


Sample = Conversation | MarkedText | Document | TokenRow | Feedback | OpenPrompt
