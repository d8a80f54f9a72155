"""What `inspect` and the plan say about a corpus."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.feed import Corpus, Cursor
from luthier.runs.plans import DataSummary, Preview, PreviewSpan
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of, without_blocks
from luthier.sequences.packs import tree_size

STEPS_SAMPLED = 20


def preview(example: Example, vocabulary: Vocabulary) -> Preview:
    spans: list[PreviewSpan] = []
    text, shown = vocabulary.decode(example.tokens), 0
    for start, end, trained in example.spans():
        # Decoding from the start keeps the space that some tokenizers drop before a first token.
        through = vocabulary.decode(example.tokens[:end])
        piece = through[shown:] if text.startswith(through) else vocabulary.decode(example.tokens[start:end])
        spans.append({"text": piece, "trained": trained})
        shown = len(through)
    return {
        "tokens": example.tokens.tolist(),
        "weights": [int(weight) if weight == int(weight) else round(weight, 6) for weight in example.weights.tolist()],
        "text": text,
        "trained": "".join(span["text"] for span in spans if span["trained"]),
        "spans": spans,
    }


def _previews(group: Group, vocabulary: Vocabulary) -> list[Preview]:
    if group.asked:
        example = group.examples[0]
        prompt = preview(Example(example.tokens[:-1], example.weights[:-1]), vocabulary)
        return [{**prompt, "expected": group.asked.expected}]
    previews = [preview(example, vocabulary) for example in group.examples]
    words = ("rejected", "chosen") if len(previews) == 2 else ("bad", "good")
    for shown, is_good in zip(previews, group.are_good, strict=False):
        shown["side"] = words[is_good]
    return previews


def _first_groups(corpus: Corpus) -> Iterator[tuple[Group, bool]]:
    """Each with whether it is held out. The documents of a block are read alone, and so are shown alone."""
    for group, is_held in zip(corpus.in_file_order, corpus.held_in_file_order, strict=False):
        yield from ((each, bool(is_held)) for each in without_blocks([group]))


def sample_steps(corpus: Corpus, batch_size: int, count: int = STEPS_SAMPLED) -> list[list[Group]]:
    """The first steps of the run; of a stream, steps made of its first rows."""
    if corpus.is_stream:
        first = corpus.in_file_order[: count * batch_size]
        return [list(first[start : start + batch_size]) for start in range(0, len(first), batch_size)]
    return [groups for groups, _ in islice(corpus.feed.steps(batch_size, Cursor()), count)]


def summarize(corpus: Corpus, vocabulary: Vocabulary, sampled: list[list[Group]], rows: int) -> DataSummary:
    tally, lengths, steps = corpus.tally, corpus.lengths, list(map(examples_of, sampled))
    own_tokens = sum(len(example.inputs) for step in steps for example in step)
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    summary: DataSummary = {
        "format": "+".join(dict.fromkeys(name for name, _ in tally.shapes)),
        "columns": [description for _, description in tally.shapes],
        "prompt_columns": list(tally.columns.prompts),
        "answer_column": tally.columns.answer,
        "rows": tally.rows,
        "examples": len(lengths),
        "dropped": dict(tally.dropped),
        "truncated": tally.truncated,
        "tokens": int(lengths.sum()),
        "trained_tokens": corpus.trained_tokens,
        "lengths": {"min": shortest, "median": median, "p95": high, "max": longest},
        "duplicates": corpus.duplicates,
        "held_out": len(corpus.held_out),
        "eval_overlap": corpus.overlap,
        "prefix_saving": round(1 - sum(map(tree_size, steps)) / own_tokens, 3),
        "warnings": tally.messages(),
        "preview": [
            {**shown, "held_out": is_held}
            for group, is_held in islice(_first_groups(corpus), rows)
            for shown in _previews(group, vocabulary)
        ],
    }
    return {**summary, "feedback": corpus.feedback} if corpus.feedback else summary
