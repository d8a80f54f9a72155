"""From a recipe's data settings to its task, its split and its feed. Stored and streamed data go the same way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from luthier import migrations
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Kind
from luthier.data.corpus.feeds import Selection, StoredFeed, StreamFeed
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.split import FEWEST_PROMPTS, LONG_ROW, Keys, Split, choose_keys, keys_of, usual_share
from luthier.data.corpus.store import Stores, Table, answer_key, for_source, require_examples, with_sources
from luthier.data.readers.any_file import prompt_rows
from luthier.data.rows import Tally
from luthier.data.samples import Conversation
from luthier.data.shapes.names import name_words
from luthier.data.shapes.prompts import prompt_shape
from luthier.data.sources.files import find_files
from luthier.display import Progress, counted
from luthier.errors import InputError, blaming
from luthier.recipe.resolved import ResolvedData
from luthier.recipe.schema import Data, Recipe
from luthier.sequences.rows import Group
from luthier.storage import digest
from luthier.tasks import choose_task
from luthier.tasks.scores import FEWEST_ROWS
from luthier.tasks.task import Answers, Form, Task

SURVEYED_TOKENS = 4_000_000
"""How far a stream is read to choose its held-out rows, if it need not be counted."""
HEAD_ROWS = 1000
MOST_VALIDATION_ROWS, FEWEST_VALIDATION_ROWS = 200, 8
GIVE_DATA = "Give --eval-data to get one."


class History(NamedTuple):
    """What a stage has to respect of the training before and after it."""

    split: Split = Split()
    task: Task | None = None
    """These two are of the model that the run starts from."""
    kept_back: Keys = keys_of()
    """What the last stage is scored on."""


@dataclass
class Corpus:
    feed: StoredFeed | StreamFeed
    task: Task
    answers: Answers
    table: Table
    """Its index has every example that was counted. Only that of stored data can give the examples."""
    in_file_order: Selection
    """Groups before any hold-out. Of a stream, only the first."""
    held_in_file_order: NDArray[np.bool_]
    """Which of those are not trained on."""
    held_out: Sequence[Group]
    """The rows that are scored: the first of `scorable`, as many as there is time for."""
    scorable: Selection
    validation: Sequence[Group]
    """Other rows, by which the best checkpoint is chosen."""
    left_out: Keys
    per_epoch: int | None
    """Training groups in an epoch; unknown for a stream that was not counted."""
    longest: int
    overlap: int
    """Held-out rows whose prompt is also trained on."""
    used_tokens: NDArray[np.int32]
    tally: Tally
    fingerprint: str

    @property
    def lengths(self) -> NDArray[np.int32]:
        """Of every example that was counted, with short documents in their blocks."""
        return Selection.whole(self.table, as_blocks=True).lengths

    @property
    def split(self) -> Split:
        return Split().then(Split(self.feed.trained_keys(), self.left_out))

    def training_groups(self, most: int) -> list[Group]:
        """A seeded sample, in the file's order."""
        places = np.random.default_rng(0).permutation(np.flatnonzero(~self.held_in_file_order))
        return [self.in_file_order[at] for at in np.sort(places[:most]).tolist()]

    def without(self, is_left_out: NDArray[np.bool_]) -> "Corpus":
        """Stored data that is trained without those of its table's examples, and with all others."""
        assert isinstance(self.feed, StoredFeed)
        feed = StoredFeed(self.feed.stores, np.flatnonzero(~is_left_out), self.feed.seed)
        held = np.logical_and.reduceat(is_left_out, self.in_file_order.starts)
        return replace(self, feed=feed, per_epoch=sum(feed.counts), held_in_file_order=held)


def answers_in(table: Table, tally: Tally) -> Answers:
    form: Form = "feedback" if table.settings.is_feedback else "prompts" if table.asked else "answers"
    if form == "answers" and all(name in ("text", "tokens", "pairs") for name, _ in tally.shapes):
        form = "plain text"
    return Answers(table.answers, form, table.has_all_answers, name_words(tally.columns.answer or ""), tally.has_tags)


def read_eval_rows(settings: ResolvedData, vocabulary: Vocabulary, progress: Progress) -> Stores:
    return Stores(settings.replace(order="file"), vocabulary, progress, held_out=True)


