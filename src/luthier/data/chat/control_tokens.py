"""Keeping a user's text from being read as the model's control tokens, which would let it open a turn of its own.

A template renders to one string, in which nothing tells its own `<|im_end|>` from one that a user typed. So the user's
gets an invisible break after its first character. The tokenizer looks for control tokens first and removes the break
afterwards, and so spells the same characters with ordinary tokens.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from luthier.data.samples import Conversation, Turn

BREAK = "\ufdd3"
"""Unicode keeps it for use inside programs."""
MARKER = re.compile(r"[<\[].+[>\]]")
"""How a control token looks. Some tokenizers do not flag theirs as special."""


class Escaper:
    """Puts a break into each of some tokens, wherever it stands in a text or in a JSON value."""

    def __init__(self, tokens: Iterable[str]) -> None:
        choices = "|".join(re.escape(token) for token in sorted(tokens) if len(token) > 1) or "(?!)"
        self._token, self._first_character = re.compile(choices), re.compile(f"(?={choices})(.)", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._first_character.sub(rf"\1{BREAK}", value) if self._token.search(value) else value
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value


def special_tokens(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}


class TurnEscaper:
    """Escapes each turn by who wrote it. `frame` is what the template writes around the turns of a plain chat."""

    def __init__(self, tokenizer: Any, frame: str) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        markers = [token for token in added if MARKER.fullmatch(token) and "think" not in token.lower()]
        of_turns = {token for token in markers if token in frame} | {tokenizer.bos_token, tokenizer.eos_token} - {None}
        of_tools = {token for token in markers if token in str(tokenizer.chat_template)}
        self._from_outside = Escaper(special_tokens(tokenizer) | of_turns | of_tools)
        self._by_role = {
            # A system prompt may show how a call is written, and an answer may write one, or think.
            "system": Escaper(special_tokens(tokenizer) | of_turns),
            "assistant": Escaper(of_turns),
        }

    def _turn(self, turn: Turn) -> Turn:
        escape = self._by_role.get(turn.role, self._from_outside)
        content = escape(turn.content)
        if content is turn.content and not (turn.reasoning or turn.tool_calls or turn.extras):
            return turn
        calls, extras = self._from_outside(turn.tool_calls), self._from_outside(turn.extras)
        return replace(turn, content=content, reasoning=escape(turn.reasoning), tool_calls=calls, extras=extras)

    def __call__(self, conversation: Conversation) -> Conversation:
        return Conversation(list(map(self._turn, conversation.turns)), self._from_outside(conversation.tools))


def without_breaks(text: str) -> str:
    return text.replace(BREAK, "")


def break_removing(backend: Any) -> Any:
    """A copy of a tokenizer's backend that removes breaks once it has found the control tokens."""
    rules = json.loads(backend.to_str())
    removal = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
    rules["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [rules["normalizer"]])]}
    for token in rules["added_tokens"]:
        if token["special"] or MARKER.fullmatch(token["content"]):
            token["normalized"] = False  # Otherwise it is looked for after the break has gone.
    return type(backend).from_str(json.dumps(rules))
