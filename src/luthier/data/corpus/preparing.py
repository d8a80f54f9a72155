"""From a recipe's data settings to its task, its split and its feed. Stored and streamed data go the same way."""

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
from luthier.tasks.task import Answers, Form, Task, reading_hints

SURVEYED_TOKENS = 4_000_000
"""How far a stream is read to choose its held-out rows, if it need not be counted."""
HEAD_ROWS = 1000
MOST_VALIDATION_ROWS, FEWEST_VALIDATION_ROWS = 200, 8
GIVE_DATA = "Give --eval-data to get one."


class Lineage(NamedTuple):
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
    tally: Tally
    fingerprint: str

    @property
    def lengths(self) -> NDArray[np.int32]:
        """Of every example that was counted, with short documents in their blocks."""
        return Selection.whole(self.table, as_blocks=True).lengths

    @property
    def used_tokens(self) -> list[int]:
        return list(self.in_file_order.table.used_tokens().tolist())

    @property
    def split(self) -> Split:
        return Split().then(Split(self.feed.trained_keys(), self.left_out))

    def training_groups(self, most: int) -> list[Group]:
        """A seeded sample, in the file's order."""
        places = np.random.default_rng(0).permutation(np.flatnonzero(~self.held_in_file_order))
        return [self.in_file_order[at] for at in np.sort(places[:most]).tolist()]

    def cross_validated(self) -> "Corpus":
        """Stored data of which every row is trained on, and also scored."""
        every_row = Selection.by_keys(self.table, keys_of(self.table.index["key"]))
        whole = self.without(np.zeros(len(self.table.index), bool))
        return replace(whole, held_out=every_row, scorable=every_row, left_out=keys_of())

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
    words, are_alone = (
        name_words(tally.columns.answer or ""),
        bool(tally.columns.pictures and not tally.columns.prompts),
    )
    return Answers(
        table.answers, form, table.has_all_answers, words, tally.has_tags, are_alone, table.settings.are_episodes
    )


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


def _choose(table: Table, index: NDArray[np.void], size: float, task: Task, earlier: Split) -> Keys:
    labels = {answer_key(answer): labels for answer in table.answers if (labels := task.labels_in(answer))}
    return choose_keys(index, size, labels, earlier.then(Split(keys_of(table.earlier_keys))))