def read_prompts(settings: Data, vocabulary: Vocabulary, tally: Tally) -> list[Conversation]:
    """Rows that hold only prompts, for a model to answer."""
    prompts: list[Conversation] = []
    for source in with_sources(settings, settings.sources, settings.split).sources:
        if (limit := settings.limit and settings.limit - tally.rows) == 0:
            break
        reading = Reading(for_source(settings, source, limit), vocabulary, prompt_rows, prompt_shape)
        rows = parse(find_files(source, tally), reading, tally)
        prompts += [sample for row in rows for sample in row.samples if isinstance(sample, Conversation)]
    if not prompts:
        raise InputError(settings.sources[0].path, " ".join(["has no prompts.", *tally.messages()]))
    for _, description in tally.shapes if tally.has_unused_columns else ():
        tally.warn(f"The rows are read as {description}.")
    return prompts


def _given_eval_rows(
    recipe: Recipe, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress, tally: Tally
) -> Stores | None:
    if not recipe.eval.data:
        return None
    if recipe.eval.rows == 0:
        tally.warn("--eval-data is not used, since --eval-rows is 0.")
        return None
    if 0 < (recipe.eval.rows or 0) < 1:
        tally.warn("A fraction in --eval-rows has no effect with --eval-data, all of which is used.")
    settings = with_sources(settings.replace(limit=int(recipe.eval.rows or 0) or None), recipe.eval.data, None)
    with blaming("eval.data"):
        given = read_eval_rows(settings, vocabulary, progress)
    for message in given.tally.messages():
        tally.warn(f"Held-out data: {message}")
    return given


def _survey(feed: StreamFeed, recipe: Recipe, tally: Tally, progress: Progress) -> Table:
    """The stream's index, without its tokens. The schedule needs all of it unless the steps are given."""
    table, parts, tokens = Table(feed.settings), [], 0
    enough = SURVEYED_TOKENS if recipe.eval.rows != 0 and not recipe.eval.data else 0
    for block in feed.blocks(tally):
        parts.append(np.array([table.entry(item, row=item.row.number) for item in block.items], table.index.dtype))
        table.asked = table.asked or block.asked
        tokens += int(block.index["length"].sum())
        progress(f"Counting the stream (--steps shortens this): {tally.rows:,} rows")
        if recipe.training.steps and tokens >= enough:
            table.has_all_answers = False
            covered = "The counts and the hold-out" if enough else "The counts"
            tally.warn(f"{covered} cover only the first {tally.rows:,} rows of the stream.")
            break
    table.index = np.concatenate([table.index, *parts])
    require_examples(len(table.index), feed.settings, tally)
    feed.keys_read.append(keys_of(table.index["key"], table.earlier_keys))
    return table


def labels_by_answer(table: Table, task: Task) -> dict[int, Sequence[str]]:
    return {answer_key(answer): labels for answer in table.answers if (labels := task.labels_in(answer))}


def _keys_to_hold_out(
    recipe: Recipe, table: Table, index: NDArray[np.void], task: Task, earlier: Split, tally: Tally
) -> Keys:
    rows, prompts = int(index["starts_row"].sum()), len(np.unique(index["key"]))
    size = recipe.eval.rows or usual_share(prompts * (LONG_ROW if task.has_long_rows else 1))
    if size >= rows:
        cause = f"--eval-rows {size} leaves nothing to train on: the data has {rows:,} usable rows."
        raise InputError(cause=cause, fix="Lower it.", key="eval.rows")
    keys = keys_of()
    if recipe.eval.rows or prompts >= FEWEST_PROMPTS:
        also_trained = Split(keys_of(table.earlier_keys))
        keys = choose_keys(index, size, labels_by_answer(table, task), earlier.then(also_trained))
    if (
        len(keys) < min(FEWEST_ROWS, size if size >= 1 else math.inf)
        and (seen := np.isin(index["key"], earlier.trained)).any()
    ):
        tally.warn(
            f"The starting model was trained on {int(index['starts_row'][seen].sum()):,} of the {rows:,} rows, so only "
            f"{len(keys)} can be held out, which is too few for a verdict. {GIVE_DATA}"
        )
    elif not len(keys):
        tally.warn(f"There are too few different prompts to hold any out, so there is no verdict. {GIVE_DATA}")
    return keys


