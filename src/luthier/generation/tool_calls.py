"""Tool calls in an answer's text: holding them to the tools that there are, and reading them back."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from luthier.generation.constraints import Grammars, Matching, json_rule
from luthier.generation.frames import ToolFrame

TOKENS_SEARCHED = 48


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object, as the model wrote it."""


def _spaced_freely(text: str) -> str:
    return r"\s*".join(map(re.escape, "".join(text.split())))


class CallFormat:
    def __init__(self, frame: ToolFrame, end_token: str) -> None:
        self.frame, self.closing = frame, frame.before_result.partition(end_token)[0]
        named = rf"([^\s\"<>]+?)\s*{_spaced_freely(frame.before_arguments)}\s*(?={{)"
        self._first, self._next = (
            re.compile(rf"\s*{_spaced_freely(before)}\s*{named}") for before in (frame.before_name, frame.between_calls)
        )

    def text_before_calls(self, text: str) -> str:
        """The part of an unfinished answer that cannot turn out to belong to a call."""
        mark = self.frame.before_name.split()[0]
        text = text.partition(mark)[0]
        begun = max((size for size in range(len(mark)) if text.endswith(mark[:size])), default=0)
        return text[: len(text) - begun].rstrip()

    def read(self, text: str) -> tuple[str, list[Call]]:
        """An answer's text and calls. If they are malformed, or more text follows them, it is all text."""
        calls, first = [], self._first.search(text)
        found, end = first, 0
        while found:
            try:
                _, end = json.JSONDecoder().raw_decode(text, found.end())
            except (ValueError, RecursionError):
                return text, []
            calls.append(Call(found[1], text[found.end() : end]))
            found = self._next.match(text, end)
        if first is None or not "".join(self.closing.split()).startswith("".join(text[end:].split())):
            return text, []
        return text[: first.start()], calls


class CallRules(NamedTuple):
    schemas: Mapping[str, Mapping[str, Any]]
    """Of each tool's arguments, by its name."""
    is_begun: bool
    """Whether the prompt ends where a call's name is due."""
    allows_several: bool
    loose: frozenset[str] = frozenset()
    """The tools whose schemas need be followed only as far as a grammar can."""


class ValidCalls:
    """A constraint that leaves text free. Once a call begins, it must name a tool and give it fitting arguments."""

    def __init__(self, form: CallFormat, rules: CallRules, grammars: Grammars) -> None:
        self.frame, self.rules, self.grammars = form.frame, rules, grammars
        # Models write an object's last brace and the call's as one token.
        self._ending = next(each for each in ("}\n", "}", "") if form.closing.startswith(each))
        self._opening, self._free_tokens = self.frame.before_name, list[int]()
        every_call = self._call_from("")  # Also when none is begun, so that a bad schema is refused at once.
        self._call = every_call if rules.is_begun else None

    def _call_from(self, written: str) -> Matching | None:
        """The grammar of the rest of a call, of which `written` has come after its opening."""
        choices, values = [], []
        for index, (name, schema) in enumerate(self.rules.schemas.items()):
            head = name + self.frame.before_arguments
            if head.startswith(written) and head != written:
                choices.append(f"{json.dumps(head.removeprefix(written))} arguments{index}")
                values.append(f"arguments{index}: {json_rule(schema, loosely=name in self.rules.loose)}")
        start = f"start: ({' | '.join(choices)}) {json.dumps(self._ending) if self._ending else ''}"
        return self.grammars.constraint("\n".join([start, *values])) if choices else None

    def allows(self, token: int) -> bool:
        return self._call is None or self._call.allows(token)

    def allowed(self, size: int) -> Tensor:
        return self._call.allowed(size) if self._call else torch.ones(size, dtype=torch.bool)

    def advance(self, token: int) -> None:
        if self._call:
            self._call.advance(token)
            if self._call.is_complete and self.rules.allows_several:
                self._call, self._free_tokens = None, []
                self._opening = self.frame.between_calls.removeprefix(self._ending)
            return
        self._free_tokens.append(token)
        text = self.grammars.vocabulary.decode(self._free_tokens[-TOKENS_SEARCHED:])
        if self._opening.strip() and self._opening in text:
            self._call = self._call_from(text.rpartition(self._opening)[2])
