"""A model's tokenizer, with the limits that its examples must respect."""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from luthier.data.chat.control_tokens import BREAK, Escaper, break_removing, special_tokens
from luthier.data.chat.format import MARK, ChatFormat
from luthier.data.chat.saved_template import Templates
from luthier.data.rows import BadRow
from luthier.data.samples import Turn
from luthier.errors import InputError
from luthier.sequences.rows import Example
from luthier.storage import digest, read_json, write_json


class Splitter:
    """Splits a rendered conversation into turns, by the fixed text that the template puts around them."""

    def __init__(self, chat: ChatFormat) -> None:
        self.start_token, self.end_token = chat.tokenizer.bos_token or "", chat.end_token

        def between(*roles: str, for_reply: bool = False) -> list[str]:
            return chat.render([Turn(role, MARK) for role in roles], for_reply=for_reply).split(MARK)

        opening, *_, before_answer, after_answer, _, ending = between("user", "assistant", "user", "assistant")
        self.before_answer = os.path.commonprefix([before_answer, between("user", for_reply=True)[-1]])  # noqa: RUF071
        self._sign = self.before_answer.strip()
        self.after_answer, self.ending = after_answer, ending.strip()
        # The template may open with a system prompt of its own, which the text need not have.
        self.user_openings = [self._bare(opening), self._bare(after_answer.rpartition(self.end_token)[2])]
        self.around_system = between("system", "user", "assistant")[:2] if chat.abilities.system else None

    def _bare(self, text: str) -> str:
        """The text without a start token, which some tokenizers use to open every turn."""
        return text.lstrip().removeprefix(self.start_token).lstrip()

    def _opening(self, text: str) -> tuple[list[Turn], str] | None:
        """Any system turn, and the text from the first question on."""
        if self.around_system and (before := self._bare(self.around_system[0])) and text.startswith(before):
            system, found, rest = text[len(before) :].partition(self.around_system[1])
            if found and self.around_system[1].strip():
                return [Turn("system", system)], rest
        opening = next((each for each in self.user_openings if each and text.startswith(each)), None)
        return None if opening is None else ([], text[len(opening) :])

    def split(self, text: str) -> list[Turn] | None:
        """The turns, or `None` if the text is not one conversation of questions and answers in this template."""
        if not self._sign or self._sign not in text:
            return None
        opened = self._opening(self._bare(text)) or self._opening(self._bare(self._bare(text)))
        if opened is None:
            return None
        turns, rest = opened
        rest = rest.rstrip().removesuffix(self.ending) if self.ending else rest
        for exchange in rest.split(self.after_answer):
            question, found, answer = exchange.partition(self.before_answer)
            if not found:
                return None
            turns += [Turn("user", question), Turn("assistant", answer)]
        turns[-1].content = turns[-1].content.removesuffix(self.end_token)
        return None if any(self.end_token in turn.content for turn in turns) else turns


PIECE_CHARACTERS = 20_000
TOKENS_AT_A_CUT = 64
"""More than a cut inside a word can add."""


