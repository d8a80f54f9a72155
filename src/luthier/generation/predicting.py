"""`luthier predict` and `luthier.load`. A file is read three times, and never held: to count, answer and write."""

import json
import os
import threading
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from luthier import migrations
from luthier.data.chat.prompt_template import load_template
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.pictures import is_image
from luthier.data.readers.any_file import prompt_rows
from luthier.data.readers.binary import schema_of
from luthier.data.readers.data_file import DataFile
from luthier.data.readers.delimited import TextForm, form_of
from luthier.data.rows import Row, Tally
from luthier.data.shapes.nested import with_columns_asked_for
from luthier.data.sources.files import find_files, sliced
from luthier.data.sources.in_memory import rows_of
from luthier.data.writers import EXCEL_CHARACTERS, EXCEL_COLUMNS, EXCEL_ROWS, WRITERS, Sheet, cell_text, json_line
from luthier.display import Progress, counted, duration, short_path
from luthier.errors import InputError, RunError, require_at_least
from luthier.generation.encoder_engine import EncoderJob
from luthier.generation.jobs import Job, ProbabilitySearch, Sampling
from luthier.generation.row_prompts import RowPrompt, RowPrompter
from luthier.generation.target import Responder, ShownPictures, prompt_for, turns_of
from luthier.hardware.devices import find_device
from luthier.hardware.world import World, joined_world
from luthier.recipe.schema import Data
from luthier.runs.results import PredictionReport
from luthier.storage import Journal, atomic_file, digest, open_journal
from luthier.tasks.confidence import with_highest
from luthier.tasks.task import Task

COLUMNS = ("prediction", "confidence", "problem")
ROWS_REPORTED = 10


class Prediction(NamedTuple):
    prediction: str
    confidence: float
    problem: str = ""
    is_cut_off: bool = False
    probabilities: Sequence[float] = ()


class Asking(NamedTuple):
    max_new_tokens: int = 512
    probabilities: bool = False
    least_sure_first: bool = False

    def columns(self, responder: Responder) -> list[str]:
        """Those that are added to each row."""
        if not self.probabilities:
            return list(COLUMNS)
        task = responder.task
        if not (task and task.names and responder.is_constrained):
            cause = "needs a model that is held to its labels or tags, and this one is not."
            raise InputError("--probabilities", cause, "Leave it out.")
        return [*COLUMNS, *(f"p_{name}" for name in task.names)]


def _rounded(share: float) -> float:
    return float(f"{share:.4g}")


def _prediction(responder: Responder, jobs: Sequence[Job], asking: Asking) -> Prediction:
    """From the job for a row's answer, and any for its probabilities."""
    job, last = jobs[0], jobs[-1]
    if problem := job.problem or last.problem:
        return Prediction("", 0.0, problem)
    if job.finish == "length" and (responder.is_constrained or not job.drawn):
        return Prediction("", 0.0, f"the answer did not end within {len(job.drawn):,} tokens")
    confidence, shares = responder.confidence(job), list[float]()
    if asking.probabilities and isinstance(last, EncoderJob | ProbabilitySearch):
        shares = last.probabilities
        if responder.labels and responder.prompting.calibration:
            shares = with_highest(np.array(shares), confidence).tolist()
    return Prediction(job.text.strip(), _rounded(confidence), "", job.finish == "length", list(map(_rounded, shares)))


def predictions(responder: Responder, questions: Iterable[RowPrompt], asking: Asking) -> Iterator[Prediction]:
    """A label is always finished, whatever `max_new_tokens` is."""
    sampling = Sampling(responder.labels.longest if responder.labels else asking.max_new_tokens)

    def jobs_for(question: RowPrompt) -> list[Job]:
        jobs = [responder.job(question.prompt, sampling)]
        jobs += responder.probability_jobs(question.prompt) if asking.probabilities else []
        if question.problem:
            for job in jobs:
                job.fail(question.problem)
        return jobs

    finished = responder.engine.in_order(chain.from_iterable(map(jobs_for, questions)))
    more = len(responder.probability_jobs([])) if asking.probabilities else 0
    return (_prediction(responder, [job, *islice(finished, more)], asking) for job in finished)


