"""Prompts to examples, each with an end token in place of the answer that the model will write."""

from collections.abc import Iterator, Sequence

import numpy as np

from luthier.data.corpus.encoding import Encoded, Encoder, Kind, Parsed, reject
from luthier.data.rows import BadRow, Drop, Tally
from luthier.data.samples import Prompt
from luthier.sequences.example import Example


class PromptEncoder(Encoder):
    def _example(self, prompt: Prompt, tally: Tally) -> Example:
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
            tally.place, prompts = row.place, [each for each in row.samples if isinstance(each, Prompt)]
            try:
                examples = [self._example(prompt, tally) for prompt in prompts]
            except (BadRow, Drop) as error:
                reject(error, self.settings, tally)
                continue
            for number, (example, prompt) in enumerate(zip(examples, prompts, strict=True)):
                yield Encoded(example, Kind.ANSWERS, number == 0, row.sort_key, asked=prompt.asked)
