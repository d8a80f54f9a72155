"""`luthier predict`. The input is read three times, and never held: to count, to answer, and to write out."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from luthier.data.chat.prompt_template import load_template
from luthier.data.corpus.preparing import with_sources
from luthier.data.corpus.stored import for_source
from luthier.data.readers.arrow import schema_of
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.delimited import TextForm, form_of
from luthier.data.readers.prompt_lines import prompt_rows
from luthier.data.rows import Row, Tally
from luthier.data.shapes.columns_asked_for import with_columns_asked_for
from luthier.data.sources.files import find_files
from luthier.data.sources.slices import sliced
from luthier.display import Progress, counted, duration, short_path
from luthier.errors import InputError
from luthier.generation.responder import Responder
from luthier.prediction.answering import COLUMNS, kept_names, predictions, report_outcome
from luthier.prediction.journal import Journal, open_journal
from luthier.prediction.questions import Question, Questioner
from luthier.prediction.writers import EXCEL_CHARACTERS, EXCEL_COLUMNS, EXCEL_ROWS, WRITERS, Table, cell_text
from luthier.recipe.schema import Data
from luthier.runs.results import PredictionReport
from luthier.storage import atomic_file, digest

IDLE_SETTINGS = {
    "train_on": "--train-on has no effect, since nothing is trained.",
    "bad_rows": "--bad-rows has no effect: a row that cannot be read gets a problem.",
}
LATER_SETTINGS = {"delimiter", "quote", "winners", "row_weights"}
"""These came after version 1 of the journal, whose identity has to stay as it was."""


def _file_rows(settings: Data, file: DataFile, tally: Tally) -> Iterator[Row]:
    return prompt_rows(file, settings, tally)


class Input:
    """The rows of all sources, each with its file."""

    def __init__(self, settings: Data, tally: Tally) -> None:
        self.settings = with_sources(settings.replace(bad_rows="error"), settings.sources, settings.split)
        self.sources = [
            (for_source(self.settings, each, None), find_files(each, tally)) for each in self.settings.sources
        ]
        self.counts: Counter[DataFile] = Counter()
        self.columns: dict[DataFile, dict[str, None]] = defaultdict(dict)
        self.too_long_for_excel = ""
        """The place of the first cell that is."""

    def _rows(self, tally: Tally) -> Iterator[tuple[DataFile, Row]]:
        for settings, files in self.sources:
            per_file = sliced(settings.sources[0], files, partial(_file_rows, settings), tally)
            rows = ((file, row) for file, rows in zip(files, per_file, strict=True) for row in rows)
            yield from islice(rows, settings.limit)

    def rows(self, tally: Tally) -> Iterator[tuple[DataFile, Row]]:
        return islice(self._rows(tally), self.settings.limit)

    def _rows_to_ask(self, tally: Tally) -> Iterator[tuple[DataFile, Iterator[Row]]]:
        """Each file's rows, under the names that the user gave."""
        own = {file: settings for settings, files in self.sources for file in files}
        for file, pairs in groupby(self.rows(Tally()), key=lambda pair: pair[0]):
            yield file, with_columns_asked_for((row for _, row in pairs), file.name, own[file], tally)

    def choose_columns(self, questioner: Questioner) -> None:
        """Of every file now, so that a later file's refusal does not come hours late."""
        for file, rows in islice(self._rows_to_ask(questioner.tally), len(self.counts)):
            questioner.questions(file.name, rows, self.columns[file])

    def questions(self, questioner: Questioner, skipped: int) -> Iterator[Question]:
        for file, rows in self._rows_to_ask(questioner.tally):
            yield from questioner.questions(file.name, rows, self.columns[file], skipped)
            skipped = max(0, skipped - self.counts[file])

    def survey(self, tally: Tally, progress: Progress, *, for_excel: bool) -> list[str]:
        """Count the rows, and return all their columns."""
        for number, (file, row) in enumerate(self.rows(tally), 1):
            self.counts[file] += 1
            self.columns[file] |= dict.fromkeys(row.fields)
            if for_excel and any(len(cell_text(each)) > EXCEL_CHARACTERS for each in row.fields.values()):
                self.too_long_for_excel = self.too_long_for_excel or row.place
            if number % 10_000 == 0:
                progress(f"Counting the rows: {number:,}")
        if not self.counts:
            raise InputError(short_path(self.settings.sources[0].path), "has no rows to answer.", "Check the file.")
        return list(dict.fromkeys(column for columns in self.columns.values() for column in columns))


def _answer(journal: Journal, answers: Iterator[Any], total: int, progress: Progress) -> None:
    began, found, shown = time.monotonic(), journal.count, 0.0
    for prediction in answers:
        journal.append(prediction)
        if (now := time.monotonic()) - shown > 0.2:
            left = (now - began) / (journal.count - found) * (total - journal.count)
            estimate = f", {duration(left)} left" if now - began > 3 and journal.count - found >= 16 else ""
            progress(f"Answering: {journal.count:,} of {total:,}{estimate}")
            shown = now