def new_cells(
    prediction: Prediction, columns: Sequence[str], task: Task | None, *, as_text: bool = False
) -> dict[str, Any]:
    """Tags are a list, or joined `as_text`, and a regression's prediction is a number."""
    value = task.prediction(prediction.prediction) if task else prediction.prediction
    if isinstance(value, list):
        value = ", ".join(value) if as_text else None if prediction.problem else value
    return dict(zip_longest(columns, (value, prediction.confidence, prediction.problem, *prediction.probabilities)))


def report_outcome(found: Iterable[Prediction], tally: Tally) -> tuple[int, int]:
    """Warn of the rows that have a problem and of the answers that were cut off, and return how many there are."""
    problems = cut_off = 0
    first_problem = first_cut = ""
    for number, each in enumerate(found, 1):
        if each.problem:
            problems += 1
            first_problem = first_problem or f"first: row {number:,}, {each.problem}"
        elif each.is_cut_off:
            cut_off += 1
            first_cut = first_cut or f"first: row {number:,}"
    if problems:
        tally.warn(f"{counted(problems, 'row')} could not be answered; see the column problem ({first_problem}).")
    if cut_off:
        tally.warn(f"{counted(cut_off, 'answer')} reached --max-new-tokens, and ended there ({first_cut}).")
    return problems, cut_off


def kept_names(columns: Iterable[str], added: Sequence[str]) -> dict[str, str]:
    """The name under which each of the input's columns is kept. One that a new column needs gives way."""
    names = {column: column for column in columns}
    for column in (each for each in added if each in names):
        while names[column] in added or names[column] in names:
            names[column] = f"input_{names[column]}"
    return names


JOURNAL_VERSION = 2
OPENING = b'{"luthier_predictions"'


def _change(stored_line: bytes, header: Mapping[str, Any]) -> str | None:
    """What the stored predictions were made with that is otherwise now. Version 1 did not record the conditions."""
    with suppress(ValueError, LookupError, TypeError):
        stored = json.loads(stored_line)
        if stored["luthier_predictions"] <= JOURNAL_VERSION and stored["of"] == header["of"]:
            then = stored.get("conditions", header["conditions"])
            changed = [name for name, now in header["conditions"].items() if then[name] != now]
            was = f" ({then['precision']})" if changed == ["precision"] else ""
            return f"another {' and '.join(changed)}{was}" if changed else None
    return "other data, another model or other settings"


def _made_so_far(journal: Journal) -> Iterator[Prediction]:
    with suppress(TypeError):
        yield from (Prediction(*record) for record in islice(journal.records(), 1, None))


@contextmanager
def _unfinished(out: Path, identity: str, conditions: Mapping[str, str]) -> Iterator[tuple[Journal, int]]:
    """The journal beside the output, and the rows in it. It is removed if the block succeeds, or has added nothing."""
    path = out.with_name(f"{out.name}.unfinished")
    header = {"luthier_predictions": JOURNAL_VERSION, "of": identity, "conditions": dict(conditions)}
    with open_journal(path, f"--out {short_path(out)}") as journal:
        first, *rows = [*islice(journal.lines(), 2)] or [b""]
        if OPENING.startswith(first[: len(OPENING)]) and not rows:
            journal.keep_first(0)
            journal.append(header)
        elif change := _change(first, header):
            fix = "Repeat that command as it was, remove this file, or pick another --out."
            raise InputError(short_path(path), f"holds unfinished predictions for {change}.", fix)
        journal.keep_first(1 + (found := sum(1 for _ in _made_so_far(journal))))
        try:
            yield journal, found
        except BaseException:
            if not any(_made_so_far(journal)):
                path.unlink()
            raise
        path.unlink()


IDLE_SETTINGS = {
    "train_on": "--train-on has no effect, since nothing is trained.",
    "bad_rows": "--bad-rows has no effect: a row that cannot be read gets a problem.",
}


