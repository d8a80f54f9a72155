"""Samples to examples: tokenize whole texts in batches, weigh by character span, and fit to the length limit."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from luthier.data.chat.control_tokens import without_breaks
from luthier.data.chat.marking import mark
from luthier.data.chat.vocabulary import TextBytes, Vocabulary, tokens_to_cut
from luthier.data.pictures import pictures_in
from luthier.data.rows import BadRow, Drop, Tally, TooLong, json_text
from luthier.data.samples import Conversation, Document, Feedback, MarkedText, OpenPrompt, Sample, Span, TokenRow, Turn
from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData
from luthier.recipe.schema import Data
from luthier.sequences.packs import shared_length
from luthier.sequences.pictures import before_picture
from luthier.sequences.rows import Asked, Example
from luthier.storage import text_key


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
    fields: Mapping[str, Any] = {}
    typed_prompt: str = ""
    """The prompt as the user wrote it, where the samples have a template around it."""
    number: int = 0


class About(NamedTuple):
    """What the split and the task go by. None of it depends on the tokenizer."""

    key: int = 0
    """A hash of the prompt. 0 for token ids and pieces of a long text, which are known by their tokens."""
    earlier_keys: Sequence[int] = ()
    answers: Sequence[str] = ()
    pictures: Sequence[str] = ()
    """Their keys."""


def _answer_text(turn: Turn) -> str:
    calls = [json.dumps(call["function"], default=str) for call in turn.tool_calls]
    return "\n".join([turn.reasoning, turn.content, *calls]).strip()


def about(sample: Sample, typed_prompt: str = "") -> About:
    """A conversation's prompt is all that is said to the model but the system prompt, which settings may change."""
    if isinstance(sample, Feedback):
        return about(sample.sides[0], typed_prompt)._replace(earlier_keys=(), answers=())
    if isinstance(sample, OpenPrompt):
        turns = [Turn("user", sample.content)] if isinstance(sample.content, str) else sample.content.turns
        key = about(Conversation([*turns, Turn("assistant", "?")]), sample.identity or typed_prompt).key
        return About(key, (), [sample.asked.expected.strip()] if sample.asked.expected else [])
    if isinstance(sample, MarkedText):
        start = sample.spans[0].start
        return About(text_key(typed_prompt or sample.text[:start] or sample.text), (), [sample.text[start:].strip()])
    if not isinstance(sample, Conversation):
        return About(text_key(sample.text) if isinstance(sample, Document) else 0)
    said, keys, answers = list[str](), [], []
    for turn in sample.turns:
        if turn.is_trained:
            answers.append(_answer_text(turn))
            keys.append(text_key(typed_prompt or without_breaks(" ".join(said)) or answers[-1]))
        elif turn.role in ("user", "tool"):
            said.append(turn.content)
    if pictures := [each.key for each in pictures_in(turn.content for turn in sample.turns)]:
        return About(text_key(" ".join(sorted(set(pictures)))), (), answers, pictures)  # Whatever is asked about them.
    return About(keys[-1], [key for key in keys if key != keys[-1]], answers) if keys else About()


class Encoded(NamedTuple):
    example: Example
    kind: Kind
    starts_row: bool
    row: Parsed
    about: About
    prompt: str | None = None
    """Of feedback, as text: its last token may differ by answer."""
    asked: Asked | None = None

    def source_row(self) -> str:
        """The row's columns as JSON, without binary data. Empty if it is plain text."""
        if not self.row.samples or isinstance(self.row.samples[0], Document):
            return ""
        kept = {name: value for name, value in self.row.fields.items() if not _is_binary(value)}
        return json.dumps(kept, default=str) if isinstance(self.row.samples[0], TokenRow) else json_text(kept)


