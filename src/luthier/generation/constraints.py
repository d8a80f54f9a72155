"""Which tokens may come next, so that an answer is valid. JSON and other grammars are llguidance's work."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from luthier.data.chat.vocabulary import Vocabulary

SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
"""Bounded, or a model that is denied its first choice may write spaces until its tokens run out."""
MOST_GRAMMAR_CHARACTERS = 200_000
GRAMMARS_KEPT = 8


class ConstraintError(Exception):
    """A grammar cannot be compiled, or has become too complex to follow."""


class Constraint(Protocol):
    def allows(self, token: int) -> bool: ...

    def allowed(self, size: int) -> Tensor:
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

    def allowed(self, size: int) -> Tensor:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        return torch.from_numpy(np.unpackbits(bits, count=size, bitorder="little").astype(bool))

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
