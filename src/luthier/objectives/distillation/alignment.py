"""Lining a student's tokens up with those of a teacher that has another tokenizer, by the bytes that they spell."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.samples import Conversation
from luthier.generation.constraints import Grammars
from luthier.generation.prompting import Prompting
from luthier.sequences.example import Example
from luthier.weights.blueprint import Blueprint

END = b"\xff end"
"""What an end token spells. No text does."""


def spellings(vocabulary: Vocabulary, stop_tokens: Sequence[int]) -> list[bytes]:
    """Each token's bytes. Other control tokens, and rows without a token, spell nothing."""
    grammars, known = Grammars(vocabulary, stop_tokens), min(vocabulary.size, len(vocabulary.tokenizer))
    controls = {token for token, added in vocabulary.tokenizer.added_tokens_decoder.items() if added.special}
    spelt = [END if x in stop_tokens else b"" if x in controls else grammars.bytes_of(x) for x in range(known)]
    return spelt + [b""] * (vocabulary.size - known)


class Translated(NamedTuple):
    """One answer as the teacher reads it."""

    example: Example
    covers: dict[int, range]
    """For each of the student's tokens that begins where one of the teacher's does: the teacher's that it reaches."""


class Alignment:
    def __init__(self, student: Vocabulary, stop_tokens: Sequence[int], teacher: Blueprint) -> None:
        self.student, self.teacher, self.stop_tokens = student, teacher.vocabulary, stop_tokens
        self.prompting = Prompting.load(Path(teacher.spec.start_from or teacher.spec.name), self.teacher)
        self.longest = None if teacher.ropes else teacher.context
        self.ours, self.theirs = spellings(student, stop_tokens), spellings(self.teacher, self.prompting.stop_tokens)

    @cached_property
    def mapping(self) -> NDArray[np.int64]:
        """For each of the teacher's tokens, the longest of the student's that begins it; one past them all if none."""
        by_bytes = {spelt: token for token, spelt in enumerate(self.ours) if spelt} | {END: self.stop_tokens[0]}

        def longest_beginning(spelt: bytes) -> int:
            beginnings = (spelt[:end] for end in range(len(spelt), 0, -1))
            return next((by_bytes[each] for each in beginnings if each in by_bytes), len(self.ours))

        return np.array(list(map(longest_beginning, self.theirs)), np.int64)

    def _prompt(self, tokens: NDArray[np.int32]) -> list[int]:
        """In the teacher's own template, if the turns can be read back, and otherwise as the same text."""
        text = self.student.decode_escaped(tokens.tolist())
        turns = (self.student.split_chat(text + "x") or [])[:-1] if self.prompting.answers_prompts else []
        if len(turns) > 1 and turns[0].role == "system" and self.student.chat.prompt(Conversation(turns[1:])) == text:
            turns = turns[1:]  # The student's template has added it.
        if turns:
            return self.prompting.tokens(turns, self.teacher)
        plain = self.teacher.encode(text.removeprefix(self.student.start_text))
        return list(self.teacher.with_start(plain).tolist()) or [self.prompting.stop_tokens[-1]]

    def _piece(self, ours: list[bytes]) -> tuple[list[int], dict[int, range]]:
        """The teacher's tokens for some text or for end tokens, and what the student's cover, counted from 0."""
        spelt = b"".join(ours)
        tokens = [self.prompting.stop_tokens[0]] * len(ours)
        if ours[0] != END:
            tokens = self.teacher.encode(self.teacher.escape(spelt.decode(errors="replace")))
        theirs = [self.theirs[token] for token in tokens]
        added = int(b"".join(theirs) == b" " + spelt)  # Some tokenizers put a space before every text.
        edges, covers, start = list(accumulate(map(len, theirs), initial=-added)), {}, 0
        whole = b"".join(theirs)[added:]
        for place, own in enumerate(ours):
            if not whole.startswith(own, start):
                break
            first = bisect_left(edges, start)
            if own and edges[first] == start:
                covers[place] = range(first, bisect_left(edges, start + len(own)))
            start += len(own)
        return tokens, covers

    def translate(self, example: Example) -> Iterator[Translated]:
        for start, end, is_trained in example.spans():
            if not is_trained:
                continue
            tokens, covers, place = self._prompt(example.tokens[:start]), dict[int, range](), start
            prompt_length = len(tokens)
            for _, run in groupby((self.ours[token] for token in example.tokens[start:end]), END.__eq__):
                more, found = self._piece(spelt := list(run))
                covers |= {place + at: range(len(tokens) + x.start, len(tokens) + x.stop) for at, x in found.items()}
                tokens, place = tokens + more, place + len(spelt)
            tokens = tokens[: self.longest]
            if covers := {at: each for at, each in covers.items() if each.stop <= len(tokens)}:
                weights = (np.arange(len(tokens)) >= prompt_length).astype(np.float32)
                yield Translated(Example(np.array(tokens, np.int32), weights), covers)

    def share_lined_up(self, examples: Sequence[Example]) -> float:
        lined_up = sum(len(each.covers) for example in examples for each in self.translate(example))
        return lined_up / sum(len(example.trained) for example in examples)