def _file_rows(settings: Data, file: DataFile, tally: Tally) -> Iterator[Row]:
    return prompt_rows(file, settings, tally)


class Input:
    """The rows of all sources, each with its file."""

    def __init__(self, settings: Data, tally: Tally) -> None:
        self.settings = with_sources(settings.replace(bad_rows="error"), settings.sources, settings.split)
        sources = self.settings.sources
        self.sources = [(for_source(self.settings, each, None), find_files(each, tally)) for each in sources]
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

    def choose_columns(self, prompter: RowPrompter) -> None:
        """Of every file now, so that a later file's refusal does not come hours late."""
        for file, rows in islice(self._rows_to_ask(prompter.tally), len(self.counts)):
            prompter.questions(file.name, rows, self.columns[file], folder=file.folder)

    def questions(self, prompter: RowPrompter, skipped: int) -> Iterator[RowPrompt]:
        for file, rows in self._rows_to_ask(prompter.tally):
            yield from prompter.questions(file.name, rows, self.columns[file], skipped, file.folder)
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


def _answer(journal: Journal, answers: Iterator[Prediction], found: int, total: int, progress: Progress) -> None:
    began, shown = time.monotonic(), 0.0
    for done, prediction in enumerate(answers, 1):
        journal.append(prediction)
        if (now := time.monotonic()) - shown > 0.2:
            left = (now - began) / done * (total - found - done)
            estimate = f", {duration(left)} left" if now - began > 3 and done >= 16 else ""
            progress(f"Answering: {found + done:,} of {total:,}{estimate}")
            shown = now


ROWS_A_ROUND = 256


def _shared_among(
    world: World, responder: Responder, questions: Iterator[RowPrompt], asking: Asking
) -> Iterator[Prediction]:
    """The ranks take the rows in turn, and each gets all predictions in their order."""
    own = predictions(responder, islice(questions, world.rank, None, world.size), asking)
    if world.size == 1:
        yield from own
    while any(parts := world.gather(list(islice(own, ROWS_A_ROUND)))):
        yield from filter(None, chain.from_iterable(zip_longest(*parts)))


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


def _sheet(
    out: Path, given: Input, names: dict[str, str], added: list[str], journal: Journal, task: Task | None, tally: Tally
) -> Sheet:
    schema = _arrow_schema(list(given.counts)) if out.suffix.lower() == ".parquet" else None
    if schema is not None:
        names = {name: names.get(name, name) for name in schema.names}

    def rows() -> Iterator[dict[str, Any]]:
        for (file, row), prediction in zip(given.rows(Tally()), _made_so_far(journal), strict=True):
            tally.place = row.place
            fields = row.fields if schema is None else row.original or row.fields
            if file.suffix in (".xlsx", ".xlsm"):
                fields = {key: None if cell == "" else cell for key, cell in fields.items()}
            cells = new_cells(prediction, added, task, as_text=out.suffix.lower() not in (".jsonl", ".parquet"))
            yield {names[key]: value for key, value in fields.items()} | cells

    is_csv = all(file.suffix in (".csv", ".tsv") for file in given.counts)
    return Sheet([*names.values(), *added], rows, names.values() if is_csv else (), _text_form(given, out), schema)


def _least_sure_first(table: Sheet) -> Sheet:
    ordered = sorted(table.rows(), key=lambda row: row["confidence"])
    return table._replace(rows=lambda: iter(ordered))


def _write(out: Path, table: Sheet, tally: Tally) -> None:
    with atomic_file(out) as staging:
        WRITERS[out.suffix.lower()](staging, table, tally)
        if os.path.lexists(out):
            cause = "has appeared meanwhile, and is not overwritten."
            raise InputError(f"--out {short_path(out)}", cause, "Move it away, and repeat the command.")


def predict_file(responder: Responder, data: Data, out: Path, asking: Asking, progress: Progress) -> PredictionReport:
    """Under torchrun every rank answers, and the first alone writes."""
    with joined_world(find_device(responder.target.runtime.device)) as world:
        report: PredictionReport = world.broadcast(_predict_file(world, responder, data, out, asking, progress))
    return report