def validation_keys(table: Table, task: Task, unusable: Keys, rows: int) -> Keys:
    """The rows that come after the held-out ones in the same order, for choosing a checkpoint or settings."""
    index = table.index[: table.labelled]
    index = index[~np.isin(index["key"], unusable)]
    if len(np.unique(index["key"])) < 2 * FEWEST_VALIDATION_ROWS:
        return keys_of()
    wanted = min(MOST_VALIDATION_ROWS, max(FEWEST_VALIDATION_ROWS, rows), int(index["starts_row"].sum()) // 2)
    return _choose(table, index, wanted, task, Split())


class _Preparation:
    """Reads a stage's rows and decides their task, and then sets rows aside in turn."""

    def __init__(self, recipe: Recipe, settings: ResolvedData, vocabulary: Vocabulary, progress: Progress) -> None:
        self.recipe, self.settings, self.vocabulary, self.progress = recipe, settings, vocabulary, progress
        self.stream: StreamFeed | None = None
        if settings.stream:
            self.tally = Tally()
            self.stream = StreamFeed(settings, vocabulary, recipe.training.seed, self.tally)
            self.table = _survey(self.stream, recipe, self.tally, progress)
            self.head = self.stream.first_rows(HEAD_ROWS)
        else:
            self.table = self.head = self.stores = Stores(settings, vocabulary, progress)
            self.tally = self.stores.tally
        self.keys = self.table.index["key"]
        self.is_left_out = np.zeros(len(self.keys), bool)

    def _given_eval_rows(self, task: Task) -> Stores | None:
        wanted = self.recipe.eval
        if wanted.data and wanted.rows == 0:
            self.tally.warn("--eval-data is not used, since --eval-rows is 0.")
        if not wanted.data or wanted.rows == 0:
            return None
        if 0 < (wanted.rows or 0) < 1:
            self.tally.warn("A fraction in --eval-rows has no effect with --eval-data, all of which is used.")
        settings = self.settings.replace(limit=int(wanted.rows or 0) or None, **reading_hints(task))
        with blaming("eval.data"):
            given = read_eval_rows(with_sources(settings, wanted.data, None), self.vocabulary, self.progress)
        for message in given.tally.messages():
            self.tally.warn(f"Held-out data: {message}")
        has_fixed_answers = task.names and (task.choices or self.tally.has_tags)
        if has_fixed_answers and (untaught := [each for each in given.answers.elements() if not task.is_valid(each)]):
            rows = f"{counted(len(untaught), 'row')}, such as {untaught[0]!r:.50}"
            self.tally.warn(f"Held-out data: the training rows lack the answer of {rows}.")
        return given

    def _require_rows_left(self, has_some: bool) -> None:
        if not has_some:
            cause = f"--eval-rows {self.recipe.eval.rows} leaves nothing to train on"
            usable = f"the data has {self.table.index['starts_row'].sum():,} usable rows"
            raise InputError(cause=f"{cause}: {usable}.", fix="Lower it.", key="eval.rows")

    def _set_aside(self, keys: Keys) -> Selection:
        """The rows with these keys, which are then not trained on."""
        has_one = np.isin(self.keys, keys)
        self.is_left_out |= has_one
        if self.stream is None:
            return Selection.by_keys(self.table, keys, self.table.labelled)
        numbers = set(self.table.index["row"][has_one].tolist())
        rows = islice(self.stream.rows(Tally()), max(numbers, default=-1) + 1)
        return Selection.by_keys(self.stream.table_of(row for row in rows if row.number in numbers), keys)

    def _leave_out(self, wanted: NDArray[np.bool_]) -> int:
        """Leave these examples out too, unless nothing would remain. Returns how many more rows that is."""
        more = wanted & ~self.is_left_out
        if (self.is_left_out | more).all():
            return 0
        self.is_left_out |= more
        return int(self.table.index["starts_row"][more].sum())

    def _drawn_rows(self) -> Selection:
        """The rows that an earlier edition holds out: a seeded draw, or a stream's first."""
        index, size = self.table.index[: self.table.labelled], self.recipe.eval.rows or 0
        if self.stream is None:
            drawn = migrations.drawn_hold_out(index, size, self.recipe.training.seed, self.settings.is_feedback)
            self.is_left_out[: len(index)] = drawn
            return Selection(self.table, np.flatnonzero(drawn))
        count = migrations.drawn_row_count(index[index["row"] < HEAD_ROWS], size, self.settings.limit)
        self.stream.skipped_rows, self.is_left_out = count, index["row"] < count
        return Selection.whole(self.stream.first_rows(count))

    def _held_out_rows(self, task: Task, earlier: Split) -> Selection:
        if migrations.draws_hold_out(self.recipe.defaults):
            return self._drawn_rows()
        index, wanted = self.table.index[: self.table.labelled], self.recipe.eval.rows
        rows, prompts = int(index["starts_row"].sum()), len(np.unique(index["key"]))
        size = wanted or usual_share(prompts * (LONG_ROW if task.has_long_rows else 1))
        self._require_rows_left(size < rows)
        keys = _choose(self.table, index, size, task, earlier) if wanted or prompts >= FEWEST_PROMPTS else keys_of()
        trained = int(index["starts_row"][np.isin(index["key"], earlier.trained)].sum())
        if trained and len(keys) < (min(FEWEST_ROWS, size) if size >= 1 else FEWEST_ROWS):
            cause = f"The starting model was trained on {trained:,} of the {rows:,} rows, which leaves"
            self.tally.warn(f"{cause} {len(keys) or 'none'} to hold out. That is too few for a verdict. {GIVE_DATA}")
        elif not len(keys):
            cause = "There are too few different prompts to hold any out"
            self.tally.warn(f"{cause}, so there is no verdict. {GIVE_DATA}")
        held_out = self._set_aside(keys)
        self._leave_out(np.isin(self.keys, earlier.held_out))
        if size >= 1 and (held := int(held_out.entries["starts_row"].sum())) not in (0, size):
            self.tally.warn(f"{held} rows are held out, not {size}, so that none has a prompt that is trained on.")
        return held_out

    def _validation_rows(self, task: Task, held_out: Selection, earlier: Split) -> Sequence[Group]:
        if not (self.recipe.eval.chooses_a_step and held_out) or migrations.draws_hold_out(self.recipe.defaults):
            return ()
        unusable = keys_of(self.keys[self.is_left_out], held_out.entries["key"], earlier.trained)
        rows = min(len(held_out) // 2, len(self.keys) // 10)
        return self._set_aside(validation_keys(self.table, task, unusable, rows))

    def _feed(self, trained: Selection, scored: Keys) -> StoredFeed | StreamFeed:
        if self.stream:
            # A prompt that is scored may still come in the part of the stream that has not been read.
            unread = () if migrations.draws_hold_out(self.recipe.defaults) else np.setdiff1d(scored, self.keys)
            self.stream.left_out = keys_of(self.keys[self.is_left_out], unread)
            return self.stream
        feed = StoredFeed(self.stores, trained.positions, self.recipe.training.seed)
        if self.settings.mixed:
            for source, part, count in zip(self.settings.sources, feed.parts, feed.counts, strict=False):
                self.tally.warn(
                    f"An epoch of the mix draws {count:,} examples from the {len(part):,} of {source.path}."
                )
        return feed

    def corpus(self, lineage: Lineage) -> Corpus:
        table, keys, tally, settings = self.table, self.keys, self.tally, self.settings
        answers = answers_in(table, tally)
        task = choose_task(answers, settings.task, lineage.task)
        for remark in task.remarks(answers, lineage.task):
            tally.warn(remark)
        flag_columns = (tally.columns.answer or "").split(",") if tally.has_tags else []
        if len(flag_columns) > 1 and (unmarked := [each for each in flag_columns if each not in task.names]):
            tally.warn(f"No row is marked in the column {' or '.join(unmarked)}, so the model never gives that tag.")
        given = self._given_eval_rows(task)
        held_out = Selection.whole(given or Table(settings))
        if given is None and self.recipe.eval.rows != 0:
            held_out = self._held_out_rows(task, lineage.split)
        if rows := self._leave_out(np.isin(keys, lineage.kept_back)):
            tally.warn(f"This stage leaves out {counted(rows, 'row')}, whose prompts the last stage holds out.")
        is_answered = np.isin(keys, keys_of(keys[: table.labelled], held_out.entries["key"]))
        if rows := self._leave_out(is_answered & (np.arange(len(keys)) >= table.labelled)):
            tally.warn(f"{counted(rows, 'unlabelled prompt')} left out, since the data has the answers.")
        validation = self._validation_rows(task, held_out, lineage.split)
        self._require_rows_left(not self.is_left_out.all())
        overlap = int(np.isin(held_out.entries["key"][held_out.starts], keys[~self.is_left_out]).sum())
        if overlap:
            tally.warn(f"{overlap:,} of {len(held_out):,} held-out examples have a prompt that is also trained on.")

        trained = Selection(table, np.flatnonzero(~self.is_left_out), as_blocks=True)
        inherited = lineage.split.held_out if given is None and self.recipe.eval.rows != 0 else ()
        feed = self._feed(trained, keys_of(held_out.entries["key"], lineage.kept_back, inherited))
        shown = Selection.whole(self.head, as_blocks=True)
        left_out = keys_of(keys[self.is_left_out])
        is_held = np.isin(self.head.index["key"], left_out) if self.stream else self.is_left_out
        longest = int(max(trained.lengths.max(), held_out.lengths.max(initial=0)))
        per_epoch = sum(feed.counts) if isinstance(feed, StoredFeed) else len(trained)
        is_uncounted = self.stream and self.recipe.training.steps
        if is_uncounted:  # Longer rows may come.
            is_text = (table.index["kind"] != Kind.ANSWERS).all() and not settings.is_feedback
            longest = max(longest, settings.text_length if is_text else settings.max_length)
        own = (self.stream or self.stores).fingerprint()
        return Corpus(
            feed=feed,
            task=task,
            answers=answers,
            table=table,
            in_file_order=shown,
            held_in_file_order=np.logical_and.reduceat(is_held, shown.starts),
            held_out=held_out,
            scorable=held_out,
            validation=validation,
            left_out=left_out,
            per_epoch=None if is_uncounted else per_epoch,
            longest=longest,
            overlap=overlap,
            tally=tally,
            fingerprint=digest([own, given.fingerprint() if given else None if self.stream else own]),
        )


def prepare_corpus(
    recipe: Recipe, data: ResolvedData, vocabulary: Vocabulary, progress: Progress, lineage: Lineage | None = None
) -> Corpus:
    with blaming("data.sources"):
        settings = with_sources(data, data.sources, data.split)
        return _Preparation(recipe, settings, vocabulary, progress).corpus(lineage or Lineage())
