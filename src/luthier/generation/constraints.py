"""Which tokens may come next, so that an answer is valid. JSON and other grammars are llguidance's work."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from luthier.data.chat.vocabulary import Vocabulary

SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
"""Bounded, or a model that is denied its first choice may write spaces until its tokens run out."""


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


def json_rule(schema: Mapping[str, Any]) -> str:
    """The part of a Lark grammar that stands for a value with this JSON Schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': SPACING})}"


def json_grammar(schema: Mapping[str, Any]) -> str:
    # After some prompts, tokenizers write the first brace with a space before it.
    return f'start: " "? value\nvalue: {json_rule(schema)}'


class Grammars:
    """Makes constraints for one model's tokens."""

    def __init__(self, vocabulary: Vocabulary, stop_tokens: Sequence[int]) -> None:
        self.vocabulary, self.stop_tokens = vocabulary, stop_tokens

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

    def constraint(self, lark_grammar: str) -> Matching:
        from llguidance import LLMatcher

        return Matching(LLMatcher(self.tokenizer, lark_grammar, log_level=0))

    def bytes_of(self, token: int) -> bytes:
        """What a token spells, which may be part of a character."""
        try:
            return bytes(self.tokenizer.decode_bytes([token]))
        except ConstraintError:
            return self.vocabulary.decode([token]).encode()