def _predict_file(
    world: World, responder: Responder, data: Data, out: Path, asking: Asking, progress: Progress
) -> PredictionReport | None:
    tally, target, began = Tally(), responder.target, time.monotonic()
    added, max_new_tokens = asking.columns(responder), asking.max_new_tokens
    for key in sorted(IDLE_SETTINGS.keys() & data.model_fields_set):
        tally.warn(IDLE_SETTINGS[key])
    if target.run and target.run.last_stage.episodes.are_on:
        tally.warn("This model was trained to call tools, and predict runs none. Use luthier chat or eval with --tool.")
    given, prompter = Input(data, tally), RowPrompter(target, data, tally)
    for_excel = out.suffix.lower() == ".xlsx"
    names, total = kept_names(given.survey(tally, progress, for_excel=for_excel), added), given.counts.total()
    if for_excel and (total > EXCEL_ROWS or len(names) + len(added) > EXCEL_COLUMNS):
        cause = f"a sheet cannot hold {total:,} rows of {len(names) + len(added):,} columns."
        raise InputError(f"--out {short_path(out)}", cause, "Write .csv or .parquet.")
    if given.too_long_for_excel:
        cause = f"has a cell of over {EXCEL_CHARACTERS:,} characters, which Excel cannot hold."
        raise InputError(given.too_long_for_excel, cause, "Write .csv, .jsonl or .parquet.")
    if tally.empty_lines and not asking.least_sure_first:
        tally.warn(f"The output leaves out the input's {counted(tally.empty_lines, 'empty line')}, so rows move up.")
    for column in (each for each in names if names[each] != each):
        tally.warn(f"The input's own column {column} is kept as {names[column]}.")
    if responder.labels and max_new_tokens < responder.labels.longest:
        tally.warn("--max-new-tokens has no effect, since a label is always written whole.")
    given.choose_columns(prompter)
    task, labels = responder.task, responder.prompting.labels(responder.vocabulary) if responder.labels else []
    held_to = [task.kind, labels, getattr(task, "types", ())] if task and responder.is_constrained else ["text", [], []]
    settings = [migrations.prediction_settings(data.model_dump(exclude={"sources"})), max_new_tokens, held_to, total]
    settings += added[len(COLUMNS) :]
    identity = digest([target.model_spec.fingerprint(), [file.fingerprint() for file in given.counts], settings])
    template = data.prompt_template and repr(load_template(data.prompt_template))
    reading = [data.model_dump(include=migrations.SINCE_0_2), template, prompter.cut_to]
    conditions = target.conditions(data.system) | {"way of reading the rows": digest(reading)}
    if not world.leads:
        if (found := world.broadcast(None)) < total:
            deque(_shared_among(world, responder, given.questions(prompter, found), asking), maxlen=0)
        return None
    with _unfinished(out, identity, conditions) as (journal, found):
        if world.broadcast(found) < total:
            progress("Loading the model")
            for notice in responder.engine.notices:
                tally.warn(notice)
            answers = _shared_among(world, responder, given.questions(prompter, found), asking)
            _answer(journal, answers, found, total, progress)
        progress(f"Writing {short_path(out)}")
        table = _sheet(out, given, names, added, journal, target.prompting.task, tally)
        _write(out, table := _least_sure_first(table) if asking.least_sure_first else table, tally)
        problems, cut_off = report_outcome(_made_so_far(journal), tally)
    report: PredictionReport = {
        "out": str(out),
        "rows": total,
        "resumed_at": found,
        "problems": problems,
        "cut_off": cut_off,
        "prompt_columns": prompter.prompt_columns,
        "answers": responder.description,
        "seconds": time.monotonic() - began,
        "warnings": tally.messages(),
    }
    if asking.least_sure_first:
        report["least_sure"] = [json.loads(json_line(row)) for row in islice(table.rows(), ROWS_REPORTED)]
    return report