def _is_binary(value: Any) -> bool:
    return any(isinstance(each, bytes) for each in (value.values() if isinstance(value, dict) else [value]))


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
                rendered.append((row, [(text, each) for each in row.samples for text in self._render(each, tally)]))
            except BadRow as error:
                reject(error, self.settings, tally)
        texts = [item.text for _, items in rendered for item, _ in items if not isinstance(item, TokenRow)]
        # A picture can fail its row as it is encoded, so such rows are encoded one by one.
        encodings = None if self.vocabulary.sees_pictures else iter(self.vocabulary.encodings(texts))
        for row, items in rendered:
            tally.place = row.place
            try:
                paired = [(item, self._next_encoding(item, encodings), each) for item, each in items]
                examples = self._examples(paired, tally)
            except (BadRow, Drop) as error:
                reject(error, self.settings, tally)
                continue
            for index, (example, kind, sample) in enumerate(examples):
                if row.weight != 1:
                    example = Example(example.tokens, example.weights * np.float32(row.weight))
                is_a_piece = isinstance(sample, Document) and not (len(examples) == 1 and kind == Kind.TEXT)
                facts = About() if is_a_piece else about(sample, row.typed_prompt)
                if self.settings.train_on == "all":
                    facts = facts._replace(answers=())
                yield Encoded(example, kind, index == 0 or kind != Kind.ANSWERS, row, facts)

    def _next_encoding(self, item: Any, encodings: Iterator[Any] | None) -> Any:
        if isinstance(item, TokenRow):
            return None
        return next(encodings) if encodings else self.vocabulary.encodings([item.text])[0]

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
        if len(tally.tool_lists) < 2:
            tally.tool_lists = list(dict.fromkeys([*tally.tool_lists, json_text(conversation.tools)]))

    def _render(self, sample: Sample, tally: Tally) -> Sequence[MarkedText | Document | TokenRow]:
        vocabulary, everything = self.vocabulary, self.settings.train_on == "all"
        if isinstance(sample, Conversation):
            self._note_conversation(sample, tally)
            conversation = self._without_own_end(sample, tally)
            return mark(vocabulary.chat, conversation, self.settings.train_on, self._fits, tally)
        if isinstance(sample, TokenRow):
            if everything and not sample.context and not sample.weights[1:].all():
                tally.note("The row's own labels say what is trained, in place of --train-on all")
            whole_pair = everything and sample.context
            return [TokenRow(sample.tokens, np.ones_like(sample.weights), sample.context) if whole_pair else sample]
        assert not isinstance(sample, Feedback | OpenPrompt), "these have encoders of their own"
        inner = sample.text.rstrip().removesuffix(vocabulary.end_text)
        if isinstance(sample, Document) and vocabulary.escape(inner) != inner:
            # Plain text is given as the model is to read it: many files end each story with the end token.
            tally.note("The plain text holds a control token, which is trained as that token")
        end = "" if sample.text.rstrip().endswith(vocabulary.end_text) else vocabulary.end_text
        if isinstance(sample, Document):
            return [Document(sample.text + end * sample.last_part, sample.first_part, sample.last_part)]
        text = sample.text + end
        return [MarkedText(text, [Span(0 if everything else sample.spans[0].start, len(text))])]

    def _examples(self, paired: list[tuple[Any, Any, Sample]], tally: Tally) -> list[tuple[Example, Kind, Sample]]:
        examples: list[tuple[Example, Kind, Sample]] = []
        reasons: list[str] = []
        was_cut = was_shortened = False
        for item, encoding, sample in paired:
            if isinstance(item, Document):
                tokens = self._tokens(item, encoding)
                windows = self._windows(self.vocabulary.with_start(tokens) if item.first_part else tokens, item)
                examples += [(*window, sample) for window in windows]
                continue
            tokens, weights = self._weighted_tokens(item, encoding)
            if isinstance(item, MarkedText) and (cut := self._cut_from_prompt(tokens, weights)):
                tokens, weights, was_shortened = np.delete(tokens, cut), np.delete(weights, cut), True
            try:
                examples.append((self._fit(tokens, weights, getattr(item, "context", 0)), Kind.ANSWERS, sample))
                was_cut |= len(tokens) > self.max_length
            except Drop as drop:
                reasons.append(str(drop))
        if not examples:
            raise Drop(reasons[0] if reasons else "nothing to train")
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
        self._checked(np.maximum(tokens := np.asarray(ids, np.int64), 0))
        return tokens.astype(np.int32)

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
        weights[tokens < 0] = 0  # A picture is only read.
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
            end = before_picture(tokens, start + self.max_length)
            tokens, weights = (values[start:end].copy() for values in (tokens, weights))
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


