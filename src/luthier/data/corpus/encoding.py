"""Samples to examples: tokenize whole texts in batches, weigh by character span, and fit to the length limit."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from luthier.data.chat.long_prompts import tokens_to_cut
from luthier.data.chat.marking import mark
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.rows import BadRow, Drop, Tally, TooLong
from luthier.data.samples import Conversation, Document, Feedback, MarkedText, Prompt, Sample, Span, TokenRow
from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData
from luthier.recipe.schema import Data
from luthier.sequences.example import Example
from luthier.sequences.group import Asked, Group
from luthier.sequences.packs import shared_length


class Kind(IntEnum):
    ANSWERS = 0
    TEXT = 1
    """Plain text from its beginning, which may follow other text in a block."""
    TEXT_CONTINUED = 2
    GOOD = 3
    BAD = 4
    """These two are feedback. A pair counts as a row of its own, which its good side starts."""


class Parsed(NamedTuple):
    place: str
    samples: list[Sample]
    sort_key: Any = None
    weight: float = 1.0


class Encoded(NamedTuple):
    example: Example
    kind: Kind
    starts_row: bool
    sort_key: Any
    prompt: str | None = None
    """Of feedback, as text: its last token may differ by answer."""
    asked: Asked | None = None


def group_of(examples: Iterable[Example], kinds: Iterable[int], asked: Asked | None = None) -> Group:
    return Group(tuple(examples), (), tuple(kind == Kind.GOOD for kind in kinds if kind >= Kind.GOOD), asked)


def reject(error: BadRow | Drop, settings: Data, tally: Tally) -> None:
    """Count the row at `tally.place`, or stop at it."""
    if isinstance(error, Drop):
        tally.drop(str(error))
    elif settings.bad_rows == "skip":
        tally.drop("bad row", str(error))
    elif isinstance(error, TooLong):
        raise InputError(tally.place, f"{error}.", "\nRaise --max-length, or use --overlong cut or --overlong drop.")
    else:
        raise InputError(tally.place, f"{error}.", "\nFix the row, or leave such rows out with --bad-rows skip.")


class Encoder:
    def __init__(self, vocabulary: Vocabulary, settings: ResolvedData) -> None:
        self.vocabulary, self.settings = vocabulary, settings
        self.max_length, self.text_length = settings.max_length, settings.text_length
        self._previous_token: list[int] = []

    def encode(self, batch: Sequence[Parsed], tally: Tally) -> Iterator[Encoded]:
        rendered = []
        for row in batch:
            tally.place = row.place
            try:
                rendered.append((row, [text for sample in row.samples for text in self._render(sample, tally)]))
            except BadRow as error:
                reject(error, self.settings, tally)
        texts = [item.text for _, items in rendered for item in items if not isinstance(item, TokenRow)]
        encodings = iter(self.vocabulary.encodings(texts))
        for row, items in rendered:
            tally.place = row.place
            paired = [(item, None if isinstance(item, TokenRow) else next(encodings)) for item in items]
            try:
                examples = self._examples(paired, tally)
            except (BadRow, Drop) as error:
                reject(error, self.settings, tally)
                continue
            for index, (example, kind) in enumerate(examples):
                if row.weight != 1:
                    example = Example(example.tokens, example.weights * np.float32(row.weight))
                yield Encoded(
                    example, kind, index == 0 or (kind != Kind.ANSWERS and self.settings.group_size == 1), row.sort_key
                )

    def _fits(self, text: str) -> bool:
        return len(self.vocabulary.encode(text)) < self.max_length

    def _without_own_end(self, conversation: Conversation, tally: Tally) -> Conversation:
        *earlier, last = conversation.turns
        said = last.content.rstrip()
        for end in (self.vocabulary.chat.end_token, self.vocabulary.tokenizer.eos_token):
            if end and last.role == "assistant" and said.endswith(end) and said != end and not last.parts:
                tally.note(f"An answer ends in {end} already, and gets no second one")
                return Conversation([*earlier, replace(last, content=said.removesuffix(end))], conversation.tools)
        return conversation

    def _note_conversation(self, conversation: Conversation, tally: Tally) -> None:
        if not self.vocabulary.has_own_template:
            tally.warn("The model has no chat template, so Luthier's plain one is used and saved with the output.")
        tally.has_tool_calls |= any(turn.tool_calls for turn in conversation.turns)
        system = conversation.turns[0].content if conversation.turns[0].role == "system" else None
        tally.system_prompts = list(dict.fromkeys([*tally.system_prompts, system]))[:2]

    def _render(self, sample: Sample, tally: Tally) -> Sequence[MarkedText | Document | TokenRow]:
        vocabulary, everything = self.vocabulary, self.settings.train_on == "all"
        if isinstance(sample, Conversation):
            self._note_conversation(sample, tally)
            return mark(
                vocabulary.chat, self._without_own_end(sample, tally), self.settings.train_on, self._fits, tally
            )
        if isinstance(sample, TokenRow):
            if everything and not sample.context and not sample.weights[1:].all():
                tally.note("The row's own labels say what is trained, in place of --train-on all")
            whole_pair = everything and sample.context
            return [TokenRow(sample.tokens, np.ones_like(sample.weights), sample.context) if whole_pair else sample]
        assert not isinstance(sample, Feedback | Prompt), "these have encoders of their own"
        inner = sample.text.rstrip().removesuffix(vocabulary.end_text)
        if isinstance(sample, Document) and vocabulary.escape(inner) != inner:
            # Plain text is given as the model is to read it: many files end each story with the end token.
            tally.note("The plain text holds a control token, which is trained as that token")
        end = "" if sample.text.rstrip().endswith(vocabulary.end_text) else vocabulary.end_text
        if isinstance(sample, Document):
            return [Document(sample.text + end * sample.last_part, sample.first_part, sample.last_part)]
        text = sample.text + end
        return [MarkedText(text, [Span(0 if everything else sample.spans[0].start, len(text))])]

    def _examples(self, paired: list[tuple[Any, Any]], tally: Tally) -> list[tuple[Example, Kind]]:
        examples: list[tuple[Example, Kind]] = []
        reasons: list[str] = []
        was_cut = was_shortened = False
        for item, encoding in paired:
            if isinstance(item, Document):
                tokens = self._tokens(item, encoding)
                examples += self._windows(self.vocabulary.with_start(tokens) if item.first_part else tokens, item)
                continue
            tokens, weights = self._weighted_tokens(item, encoding)
            if isinstance(item, MarkedText) and (cut := self._cut_from_prompt(tokens, weights)):
                tokens, weights, was_shortened = np.delete(tokens, cut), np.delete(weights, cut), True
            try:
                examples.append((self._fit(tokens, weights, getattr(item, "context", 0)), Kind.ANSWERS))
                was_cut |= len(tokens) > self.max_length
            except Drop as drop:
                reasons.append(str(drop))
        if not examples:
            raise Drop(reasons[0] if reasons else "nothing to train")
        if 1 < self.settings.group_size != len(examples):
            raise Drop(reasons[0] if reasons else f"the objective needs {self.settings.group_size} examples from a row")
        for reason in set(reasons):
            tally.note(f"Part of the row is left out: {reason}")
        self._count_cuts(tally, was_cut, was_shortened)
        return examples

    def _count_cuts(self, tally: Tally, was_cut: bool, was_shortened: bool) -> None:
        tally.truncated += was_cut or was_shortened
        if was_shortened:
            tally.has_cut_prompts = True
            tally.note(f"The prompt's middle is cut to fit {self.max_length:,} tokens; raise --max-length to keep it")
        if was_cut:
            tally.note(f"Cut to {self.max_length:,} tokens; raise --max-length to keep all of it")

    def _cut_from_prompt(self, tokens: Any, weights: Any) -> range:
        """The tokens to take out of a long prompt, so that its answer is not what is lost."""
        if len(tokens) <= self.max_length or self.settings.overlong != "cut" or not weights.any():
            return range(0)
        trained = np.flatnonzero(weights)
        answer = int(trained[-1] + 1 - trained[0])
        return tokens_to_cut(tokens[: trained[0]], answer, self.max_length, self.vocabulary)

    def _tokens(self, item: Any, encoding: Any) -> Any:
        if encoding is None:
            return self._checked(np.asarray(item.tokens, np.int64))
        ids = self.vocabulary.encode(encoding) if isinstance(encoding, str) else encoding.ids
        return self._checked(np.asarray(ids, np.int64))

    def _weighted_tokens(self, item: Any, encoding: Any) -> tuple[Any, Any]:
        tokens = self._tokens(item, encoding)
        weights = item.weights if encoding is None else self._weights(item, encoding, tokens)
        if isinstance(item, MarkedText) and not item.templated:
            tokens = self.vocabulary.with_start(tokens)
            weights = np.pad(weights, (len(tokens) - len(weights), 0))
        return tokens, weights

    def _checked(self, tokens: Any) -> Any:
        # As unsigned numbers, negative ids are too large as well, which saves a pass.
        if len(tokens) and tokens.view(np.uint64).max() >= self.vocabulary.size:
            wrong = tokens.min() if tokens.min() < 0 else tokens.max()
            raise BadRow(
                f"token id {wrong} is outside the model's {self.vocabulary.size:,} embedding rows. "
                "Use the model that the ids were made for, or grow the table with --set model.vocab_size=N"
            )
        return tokens.astype(np.int32)

    def _weights(self, text: MarkedText, encoding: Any, tokens: Any) -> Any:
        """Each token's weight, from the spans. A token that straddles the edge of a span is part of it."""
        weights, indices = np.zeros(len(tokens), np.float32), range(len(tokens))
        for span in text.spans:
            if isinstance(encoding, str):  # A tokenizer without offsets: see how far a prefix's tokens agree.
                head, through = (np.asarray(self.vocabulary.encode(text.text[:edge])) for edge in span[:2])
                first, last = shared_length(head, tokens), len(through)
            else:
                first = bisect_right(indices, span.start, key=lambda index: encoding.token_to_chars(index)[1])
                last = bisect_left(indices, span.end, key=lambda index: encoding.token_to_chars(index)[0])
            weights[first:last] = span.weight
        return weights

    def _fit(self, tokens: Any, weights: Any, context: int) -> Example:
        excess = len(tokens) - self.max_length
        if not weights[1:].any():
            raise Drop("nothing to train")
        if excess > 0:
            if self.settings.overlong == "error":
                raise TooLong(f"has {len(tokens):,} tokens, more than --max-length {self.max_length:,}")
            if self.settings.overlong == "drop":
                raise Drop(f"longer than --max-length {self.max_length:,}")
            start = max(0, min(excess, context - 1))
            tokens, weights = (values[start : start + self.max_length].copy() for values in (tokens, weights))
            if not weights[1:].any():
                raise Drop(f"the prompt alone fills --max-length {self.max_length:,}")
        weights[0] = 0
        return Example(tokens, weights)

    def _windows(self, tokens: Any, document: Document) -> Iterator[tuple[Example, Kind]]:
        """Cut a long text into windows. They overlap by one token, so that every token is predicted once."""
        if not document.first_part:
            tokens = np.concatenate([self._previous_token, tokens]).astype(np.int32)
        self._previous_token = tokens[-1:].tolist()
        for start in range(0, len(tokens) - 1, self.text_length - 1):
            window = tokens[start : start + self.text_length]
            weights = np.ones(len(window), np.float32)
            weights[0] = 0
            yield Example(window, weights), Kind.TEXT if start == 0 and document.first_part else Kind.TEXT_CONTINUED