class LoadedModel:
    """A model that is loaded once. Threads may share it, and take turns."""

    def __init__(self, responder: Responder, settings: Data) -> None:
        self._responder, self._settings, self._lock = responder, settings, threading.Lock()
        for notice in responder.engine.notices:
            warnings.warn(notice, stacklevel=4)

    def __repr__(self) -> str:
        return f"<LoadedModel {self._responder.target.name}, answering with {self._responder.description}>"

    def _fields(self, item: Any) -> dict[str, Any] | None:
        trained = self._responder.target.prompting.columns
        if is_image(item) or isinstance(item, os.PathLike):
            return {next(iter(trained.pictures), "image"): item if is_image(item) else os.fspath(item)}
        if isinstance(item, str | list | tuple):
            columns = trained.prompts or trained.pictures
            column = self._settings.prompt or (columns[0] if len(columns) == 1 else "prompt")
            return {column: item if isinstance(item, str) else list(item)}
        return {str(key): value for key, value in item.items()} if isinstance(item, Mapping) else None

    def predict(
        self, rows: Iterable[Any], *, max_new_tokens: int = 512, probabilities: bool = False
    ) -> list[dict[str, Any]]:
        """Each row with its `prediction`, `confidence` and `problem`, in order. `probabilities` adds each `p_LABEL`.

        `rows` are texts, dicts or conversations, or a DataFrame or a `datasets.Dataset`.
        """
        require_at_least(1, max_new_tokens=max_new_tokens)
        if isinstance(rows, str | bytes | os.PathLike | Mapping):
            raise InputError("rows", "should be a list, such as [text] or [row].", "For a file, use luthier.predict.")
        given = []
        for index, item in enumerate(rows_of(rows)):
            fields = self._fields(item)
            problem = "" if fields is not None else f"should be a text or a dict, but is {item!r:.40}"
            given.append(Row(f"rows[{index}]", fields or {}, problem))
        asking = Asking(max_new_tokens, probabilities)
        added, task = asking.columns(self._responder), self._responder.prompting.task
        tally, names = Tally(), kept_names(dict.fromkeys(key for row in given for key in row.fields), added)
        with self._lock:
            questions = RowPrompter(self._responder.target, self._settings, tally).questions("rows", given, names)
            found = list(predictions(self._responder, questions, asking))
        report_outcome(found, tally)
        for message in tally.messages():
            warnings.warn(message, stacklevel=2)
        return [
            {names[key]: value for key, value in row.fields.items()} | new_cells(each, added, task)
            for row, each in zip(given, found, strict=True)
        ]

    def predict_frame(self, frame: Any, *, max_new_tokens: int = 512, probabilities: bool = False) -> Any:
        """A copy of a pandas DataFrame, with its index and types, and the new columns."""
        if not hasattr(frame, "itertuples"):
            raise InputError("frame", "should be a pandas DataFrame.", "For other rows, use predict.")
        rows = self.predict(frame, max_new_tokens=max_new_tokens, probabilities=probabilities)
        added = Asking(max_new_tokens, probabilities).columns(self._responder)
        names = kept_names(map(str, frame.columns), added)
        kept = frame.rename(columns={name: new for name, new in names.items() if new != name})
        return kept.assign(**{column: [row[column] for row in rows] for column in added})

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """The reply to a text, or to a conversation's turns so far."""
        require_at_least(1, max_new_tokens=max_new_tokens)
        require_at_least(0.0, temperature=temperature, top_p=top_p)
        require_at_least(0, seed=seed or 0)
        responder, shown = self._responder, ShownPictures(self._responder.target, Path())
        turns = turns_of(messages, pictures=shown)
        stops = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
        if system is None and turns[0].role != "system":
            system = self._settings.system
        with self._lock:
            sampling = Sampling(max_new_tokens, temperature, top_p, seed, stop_strings=stops)
            prompt = prompt_for(responder.target, turns, system, responder.prompting.tools)
            (job,) = responder.engine.in_order([responder.job(prompt, sampling)])
        if job.problem:
            raise RunError(f"There is no reply: {job.problem}.")
        return job.text