def _arrow_schema(files: list[DataFile]) -> Any:
    """The types of the input's columns, if it is Parquet or Arrow, and all its files agree on them."""
    if any(file.suffix not in (".parquet", ".arrow", ".feather") for file in files):
        return None
    first, *others = map(schema_of, files)
    return first if all(first == each for each in others) else None


def _text_form(given: Input, out: Path) -> TextForm:
    first = next(iter(given.counts))
    if first.suffix not in (".csv", ".tsv"):
        return TextForm()
    form = form_of(first, given.settings)
    return form if first.suffix == out.suffix.lower() else TextForm(form.encoding, line_end=form.line_end)


def _write(out: Path, given: Input, names: dict[str, str], journal: Journal, tally: Tally) -> None:
    schema = _arrow_schema(list(given.counts)) if out.suffix.lower() == ".parquet" else None
    if schema is not None:
        names = {name: names.get(name, name) for name in schema.names}

    def rows() -> Iterator[dict[str, Any]]:
        for (file, row), prediction in zip(given.rows(Tally()), journal, strict=True):
            tally.place = row.place
            fields = row.fields if schema is None else row.original or row.fields
            if file.suffix in (".xlsx", ".xlsm"):
                fields = {key: None if cell == "" else cell for key, cell in fields.items()}
            yield {names[key]: value for key, value in fields.items()} | dict(zip(COLUMNS, prediction, strict=False))

    is_csv = all(file.suffix in (".csv", ".tsv") for file in given.counts)
    table = Table([*names.values(), *COLUMNS], rows, names.values() if is_csv else (), _text_form(given, out), schema)
    with atomic_file(out) as staging:
        WRITERS[out.suffix.lower()](staging, table, tally)
        if os.path.lexists(out):
            cause = "has appeared meanwhile, and is not overwritten."
            raise InputError(f"--out {short_path(out)}", cause, "Move it away, and repeat the command.")


def predict_file(
    responder: Responder, data: Data, out: Path, max_new_tokens: int, progress: Progress
) -> PredictionReport:
    tally, target, began = Tally(), responder.target, time.monotonic()
    for key in sorted(IDLE_SETTINGS.keys() & data.model_fields_set):
        tally.warn(IDLE_SETTINGS[key])
    given, questioner = Input(data, tally), Questioner(target, data, tally)
    for_excel = out.suffix.lower() == ".xlsx"
    names, total = kept_names(given.survey(tally, progress, for_excel=for_excel)), given.counts.total()
    if for_excel and (total > EXCEL_ROWS or len(names) + len(COLUMNS) > EXCEL_COLUMNS):
        cause = f"a sheet cannot hold {total:,} rows of {len(names) + len(COLUMNS):,} columns."
        raise InputError(f"--out {short_path(out)}", cause, "Write .csv or .parquet.")
    if given.too_long_for_excel:
        cause = f"has a cell of over {EXCEL_CHARACTERS:,} characters, which Excel cannot hold."
        raise InputError(given.too_long_for_excel, cause, "Write .csv, .jsonl or .parquet.")
    if tally.empty_lines:
        tally.warn(f"The output leaves out the input's {counted(tally.empty_lines, 'empty line')}, so rows move up.")
    for column in (each for each in names if names[each] != each):
        tally.warn(f"The input's own column {column} is kept as {names[column]}.")
    if responder.labels and max_new_tokens < responder.labels.longest:
        tally.warn("--max-new-tokens has no effect, since a label is always written whole.")
    given.choose_columns(questioner)
    as_in_version_1 = data.replace(detection="values") if data.checks_values else data
    settings = [as_in_version_1.model_dump(exclude={"sources", *LATER_SETTINGS}), max_new_tokens, responder.kind, total]
    identity = digest([target.blueprint.fingerprint(), [file.fingerprint() for file in given.counts], settings])
    template = data.prompt_template and repr(load_template(data.prompt_template))
    reading = [data.model_dump(include=LATER_SETTINGS), template, questioner.cut_to]
    conditions = target.conditions(data.system) | {"way of reading the rows": digest(reading)}
    out.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(out, identity, conditions) as journal:
        if (found := journal.count) < total:
            progress("Loading the model")
            for notice in responder.engine.notices:
                tally.warn(notice)
            _answer(
                journal, predictions(responder, given.questions(questioner, found), max_new_tokens), total, progress
            )
        progress(f"Writing {short_path(out)}")
        _write(out, given, names, journal, tally)
        problems, cut_off = report_outcome(journal, tally)
    return {
        "out": str(out),
        "rows": total,
        "resumed_at": found,
        "problems": problems,
        "cut_off": cut_off,
        "prompt_columns": questioner.prompt_columns,
        "answers": responder.description,
        "seconds": time.monotonic() - began,
        "warnings": tally.messages(),
    }
