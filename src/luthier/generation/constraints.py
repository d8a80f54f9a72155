"""Which tokens may come next, so that an answer or a tool call is valid. Grammars are llguidance's work."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.generation.prompting import ToolFrame

SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
"""Bounded, or a model that is denied its first choice may write spaces until its tokens run out."""
MOST_GRAMMAR_CHARACTERS = 200_000
GRAMMARS_KEPT = 8
Allowed = NDArray[np.bool_]


class ConstraintError(Exception):
    """A grammar cannot be compiled, or has become too complex to follow."""


class Constraint(Protocol):
    def allows(self, token: int) -> bool: ...

    def allowed(self, size: int) -> Allowed:
        """Whether each of the `size` tokens may come next."""

    def advance(self, token: int) -> None: ...


class Matching:
    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher
        self._check()

    def _check(self) -> None:
        if self.matcher.is_error():
            raise ConstraintError(self.matcher.get_error().strip().partition("\n")[0][:300])

    def allows(self, token: int) -> bool:
        return bool(self.matcher.validate_tokens([token]))

    def allowed(self, size: int) -> Allowed:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=size, bitorder="little").astype(bool)

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    @property
    def is_complete(self) -> bool:
        return bool(self.matcher.is_accepting())


def json_rule(schema: Mapping[str, Any], *, loosely: bool = False) -> str:
    """The part of a Lark grammar that stands for a value with this JSON Schema.

    `loosely` passes over the keywords that no grammar can follow, such as uniqueItems, where they are else refused.
    """
    options = SPACING | ({"lenient": True, "coerce_one_of": True} if loosely else {})
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def json_grammar(schema: Mapping[str, Any], *, loosely: bool = False) -> str:
    # After some prompts, tokenizers write the first brace with a space before it.
    return f'start: " "? value\nvalue: {json_rule(schema, loosely=loosely)}'


class Grammars:
    """Makes constraints for one model's tokens."""

    def __init__(self, vocabulary: Vocabulary, stop_tokens: Sequence[int]) -> None:
        self.vocabulary, self.stop_tokens = vocabulary, stop_tokens
        self._compiled = lru_cache(GRAMMARS_KEPT)(self._compile)

    @cached_property
    def tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        if self.vocabulary.backend is None or not self.stop_tokens:
            raise ConstraintError("this model's tokenizer has no tokenizer.json or no end token")
        size = max(self.vocabulary.size, len(self.vocabulary.tokenizer))
        try:
            return LLTokenizer(self.vocabulary.backend.to_str(), n_vocab=size, eos_token=list(self.stop_tokens))
        except ValueError as error:
            raise ConstraintError(f"llguidance cannot read this model's tokenizer ({error})") from None

    def _compile(self, lark_grammar: str) -> Any:
        from llguidance import LLMatcher

        if len(lark_grammar) > MOST_GRAMMAR_CHARACTERS:
            raise ConstraintError(f"it is longer than the limit of {MOST_GRAMMAR_CHARACTERS:,} characters")
        matcher = LLMatcher(self.tokenizer, lark_grammar, log_level=0)
        Matching(matcher).allowed(1)  # Many a grammar that cannot be followed fails only at its first token.
        return matcher

    def constraint(self, lark_grammar: str) -> Matching:
        """A new one at its start. A grammar is compiled once, however many answers follow it."""
        return Matching(self._compiled(lark_grammar).deep_copy())

    def bytes_of(self, token: int) -> bytes:
        """What a token spells, which may be part of a character."""
        try:
            return bytes(self.tokenizer.decode_bytes([token]))
        except ConstraintError:
            return self.vocabulary.decode([token]).encode()


TOKENS_SEARCHED = 48


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object, as the model wrote it."""


def _spaced_freely(text: str) -> str:
    return r"\s*".join(map(re.escape, "".join(text.split())))


CALL_ID = re.compile(r',\s*"id":\s*"[^"]*"')
"""Mistral's templates write one after a call's arguments. Its models write any, or none."""


class CallFormat:
    def __init__(self, frame: ToolFrame, end_token: str) -> None:
        self.frame, self.closing = frame, frame.before_result.partition(end_token)[0]
        named = rf"([^\s\"<>]+?)\s*{_spaced_freely(frame.before_arguments)}\s*(?={{)"
        befores = frame.before_name, CALL_ID.sub("", frame.between_calls)
        self._first, self._next = (re.compile(rf"\s*{_spaced_freely(before)}\s*{named}") for before in befores)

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
            end = given.end() if (given := CALL_ID.match(text, end)) else end
            found = self._next.match(text, end)
        if first is None or not "".join(CALL_ID.sub("", self.closing).split()).startswith("".join(text[end:].split())):
            return text, []
        return text[: first.start()], calls

    def tries_a_call(self, text: str) -> bool:
        """Llama 3 has no mark for a call, so an answer in JSON may well begin as one does."""
        mark = self.frame.before_name.split()[0]
        return bool(self._first.search(text)) if mark.startswith("{") else mark in text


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

    def allowed(self, size: int) -> Allowed:
        return self._call.allowed(size) if self._call else np.ones(size, bool)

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
