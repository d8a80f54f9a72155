"""What `inspect` and the plan say about a corpus, and the signs in it that the wrong thing is being trained."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vision import PictureVocabulary
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Kind
from luthier.data.corpus.feeds import Cursor, StreamFeed
from luthier.data.corpus.preparing import Corpus
from luthier.data.pictures import Picture, pictures_of, with_names
from luthier.data.rows import Tally
from luthier.display import shorten
from luthier.runs.plans import DataSummary, FeedbackSummary, Preview, PreviewPicture, PreviewSpan
from luthier.sequences.packs import tree_size
from luthier.sequences.rows import Example, Group, Pair, Prompt, examples_of, without_blocks

FEWEST_COMPARED, MOST_COMPARED = 3, 1000
ReadExample = Callable[[int], Example]


def _answer(example: Example, vocabulary: Vocabulary) -> str:
    start, end = example.last_answer
    return shorten(vocabulary.without_markers(example.tokens[start:end]).strip(), 50)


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


LOPSIDED = 0.7


def summarize_feedback(index: NDArray[Any], tally: Tally) -> FeedbackSummary:
    """`index` is a store's. What may mislead a run is also put into the tally."""
    second = np.flatnonzero(~index["starts_row"])
    chosen, rejected = index[second - 1], index[second]
    alone = np.delete(index, [*second, *(second - 1)])
    good, bad = (alone["content"][alone["kind"] == kind].tolist() for kind in (Kind.GOOD, Kind.BAD))
    pairs = list(zip(chosen["content"].tolist(), rejected["content"].tolist(), strict=True))
    known, both_ways = set(pairs), set(good) & set(bad)
    summary: FeedbackSummary = {
        "pairs": len(pairs),
        "good": len(good),
        "bad": len(bad),
        "repeated": len(pairs) - len(known) + len(good) - len(set(good)) + len(bad) - len(set(bad)),
        "contradictory": sum(pair[::-1] in known for pair in pairs) + sum(each in both_ways for each in good + bad),
        "chosen_is_longer": None,
    }
    if count := summary["contradictory"]:
        tally.warn(f"{count:,} judgements contradict another: the same answers are also judged the other way round.")
    if pairs:
        longer = float((1 + np.sign(chosen["trained"] - rejected["trained"])).mean() / 2)
        summary["chosen_is_longer"] = longer
        if max(longer, 1 - longer) > LOPSIDED and len(pairs) >= 10:
            word = "longer" if longer > 0.5 else "shorter"
            share = f"{max(longer, 1 - longer):.0%} of the pairs"
            tally.warn(f"The chosen answer is the {word} one in {share}, so the model may learn just to be {word}.")
    elif not (good and bad):
        tally.warn(f"Every answer is marked {'good' if good else 'bad'}, so there is nothing to tell apart.")
    elif max(len(good), len(bad)) > 2 * min(len(good), len(bad)):
        key, ratio = "bad" if len(good) > len(bad) else "good", max(len(good) / len(bad), len(bad) / len(good))
        fix = f"To weigh them alike: --set loss.{key}_weight={ratio:.2g}"
        tally.warn(f"{len(good):,} answers are good and {len(bad):,} bad. {fix}")
    return summary


STEPS_SAMPLED = 20


def _shown(picture: Picture, vocabulary: PictureVocabulary) -> PreviewPicture:
    (width, height), thumbnail = picture.size, picture.thumbnail()
    tokens = vocabulary.layout(picture).tokens
    return {"name": picture.name, "width": width, "height": height, "tokens": tokens, "thumbnail": thumbnail}


def preview(example: Example, vocabulary: Vocabulary) -> Preview:
    spans: list[PreviewSpan] = []
    text, shown = vocabulary.decode(example.tokens), 0
    for start, end, trained in example.spans():
        # Decoding from the start keeps the space that some tokenizers drop before a first token.
        through = vocabulary.decode(example.tokens[:end])
        piece = through[shown:] if text.startswith(through) else vocabulary.decode(example.tokens[start:end])
        spans.append({"text": with_names(piece), "trained": trained})
        shown = len(through)
    found: Preview = {
        "tokens": example.tokens.tolist(),
        "weights": [int(weight) if weight == int(weight) else round(weight, 6) for weight in example.weights.tolist()],
        "text": with_names(text),
        "trained": "".join(span["text"] for span in spans if span["trained"]),
        "spans": spans,
    }
    if isinstance(vocabulary, PictureVocabulary) and (pictures := pictures_of(example.tokens)):
        found["tokens"] = np.where(example.tokens < 0, vocabulary.vision.config.image_token_id, example.tokens).tolist()
        found["pictures"] = [_shown(picture, vocabulary) for picture in pictures]
    return found


def _previews(group: Group, vocabulary: Vocabulary) -> list[Preview]:
    if isinstance(group, Prompt):
        return [{**preview(group.examples[0], vocabulary), "expected": group.asked.expected}]
    previews = [preview(example, vocabulary) for example in group.examples]
    words = ("rejected", "chosen") if len(previews) == 2 else ("bad", "good")
    for shown, is_good in zip(previews, group.are_good if isinstance(group, Pair) else (), strict=False):
        shown["side"] = words[is_good]
    return previews


def _first_groups(corpus: Corpus) -> Iterator[tuple[Group, bool]]:
    """Each with whether it is held out. The documents of a block are read alone, and so are shown alone."""
    for group, is_held in zip(corpus.in_file_order, corpus.held_in_file_order, strict=False):
        yield from ((each, bool(is_held)) for each in without_blocks([group]))


def sample_steps(corpus: Corpus, batch_size: int, count: int = STEPS_SAMPLED) -> list[list[Group]]:
    """The first steps of the run; of a stream, steps made of its first rows."""
    if isinstance(corpus.feed, StreamFeed):
        first = corpus.feed.trained_in(corpus.in_file_order.table)[: count * batch_size] or corpus.in_file_order[:1]
        return [list(first[start : start + batch_size]) for start in range(0, len(first), batch_size)]
    return [groups for groups, _ in islice(corpus.feed.steps(batch_size, Cursor()), count)]


def summarize(corpus: Corpus, vocabulary: Vocabulary, sampled: list[list[Group]], rows: int) -> DataSummary:
    tally, index, steps = corpus.tally, corpus.table.index, list(map(examples_of, sampled))
    lengths, head, feedback = corpus.lengths, corpus.in_file_order.table, None
    if head.settings.is_feedback:
        feedback = summarize_feedback(index, tally)
    if not head.asked:
        report_contradictions(head.index[: head.labelled], head.example, vocabulary, tally)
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
        "trained_tokens": int(index["trained"].sum()),
        "lengths": {"min": shortest, "median": median, "p95": high, "max": longest},
        "duplicates": feedback["repeated"] if feedback else len(index) - len(np.unique(corpus.table.contents)),
        "held_out": len(corpus.held_out),
        "counts_held_out": bool(corpus.held_in_file_order.any()),
        "eval_overlap": corpus.overlap,
        "prefix_saving": round(1 - sum(map(tree_size, steps)) / own_tokens, 3),
        "warnings": tally.messages(),
        "preview": [
            {**shown, "held_out": is_held}
            for group, is_held in islice(_first_groups(corpus), rows)
            for shown in _previews(group, vocabulary)
        ],
    }
    return {**summary, "feedback": feedback} if feedback else summary