def _drawn_hold_out(
    recipe: Recipe, table: Table, index: NDArray[np.void], feed: StreamFeed | None
) -> NDArray[np.bool_]:
    """The examples that an earlier edition holds out: a seeded draw, or a stream's first rows."""
    known = index[index["row"] < HEAD_ROWS] if feed else index
    rows, size = int(known["starts_row"].sum()), recipe.eval.rows or 0
    wanted = int(size) if size >= 1 else math.ceil(size * ((feed and feed.settings.limit) or rows))
    wanted = wanted or migrations.drawn_row_count(rows, int(known["length"].sum()))
    if feed:
        feed.skipped_rows = wanted
        return np.array(index["row"] < wanted)
    return np.array(
        migrations.drawn_hold_out(index, wanted, recipe.training.seed, is_feedback=table.settings.is_feedback)
    )


def validation_keys(table: Table, task: Task, unusable: Keys, rows: int) -> Keys:
    """The rows that come after the held-out ones in the same order, for choosing a checkpoint or settings."""
    index = table.index[: table.labelled]
    index = index[~np.isin(index["key"], unusable)]
    wanted = min(MOST_VALIDATION_ROWS, max(FEWEST_VALIDATION_ROWS, rows))
    if len(np.unique(index["key"])) < 2 * FEWEST_VALIDATION_ROWS:
        return keys_of()
    wanted = min(wanted, int(index["starts_row"].sum()) // 2)
    return choose_keys(index, wanted, labels_by_answer(table, task), Split(keys_of(table.earlier_keys)))


def _rows_with(keys: Keys, table: Table, feed: StreamFeed | None) -> Selection:
    if isinstance(table, Stores):
        return Selection.by_keys(table, keys, table.labelled)
    assert feed is not None
    numbers = set(table.index["row"][np.isin(table.index["key"], keys)].tolist())
    rows = islice(feed.rows(Tally()), max(numbers, default=-1) + 1)
    return Selection.by_keys(feed.table_of(row for row in rows if row.number in numbers), keys)


def _leave_out(wanted: NDArray[np.bool_], is_left_out: NDArray[np.bool_], table: Table) -> int:
    """Leave these examples out too, unless nothing would remain. Returns how many more rows that is."""
    more = wanted & ~is_left_out
    if (is_left_out | more).all():
        return 0
    is_left_out |= more
    return int(table.index["starts_row"][more].sum())


def _split_rows(
    recipe: Recipe, table: Table, stream: StreamFeed | None, task: Task, history: History, tally: Tally
) -> tuple[Selection, NDArray[np.bool_]]:
    """The held-out rows, and which of the table's examples are therefore not trained on."""
    index = table.index[: table.labelled]
    is_left_out = np.zeros(len(table.index), bool)
    if migrations.draws_hold_out(recipe.defaults):
        is_left_out[: len(index)] = _drawn_hold_out(recipe, table, index, stream)
        if stream:
            return Selection.whole(stream.table_of(islice(stream.rows(Tally()), stream.skipped_rows))), is_left_out
        return Selection(table, np.flatnonzero(is_left_out)), is_left_out
    keys = _keys_to_hold_out(recipe, table, index, task, history.split, tally)
    held_out, is_left_out = _rows_with(keys, table, stream), np.isin(table.index["key"], keys)
    _leave_out(np.isin(table.index["key"], history.split.held_out), is_left_out, table)
    if (
        len(keys)
        and (recipe.eval.rows or 0) >= 1
        and (rows := int(held_out.entries["starts_row"].sum())) != recipe.eval.rows
    ):
        tally.warn(f"{rows} rows are held out, not {recipe.eval.rows}, so that none has a prompt that is trained on.")
    return held_out, is_left_out


def _prepare(
    recipe: Recipe, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress, history: History
) -> Corpus:
    seed, tally = recipe.training.seed, Tally()
    stream = StreamFeed(settings, vocabulary, seed, tally) if settings.stream else None
    if stream:
        table, head = _survey(stream, recipe, tally, progress), stream.table_of(islice(stream.rows(Tally()), HEAD_ROWS))
    else:
        table = head = stores = Stores(settings, vocabulary, progress)
        tally = stores.tally
    keys, answers = table.index["key"], answers_in(table, tally)
    task = choose_task(answers, settings.task, history.task)
    known_tags = tuple(label for answer in table.answers for label in task.labels_in(answer) if tally.has_tags)
    given = _given_eval_rows(
        recipe, settings.replace(known_tags=tuple(sorted({*known_tags}))), vocabulary, progress, tally
    )
    held_out, is_left_out = Selection.whole(given or Table(settings)), np.zeros(len(keys), bool)
    if given is None and recipe.eval.rows != 0:
        held_out, is_left_out = _split_rows(recipe, table, stream, task, history, tally)
    if rows := _leave_out(np.isin(keys, history.kept_back), is_left_out, table):
        tally.warn(f"This stage leaves out {counted(rows, 'row')}, whose prompts the last stage holds out.")
    is_answered = np.isin(keys, keys_of(keys[: table.labelled], held_out.entries["key"]))
    if rows := _leave_out(is_answered & (np.arange(len(keys)) >= table.labelled), is_left_out, table):
        tally.warn(f"{counted(rows, 'unlabelled prompt')} left out, since the data has the answers.")
    validation: Sequence[Group] = ()
    chooses_a_step = recipe.eval.every and (recipe.eval.keep_best or recipe.eval.patience)
    if chooses_a_step and held_out and not migrations.draws_hold_out(recipe.defaults):
        unusable = keys_of(keys[is_left_out], held_out.entries["key"], history.split.trained)
        chosen = validation_keys(table, task, unusable, min(len(held_out) // 2, len(keys) // 10))
        validation, is_left_out = _rows_with(chosen, table, stream), is_left_out | np.isin(keys, chosen)
    if is_left_out.all():
        cause = f"--eval-rows {recipe.eval.rows} leaves nothing to train on: the data has {tally.rows:,} usable rows."
        raise InputError(cause=cause, fix="Lower it.", key="eval.rows")
    overlap = int(np.isin(held_out.entries["key"][held_out.starts], keys[~is_left_out]).sum())
    if overlap:
        tally.warn(f"{overlap:,} of {len(held_out):,} held-out examples have a prompt that is also trained on.")

    left_out, shown = keys_of(keys[is_left_out]), Selection.whole(head, as_blocks=True)
    trained = Selection(table, np.flatnonzero(~is_left_out), as_blocks=True)
    longest = int(max(trained.lengths.max(), held_out.lengths.max(initial=0)))
    feed: StoredFeed | StreamFeed
    if stream:
        feed, stream.left_out, is_left_out = stream, left_out, np.isin(head.index["key"], left_out)
        per_epoch = None if recipe.training.steps else len(trained)
        if recipe.training.steps:  # Longer rows may come.
            is_text = (table.index["kind"] != Kind.ANSWERS).all() and not settings.is_feedback
            longest = max(longest, settings.text_length if is_text else settings.max_length)
        used_tokens = np.concatenate([np.empty(0, np.int32), *(item.example.tokens for item in head.items)])
    else:
        feed = StoredFeed(stores, trained.positions, seed)
        per_epoch, used_tokens = sum(feed.counts), np.concatenate([store.used_tokens for store in stores.stores])
        for source, part, count in zip(
            settings.sources if settings.mixed else (), feed.parts, feed.counts, strict=False
        ):
            tally.warn(f"An epoch of the mix draws {count:,} examples from the {len(part):,} of {source.path}.")
    own = (stream or stores).fingerprint()
    return Corpus(
        feed=feed,
        task=task,
        answers=answers,
        table=table,
        in_file_order=shown,
        held_in_file_order=np.logical_and.reduceat(is_left_out, shown.starts),
        held_out=held_out,
        scorable=held_out,
        validation=validation,
        left_out=left_out,
        per_epoch=per_epoch,
        longest=longest,
        overlap=overlap,
        used_tokens=np.unique(used_tokens),
        tally=tally,
        fingerprint=digest([own, given.fingerprint() if given else None if stream else own]),
    )


def prepare_corpus(
    recipe: Recipe, data: ResolvedData, vocabulary: Vocabulary, progress: Progress, history: History | None = None
) -> Corpus:
    with blaming("data.sources"):
        return _prepare(
            recipe, with_sources(data, data.sources, data.split), vocabulary, progress, history or History()
        )