@dataclass
class Vocabulary:
    tokenizer: Any
    size: int
    """Rows in the embedding table."""
    has_own_template: bool = True

    sees_pictures: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.backend is not None:
            # A saved tokenizer may carry the padding and truncation of its last use.
            self.backend.no_padding()
            self.backend.no_truncation()
        if not self.tokenizer.chat_template:
            self.has_own_template = False
            template = files("luthier.data.chat").joinpath("default_template.jinja").read_text(encoding="utf-8")
            self.tokenizer.chat_template = ("{{- bos_token -}}\n" if self.start_text else "") + template

    @property
    def backend(self) -> Any:
        return getattr(self.tokenizer, "backend_tokenizer", None)

    @cached_property
    def start_text(self) -> str:
        """The start token, if the tokenizer puts one before plain text."""
        adds_start = self.tokenizer("a")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return str(self.tokenizer.bos_token) if adds_start else ""

    @cached_property
    def end_text(self) -> str:
        if self.tokenizer.eos_token is None:
            raise InputError(self.tokenizer.name_or_path, "the tokenizer has no end token.", "Set its eos_token.")
        return str(self.tokenizer.eos_token)

    @property
    def picture_token(self) -> int | None:
        return None

    @cached_property
    def chat(self) -> ChatFormat:
        if not self.has_own_template:
            _ = self.end_text
        return ChatFormat(self.tokenizer, self.picture_token)

    @cached_property
    def _splitter(self) -> Splitter | None:
        try:
            return Splitter(self.chat)
        except (InputError, BadRow, ValueError):  # Plain text needs no working template.
            return None

    def split_chat(self, text: str) -> list[Turn] | None:
        """The turns of a text that is a conversation in this model's own template."""
        return self._splitter.split(text) if self._splitter else None

    def with_chat_template(self, template: Templates) -> "Vocabulary":
        tokenizer = copy(self.tokenizer)
        tokenizer.chat_template = template
        return Vocabulary(tokenizer, self.size)

    @cached_property
    def fingerprint(self) -> str:
        rules = self.backend.to_str() if self.backend is not None else self.tokenizer.get_vocab()
        return digest([rules, self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.size])

    def save(self, folder: Path) -> None:
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
            raise error if isinstance(error, OSError) else OSError(str(error)) from None

    def with_start(self, tokens: Any) -> Any:
        """The tokens after the start token. Added as text, it would change how the first word is tokenized."""
        start = [self.tokenizer.bos_token_id] if self.start_text else []
        return np.asarray(tokens if list(tokens[:1]) == start else np.concatenate([start, tokens]), np.int32)

    @cached_property
    def escape(self) -> Escaper:
        """Makes a user's text stay text, where no chat template is between it and the tokenizer."""
        return Escaper(special_tokens(self.tokenizer))

    @cached_property
    def _backend_for_escapes(self) -> Any:
        return break_removing(self.backend)

    def encodings(self, texts: list[str]) -> Sequence[Any]:
        """Each text's ids with their offsets. A tokenizer that has no offsets gives the texts back."""
        if self.backend is None:
            return texts
        found = self.backend.encode_batch(texts, add_special_tokens=False)
        for at, text in enumerate(texts):
            if BREAK in text:
                found[at] = self._backend_for_escapes.encode(text, add_special_tokens=False)
        return list(found)

    def encode(self, text: str) -> list[int]:
        if BREAK not in text:
            return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])
        if self.backend is None:
            return [token for piece in text.split(BREAK) for token in self.encode(piece)]
        return list(self._backend_for_escapes.encode(text, add_special_tokens=False).ids)

    def is_surely_longer(self, text: str, limit: int) -> bool:
        """Whether the text has far more tokens than the limit. It reads no more of a huge text than that takes."""
        count = 0
        for start in range(0, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
            count += len(self.encode(text[start : start + PIECE_CHARACTERS])) - TOKENS_AT_A_CUT
            if count > limit:
                return True
        return False

    def ends_of(self, text: str, limit: int) -> str:
        """A huge text without its middle. Each end that is left has more tokens than the limit."""
        size = 2 * PIECE_CHARACTERS
        while 2 * size < len(text):
            if self.is_surely_longer(text[:size], limit) and self.is_surely_longer(text[-size:], limit):
                return text[:size] + text[-size:]
            size *= 2
        return text

    @cached_property
    def markers(self) -> list[int]:
        """The added tokens, of which a template builds its turns."""
        return [token for token, added in self.tokenizer.added_tokens_decoder.items() if added.content.strip()]

    @cached_property
    def line_breaks(self) -> list[int]:
        """The tokens that hold one, as byte-level and SentencePiece vocabularies spell it."""
        spellings = ("\n", "\u010a", "<0x0A>")
        return [token for text, token in self.tokenizer.get_vocab().items() if any(each in text for each in spellings)]

    def decode_escaped(self, tokens: Sequence[int]) -> str:
        """Text that encodes to these tokens again: a control token that was only spelt stays so."""
        runs = groupby(tokens, set(self.markers).__contains__)
        texts = [(is_marker, self.decode(run)) for is_marker, run in runs]
        pieces = [text if is_marker else self.escape(text) for is_marker, text in texts]
        # Decoded apart, a piece may lose its leading space.
        return "".join(pieces) if any(BREAK in piece for piece in pieces) else self.decode(tokens)

    def without_markers(self, tokens: Any) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def decode(self, tokens: Any) -> str:
        """The tokens as text. Ids without any, such as audio codes, are shown as numbers."""
        tokens, known = [int(token) for token in tokens], len(self.tokenizer)
        if all(token < known for token in tokens):
            return str(self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))
        return "".join(self.decode([token]) if token < known else f"<{token}>" for token in tokens)


MOST_ROOM = 256
"""Tokens that are left for an answer, unless it needs more."""
FEWEST_KEPT = 8


