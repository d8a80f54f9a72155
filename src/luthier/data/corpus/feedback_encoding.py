"""Feedback to examples. A pair's sides share one prompt, token for token, and stand or fall together."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Encoded, Encoder, Kind, Parsed, reject
from luthier.data.corpus.prompt_encoding import PromptEncoder
from luthier.data.rows import BadRow, Drop, Tally
from luthier.data.samples import Feedback, MarkedText, Sample
from luthier.recipe.resolved import ResolvedData
from luthier.sequences.example import Example
from luthier.sequences.packs import shared_length


def _with_one_boundary(examples: list[Example]) -> list[Example]:
    """The prompt's last token may merge with one answer's first. Both are then scored from the same token on."""
    start = min(shared_length(examples[0].tokens, examples[-1].tokens), *(each.trained[0] for each in examples))
    if start == 0:
        raise Drop("its two sides have different prompts")
    for each in examples:
        each.weights[start : each.trained[0]] = each.weights[each.trained[0]]
    return examples


class FeedbackEncoder(Encoder):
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
            Encoded(example, kind, number == 0, row.sort_key, prompts[0])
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


def encoder_for(vocabulary: Vocabulary, settings: ResolvedData) -> Encoder:
    if settings.is_asked:
        return PromptEncoder(vocabulary, settings)
    return (FeedbackEncoder if settings.feedback else Encoder)(vocabulary, settings)
