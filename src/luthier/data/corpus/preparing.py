"""From a recipe's data settings to training and held-out examples."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.contradictions import report_contradictions
from luthier.data.corpus.feed import Corpus
from luthier.data.corpus.feedback_summary import summarize_feedback
from luthier.data.corpus.holdout import choose_held_out
from luthier.data.corpus.store import INDEX, index_entry, prompt_hash
from luthier.data.corpus.stored import Selection, Settings, StoredFeed, Stores, require_examples
from luthier.data.corpus.streamed import StreamFeed
from luthier.data.rows import Tally
from luthier.display import Progress, counted
from luthier.errors import InputError, blaming
from luthier.recipe.resolved import ResolvedData, TaughtSource, rows_to_hold_out
from luthier.recipe.schema import Recipe, Source
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of
from luthier.storage import digest

NO_HOLD_OUT = "Too few different rows to hold any out, so there is no before and after. Give --eval-data to get one."


def with_sources(settings: Settings, sources: tuple[Source, ...], split: str | None) -> Settings:
    def filled(source: Source) -> Source:
        if isinstance(source, TaughtSource):
            return source
        return source.replace(subset=source.subset or settings.subset, split=source.split or split)

    return settings.replace(sources=tuple(map(filled, sources)))


def read_held_out(settings: ResolvedData, vocabulary: Vocabulary, progress: Progress) -> Selection:
    stores = Stores(settings.replace(order="file"), vocabulary, progress, held_out=True)
    return Selection(stores, np.arange(len(stores.index)))


def _given_held_out(
    recipe: Recipe, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress, tally: Tally
) -> Selection | None:
    if not recipe.eval.data:
        return None
    if recipe.eval.rows == 0:
        tally.warn("--eval-data is not used, since --eval-rows is 0.")
        return None
    if 0 < (recipe.eval.rows or 0) < 1:
        tally.warn("A fraction in --eval-rows has no effect with --eval-data, all of which is used.")
    settings = with_sources(settings.replace(limit=int(recipe.eval.rows or 0) or None), recipe.eval.data, None)
    with blaming("eval.data"):
        held_out = read_held_out(settings, vocabulary, progress)
    for message in held_out.stores.tally.messages():
        tally.warn(f"Held-out data: {message}")
    return held_out


def _wanted_rows(recipe: Recipe, rows: int) -> int:
    wanted = recipe.eval.rows or 0
    return int(wanted) if wanted >= 1 else math.ceil(wanted * rows)


def _too_many(wanted: int, rows: int) -> InputError:
    cause = f"--eval-rows {wanted} leaves nothing to train on: the data has {rows:,} usable rows."
    return InputError(cause=cause, fix="Lower it.", key="eval.rows")


def _with_prompts_of(groups: Sequence[Group], index: NDArray[np.void]) -> NDArray[np.bool_]:
    prompts = np.array(list(map(prompt_hash, examples_of(groups))), index["prompt"].dtype)
    if isinstance(groups, Selection):  # Feedback knows a prompt by its text.
        prompts = np.append(prompts, groups.stores.index["prompt"][groups.positions])
    return np.isin(index["prompt"], prompts)


def _stored(
    recipe: Recipe, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress, kept_back: Sequence[Group]
) -> Corpus:
    stores = Stores(settings, vocabulary, progress)
    index, tally = stores.index, stores.tally
    held_out = _given_held_out(recipe, settings, vocabulary, progress, tally)
    held, labelled = np.zeros(len(index), bool), index[: stores.labelled]
    if held_out is None and recipe.eval.rows != 0:
        rows = int(labelled["starts_row"].sum())
        wanted = _wanted_rows(recipe, rows) or rows_to_hold_out(rows, int(labelled["length"].sum()), recipe.edition)
        if wanted >= rows:
            raise _too_many(wanted, rows)
        held[: len(labelled)] = choose_held_out(labelled, wanted, recipe.training.seed)
        held = held.reshape(-1, settings.group_size).all(1).repeat(settings.group_size)
        if not held.any():
            tally.warn(NO_HOLD_OUT)
        elif recipe.eval.rows and settings.feedback:
            if (count := index["starts_row"][held].sum()) != wanted:
                tally.warn(f"{count} rows are held out, not {wanted}, so that each prompt stays on one side.")
        elif recipe.eval.rows and held.sum() < wanted:
            tally.warn(f"{held.sum()} rows are held out, not {wanted}, so that duplicates stay on one side.")
    held_out = held_out or Selection(stores, np.flatnonzero(held))
    spared = _with_prompts_of(kept_back, index) & ~held
    spared = spared.reshape(-1, settings.group_size).any(1).repeat(settings.group_size)
    if spared.any() and not (held | spared).all():
        count = counted(int(index["starts_row"][spared].sum()), "row")
        tally.warn(f"This stage leaves out {count}, whose prompts the last stage holds out.")
        held |= spared
    held_index = held_out.stores.index[held_out.positions]
    known = np.isin(index["prompt"][len(labelled) :], np.append(labelled["prompt"], held_index["prompt"]))
    if known.any():
        tally.warn(f"{counted(int(known.sum()), 'unlabelled prompt')} left out, since the data has the answers.")
        held[len(labelled) :] |= known
    held_index = held_index[held_out.starts] if settings.feedback else held_index
    overlap = int(np.isin(held_index["prompt"], index["prompt"][~held]).sum())
    if overlap:
        tally.warn(f"{overlap:,} of {len(held_out):,} held-out examples have a prompt that is also trained on.")
    feed = StoredFeed(stores, np.flatnonzero(~held), recipe.training.seed)
    feed.report_mix(tally)
    if not settings.is_asked:
        report_contradictions(labelled, stores.example, vocabulary, tally)
    whole = Selection(stores, np.arange(len(index)), as_blocks=True)
    feedback = summarize_feedback(index, tally) if settings.feedback else None
    return Corpus(
        feed=feed,
        per_epoch=sum(feed.counts),
        held_out=held_out,
        in_file_order=whole,
        held_in_file_order=np.logical_and.reduceat(held, whole.starts),
        lengths=whole.lengths,
        longest=int(max(part.lengths.max(initial=0) for part in (*feed.parts, held_out))),
        trained_tokens=whole.trained_tokens,
        duplicates=feedback["repeated"] if feedback else len(index) - len(np.unique(index["content"])),
        overlap=overlap,
        used_tokens=np.unique(np.concatenate([store.used_tokens for store in stores.stores])),
        tally=tally,
        fingerprint=digest([stores.fingerprint(), held_out.stores.fingerprint()]),
        is_stream=False,
        feedback=feedback,
    )


def with_held_out(corpus: Corpus, held_out: Sequence[Group], seed: int) -> Corpus:
    """A stored corpus with these rows held out in place of its own choice, and none of their prompts trained on."""
    whole = corpus.in_file_order
    assert isinstance(whole, Selection)
    prompts = set(map(_prompt_or_text, examples_of(held_out)))
    held = np.array([_prompt_or_text(whole.stores.example(position)) in prompts for position in whole.positions])
    if whole.stores.settings.feedback:
        held = np.logical_or.reduceat(held, whole.starts).repeat(np.diff([*whole.starts, len(held)]))
    feed = StoredFeed(whole.stores, np.flatnonzero(~held), seed)
    longest = max([corpus.longest, *map(len, examples_of(held_out))])
    held = np.logical_and.reduceat(held, whole.starts)
    return replace(
        corpus, feed=feed, per_epoch=sum(feed.counts), held_out=held_out, held_in_file_order=held, longest=longest
    )


def _prompt_or_text(example: Example) -> bytes:
    start = example.last_answer[0]
    return example.tokens[: start if start > 1 else None].tobytes()


def _streamed(recipe: Recipe, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress) -> Corpus:
    tally = Tally()
    feed = StreamFeed(settings, vocabulary, recipe.training.seed, tally)
    top_rows = list(islice(feed.rows(Tally()), 10 * recipe.edition.held_out_rows))
    top = feed.encode(top_rows, Tally())
    given = _given_held_out(recipe, settings, vocabulary, progress, tally)
    first_rows: list[Group] = []
    if given is None and recipe.eval.rows != 0:
        wanted = _wanted_rows(recipe, settings.limit or len(top_rows))
        wanted = wanted or rows_to_hold_out(len(top_rows), sum(len(item.example) for item in top), recipe.edition)
        first_rows = feed.hold_out(wanted, tally)
        if first_rows:  # What is shown and measured from here on is what is trained.
            following = islice(feed.rows(Tally()), wanted, wanted + len(top_rows))
            top = feed.without_held_out(feed.encode(list(following), Tally()))
        else:
            tally.warn(NO_HOLD_OUT)
    # The schedule needs the number of steps, so without one the stream is read once to count it.
    feed.counted = recipe.training.steps is None
    lengths, trained, per_epoch = [], 0, -len(first_rows)
    for block in chain([first_rows], islice(feed.blocks(tally), None if feed.counted else 1)):
        lengths.append(np.array(list(map(len, examples_of(block))), np.int32))
        per_epoch += len(block)
        trained += sum(len(example.trained) for example in examples_of(block))
        progress(f"Counting the stream (--steps skips this): {tally.rows:,} rows")
    if not per_epoch and first_rows:
        raise _too_many(feed.held_out_rows, tally.rows)
    require_examples(per_epoch, settings, tally)
    if not feed.counted:
        tally.warn(f"The counts cover only the first {tally.rows:,} rows of the stream.")
    index = np.array([index_entry(item) for item in top], INDEX)
    if not settings.is_asked:
        report_contradictions(index, lambda position: top[position].example, vocabulary, tally)
    feedback = summarize_feedback(index, tally) if settings.feedback else None
    all_lengths = np.concatenate(lengths)
    is_text = all(name == "text" for name, _ in tally.shapes)
    shown = feed.as_groups(top)
    bound = 0 if feed.counted else settings.text_length if is_text else settings.max_length
    return Corpus(
        feed=feed,
        per_epoch=per_epoch if feed.counted else None,
        held_out=given or first_rows,
        in_file_order=shown,
        held_in_file_order=np.zeros(len(shown), bool),
        lengths=all_lengths,
        longest=int(max(bound, all_lengths.max(), given.lengths.max() if given else 0)),
        trained_tokens=trained,
        duplicates=feedback["repeated"]
        if feedback
        else len(top) - len({item.example.tokens.tobytes() for item in top}),
        overlap=len(
            {example.tokens.tobytes() for example in examples_of(given or ())}
            & {i.example.tokens.tobytes() for i in top}
        ),
        used_tokens=np.unique(
            np.concatenate([np.empty(0, np.int32), *(each.tokens for each in examples_of([*shown, *first_rows]))])
        ),
        tally=tally,
        fingerprint=digest([feed.fingerprint(), given and given.stores.fingerprint()]),
        is_stream=True,
        feedback=feedback,
    )


def prepare_corpus(
    recipe: Recipe, data: ResolvedData, vocabulary: Vocabulary, progress: Progress, kept_back: Sequence[Group] = ()
) -> Corpus:
    """Rows with the prompts of `kept_back` are not trained on, unless they are streamed or there are no others."""
    settings = with_sources(data, data.sources, data.split)
    with blaming("data.sources"):
        if settings.stream:
            return _streamed(recipe, settings, vocabulary, progress)
        return _stored(recipe, settings, vocabulary, progress, kept_back)