def _middle_of_a_stretch(prompt: Sequence[int], limit: int, markers: Sequence[int]) -> range:
    """The middle of the last stretch that is long enough, since a question stands at a text's start or at its end.

    The `markers` and pictures tell the stretches apart, and all stay. The range is empty if no stretch is long enough.
    """
    excess = len(prompt) - limit
    edges = [-1, *np.flatnonzero(np.isin(prompt, markers) | (np.asarray(prompt) < 0)).tolist(), len(prompt)]
    for before, after in zip(edges[-2::-1], edges[:0:-1], strict=True):
        if excess > 0 and (kept := after - before - 1 - excess) >= FEWEST_KEPT:
            start = before + 1 + (kept + 1) // 2
            return range(start, start + excess)
    return range(0)


def tokens_to_cut(prompt: Sequence[int], answer: int, max_length: int, vocabulary: Vocabulary) -> range:
    """The tokens to take out of a prompt, if it leaves too little room for an answer of this length."""
    if len(prompt) + answer <= max_length or len(prompt) <= max_length // 2:
        return range(0)
    markers, line_breaks = vocabulary.markers, vocabulary.line_breaks
    # All short answers get the same limit, or the prompt's length would tell the model the label.
    limit = max(max_length // 2, max_length - max(answer, min(max_length // 4, MOST_ROOM)))
    # Within one paragraph if that can be, so that a passage is cut and not the question and options after it.
    cut = _middle_of_a_stretch(prompt, limit, [*markers, *line_breaks]) or _middle_of_a_stretch(prompt, limit, markers)
    # Under a very low limit, the template itself may take the room that was to be left for answers.
    return cut or _middle_of_a_stretch(prompt, max_length - answer, markers)


class TextBytes(Vocabulary):
    """An encoder's rows are kept as UTF-8, and tokenized as they are used.

    Its own tokens could not be turned back into text, since most encoders drop letter case and unknown characters.
    """

    START, END = 256, 257
    EMPTY_CELL = "(empty)"
    """It keeps the later columns in their places, since an encoder knows a column only by its place."""
    fingerprint, start_text = "utf-8", ""
    escape = Escaper(())

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer, self.size, self.has_own_template = tokenizer, 258, False

    def split_chat(self, text: str) -> None:
        return None

    def with_chat_template(self, template: Templates) -> Vocabulary:
        return self

    def showing_empty_lines(self) -> "TextBytes":
        """Columns are joined by an empty line, which most encoders' tokenizers drop. This one reads it as a bar.

        The change is in the tokenizer, so that other tools read the same text in the same way.
        """
        from tokenizers import Tokenizer, normalizers
        from transformers import PreTrainedTokenizerFast

        own = self.tokenizer
        if self.backend is None or own("a\n\nb")["input_ids"] != own("a b")["input_ids"]:
            return self
        backend = Tokenizer.from_str(self.backend.to_str())
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace("\n\n", " | "), *filter(None, [backend.normalizer])]
        )
        kept = {**own.special_tokens_map, "model_max_length": own.model_max_length, "split_special_tokens": True}
        return TextBytes(PreTrainedTokenizerFast(tokenizer_object=backend, **kept))

    def save(self, folder: Path) -> None:
        super().save(folder)
        config = read_json(path := folder / "tokenizer_config.json")
        if config.get("tokenizer_class") == "TokenizersBackend":  # Transformers 4 knows it only by its other name.
            write_json(path, config | {"tokenizer_class": "PreTrainedTokenizerFast"})

    def with_start(self, tokens: Any) -> Any:
        return np.array([self.START, *tokens], np.int32)

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def is_surely_longer(self, text: str, limit: int) -> bool:
        return len(text) > limit

    def decode(self, tokens: Any) -> str:
        tokens = np.asarray(tokens, np.int32)
        return tokens[tokens < self.START].astype(np.uint8).tobytes().decode(errors="replace")

    def without_markers(self, tokens: Any) -> str:
        return self.decode(tokens)

    def example(self, text: str, answer: str) -> Example:
        parts = [self.START], np.frombuffer((text + answer).encode(), np.uint8), [self.END]
        tokens = np.concatenate(parts).astype(np.int32)
        return Example(tokens, (np.arange(len(tokens)) > len(text.encode())).astype(np.float32))

    def row(self, example: Example) -> "TextRow":
        start = example.last_answer[0]
        texts = (self.decode(part) for part in (example.tokens[:start], example.tokens[start:]))
        return TextRow(next(texts), next(texts), float(example.weights[-1]))


class TextRow(NamedTuple):
    text: str
    answer: str
    weight: float = 1.0