class PromptEncoder(Encoder):
    """A stored example needs a target, so each prompt is stored with an end token that `Selection` takes off."""

    def _example(self, prompt: OpenPrompt, tally: Tally) -> Example:
        vocabulary = self.vocabulary
        if isinstance(prompt.content, str):
            ids = vocabulary.with_start(vocabulary.encode(prompt.content)).tolist()
        else:
            self._note_conversation(prompt.content, tally)
            ids = vocabulary.encode(vocabulary.chat.prompt(prompt.content, tally))
        tokens = self._checked(np.array([*ids, vocabulary.encode(vocabulary.end_text)[-1]], np.int64))
        return self._fit(tokens, (np.arange(len(tokens)) == len(ids)).astype(np.float32), 0)

    def encode(self, batch: Sequence[Parsed], tally: Tally) -> Iterator[Encoded]:
        for row in batch:
            tally.place, prompts = row.place, [each for each in row.samples if isinstance(each, OpenPrompt)]
            try:
                examples = [self._example(prompt, tally) for prompt in prompts]
            except (BadRow, Drop) as error:
                reject(error, self.settings, tally)
                continue
            for number, (example, prompt) in enumerate(zip(examples, prompts, strict=True)):
                facts = about(prompt, row.typed_prompt)
                yield Encoded(example, Kind.ANSWERS, number == 0, row, facts, asked=prompt.asked)


def _with_one_boundary(examples: list[Example]) -> list[Example]:
    """The prompt's last token may merge with one answer's first. Both are then scored from the same token on."""
    start = min(shared_length(examples[0].tokens, examples[-1].tokens), *(each.trained[0] for each in examples))
    if start == 0:
        raise Drop("its two sides have different prompts")
    for each in examples:
        each.weights[start : each.trained[0]] = each.weights[each.trained[0]]
    return examples


class FeedbackEncoder(Encoder):
    """A pair's sides share one prompt, token for token, and stand or fall together."""

    def _side(self, side: Sample, tally: Tally) -> tuple[Example, str]:
        """The example at its whole length, and its prompt's text."""
        text, *others = self._render(side, tally)
        if others:
            raise Drop("the chat template rewrites earlier turns, so a side of several answers cannot be scored")
        assert isinstance(text, MarkedText)
        (encoding,) = self.vocabulary.encodings([text.text])
        return Example(*self._weighted_tokens(text, encoding)), text.text[: text.spans[0].start]

    def _fitted(self, sides: Sequence[Example], tally: Tally) -> list[Example]:
        """Both sides lose the same part of a long prompt: what the longer answer needs."""
        longest = max(sides, key=len)
        cut = self._cut_from_prompt(longest.tokens, longest.weights)
        examples = [self._fit(np.delete(each.tokens, cut), np.delete(each.weights, cut), 0) for each in sides]
        self._count_cuts(tally, len(longest) - len(cut) > self.max_length, bool(cut))
        return examples

    def _group(self, feedback: Feedback, row: Parsed, tally: Tally) -> list[Encoded]:
        own = Tally(place=tally.place)
        sides, prompts = zip(*(self._side(side, own) for side in feedback.sides), strict=True)
        examples = self._fitted(sides, own)
        if len(examples) == 2 and np.array_equal(examples[0].tokens, examples[1].tokens):
            cut = f"cutting to --max-length {self.max_length:,} makes its two sides equal"
            raise Drop(cut if own.truncated else "its two answers are the same")
        own.notes = Counter(set(own.notes))
        tally.add(own)
        kinds = [Kind.GOOD if is_good else Kind.BAD for is_good in feedback.are_good]
        return [
            Encoded(example, kind, number == 0, row, about(feedback, row.typed_prompt), prompts[0])
            for number, (example, kind) in enumerate(zip(_with_one_boundary(examples), kinds, strict=True))
        ]

    def encode(self, batch: Sequence[Parsed], tally: Tally) -> Iterator[Encoded]:
        for row in batch:
            tally.place, items, drops = row.place, list[Encoded](), list[Drop]()
            try:
                for feedback in row.samples:
                    assert isinstance(feedback, Feedback)
                    try:
                        items += self._group(feedback, row, tally)
                    except Drop as drop:
                        drops.append(drop)
                if not items:
                    raise drops[0]
            except (BadRow, Drop) as error:
                reject(error, self.settings, tally)
                continue
            for reason in set(map(str, drops)):
                tally.note(f"Part of the row is left out: {reason}")
            yield from items


