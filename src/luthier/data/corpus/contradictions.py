"""Signs in the examples that the wrong columns are being trained."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Kind
from luthier.data.rows import Tally
from luthier.display import shorten
from luthier.sequences.example import Example

FEWEST_COMPARED, MOST_COMPARED = 3, 1000
ReadExample = Callable[[int], Example]


def _answer(example: Example, vocabulary: Vocabulary) -> str:
    start, end = example.last_answer
    return shorten(vocabulary.tokenizer.decode(example.tokens[start:end], skip_special_tokens=True).strip(), 50)


def _report_constant_answer(positions: NDArray[Any], read: ReadExample, vocabulary: Vocabulary, tally: Tally) -> None:
    def tokens(position: int) -> bytes:
        example = read(position)
        return example.tokens[example.trained].tobytes()

    first, *others = positions[:: -(-len(positions) // MOST_COMPARED)].tolist()
    expected = tokens(first)
    if all(tokens(position) == expected for position in others):
        answer = _answer(read(first), vocabulary)
        tally.warn(f"The answer never varies: it is {answer!r} throughout. Check that --answer names the right column.")


def _report_conflicts(
    index: NDArray[Any], positions: NDArray[Any], read: ReadExample, vocabulary: Vocabulary, tally: Tally
) -> None:
    distinct = positions[np.unique(index["content"][positions], return_index=True)[1]]
    prompts, counts = np.unique(index["prompt"][distinct], return_counts=True)
    conflicting = np.sort(distinct[np.isin(index["prompt"][distinct], prompts[counts > 1])])
    if len(conflicting):
        pair = conflicting[index["prompt"][conflicting] == index["prompt"][conflicting[0]]][:2].tolist()
        first, second = (_answer(read(position), vocabulary) for position in pair)
        tally.warn(
            f"{len(conflicting):,} examples have the same prompt as another but a conflicting answer, such as "
            f"{first!r} and {second!r}. If another column tells them apart, add it to --prompt."
        )


def report_contradictions(index: NDArray[Any], read: ReadExample, vocabulary: Vocabulary, tally: Tally) -> None:
    """Warn of an answer that never varies, and of prompts that have several. `index` is a store's."""
    positions = np.flatnonzero(index["kind"] == Kind.ANSWERS)
    if all(name in ("tokens", "pairs") for name, _ in tally.shapes):
        return
    if len(positions) >= FEWEST_COMPARED:
        _report_constant_answer(positions, read, vocabulary, tally)
    _report_conflicts(index, positions, read, vocabulary, tally)