class NeedsLanguageModel(InputError):
    """An encoder cannot do what is asked."""


def message_and_answer(sample: Sample) -> tuple[str, str] | None:
    """`None` unless the sample is one message and one answer, perhaps after a system prompt."""
    if not isinstance(sample, Conversation) or sample.tools:
        return None
    turns = [turn for turn in sample.turns if turn.role != "system"]
    is_plain = [turn.role for turn in turns] == ["user", "assistant"] and not turns[1].tool_calls
    return (turns[0].content.strip(), turns[1].content.strip()) if is_plain else None


class TextBytesEncoder(Encoder):
    """The rows of a model that scores texts. None is too long, since such a model reads in windows."""

    vocabulary: TextBytes

    def _example(self, sample: Sample, tally: Tally) -> Example:
        if (found := message_and_answer(sample)) is None:
            cause = "is not one text with one answer, which is all that an encoder learns from."
            fix = "Name a language model, or leave out --model."
            if not isinstance(sample, Conversation):
                fix = f"If a column has the answers, name it with --answer. Otherwise {fix[0].lower()}{fix[1:]}"
            raise NeedsLanguageModel(tally.place, cause, fix, key="model.name")
        assert isinstance(sample, Conversation)
        if not all(found):
            raise Drop("no answer" if found[0] else "no prompt")
        if sample.turns[0].role == "system":
            tally.note("The system prompt is left out, since an encoder reads only the text")
        return self.vocabulary.example(*found)

    def encode(self, batch: Sequence[Parsed], tally: Tally) -> Iterator[Encoded]:
        for row in batch:
            tally.place = row.place
            try:
                examples = [self._example(sample, tally) for sample in row.samples]
            except Drop as drop:
                reject(drop, self.settings, tally)
                continue
            for number, (example, sample) in enumerate(zip(examples, row.samples, strict=True)):
                weighted = Example(example.tokens, example.weights * np.float32(row.weight))
                text, answer, _ = self.vocabulary.row(example)
                # The key is the one that a language model's run gives the row, so that the two can be compared.
                typed = without_breaks(text.replace(f"{TextBytes.EMPTY_CELL}\n\n", ""))
                facts = about(sample, typed)._replace(answers=[answer])
                yield Encoded(weighted, Kind.ANSWERS, number == 0, row, facts)


def encoder_for(vocabulary: Vocabulary, settings: ResolvedData) -> Encoder:
    if isinstance(vocabulary, TextBytes):
        return TextBytesEncoder(vocabulary, settings)
    if settings.row_type == "prompts":
        return PromptEncoder(vocabulary, settings)
    return (FeedbackEncoder if settings.is_feedback else Encoder)(vocabulary, settings)
