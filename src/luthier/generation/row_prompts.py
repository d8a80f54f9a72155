"""Rows to answer, each with the tokens of its prompt or the reason why it has none."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from luthier.data.chat.prompt_template import load_template
from luthier.data.chat.vocabulary import tokens_to_cut
from luthier.data.corpus.parsing import EVIDENCE_ROWS
from luthier.data.pictures import Picture
from luthier.data.rows import BadRow, Drop, Row, Tally, TrainedColumns
from luthier.data.samples import Conversation
from luthier.data.shapes.advice import flags
from luthier.data.shapes.names import SYSTEMS, TOOLS, describes_the_row, is_known_name, plain_name
from luthier.data.shapes.nested import opened_along
from luthier.data.shapes.pictures import (
    PictureReader,
    answer_to_pictures_alone,
    has_pictures,
    picture_columns,
    reads_only_text,
)
from luthier.data.shapes.plain_text import filled_prompt, variable_columns
from luthier.data.shapes.prompts import prompt_shape
from luthier.data.shapes.shape import Evidence, Fields, Shape
from luthier.errors import InputError
from luthier.generation.target import Target
from luthier.recipe.schema import Data

TABLES = (".csv", ".tsv", ".xlsx")
ReadPrompt = Callable[[Fields, Tally], list[int]]


class RowPrompt(NamedTuple):
    row: Row
    prompt: list[int]
    problem: str = ""
    pictures: Sequence[Picture] = ()
    """Those that the file itself holds last as long as this does."""


def _without(evidence: Evidence, columns: Sequence[str]) -> Evidence:
    return replace(evidence, rows=[{key: row[key] for key in row if key not in columns} for row in evidence.rows])


def _is_among(column: str, columns: Sequence[str]) -> bool:
    return plain_name(column) in map(plain_name, columns)


class RowPrompter:
    """Puts a file's rows to the model as its training rows were, by the same columns if the file has them."""

    def __init__(self, target: Target, settings: Data, tally: Tally) -> None:
        self.settings, self.tally, self.vocabulary = settings, tally, target.model_spec.vocabulary
        self.prompting, self.trained = target.prompting.with_system(settings.system), target.prompting.columns
        if settings.prompt_template:
            self.prompting = replace(self.prompting, style="template", template=load_template(settings.prompt_template))
        self.longest = min(target.context - 1, settings.max_length or target.context)
        cuts = settings.overlong == "cut" and ("overlong" in settings.model_fields_set or self.prompting.max_length)
        limit = settings.max_length or self.prompting.max_length or target.context
        self.cut_to = min(target.context, limit) if cuts else None
        """The length limit, if a longer prompt is shortened as in training."""
        if target.model_spec.is_encoder:
            if {"system", "template", "max_length", "overlong"} & settings.model_fields_set:
                tally.warn("--system, --template, --max-length and --overlong have no effect on an encoder.")
            self.prompting, self.longest, self.cut_to = target.prompting, target.context, None
        self.prompt_columns: list[str] = []

    def _tokens(self, text: str, tally: Tally) -> list[int]:
        prompting, vocabulary = self.prompting, self.vocabulary
        if self.cut_to is None:
            return prompting.encode(text, vocabulary, self.longest)
        tokens = prompting.encode(vocabulary.ends_of(text, self.cut_to), vocabulary)
        answer = max(map(len, prompting.label_tokens), default=1)
        if cut := tokens_to_cut(tokens, answer, self.cut_to, vocabulary):
            tally.note(f"The prompt's middle is cut to fit {self.cut_to:,} tokens")
        return tokens[: cut.start] + tokens[cut.stop :]

    def _needed_extras(self) -> list[str]:
        """The columns of tools and of system prompts, if those differed by row."""
        kinds = (*(() if self.prompting.tools else TOOLS), *(SYSTEMS if self.prompting.system is None else ()))
        return [column for column in self.trained.extras or () if plain_name(column) in kinds]

    def _lacking(self, missing: list[str], found: list[str], evidence: Evidence) -> InputError:
        trained = " + ".join([*self._needed_extras(), *self.trained.prompts])
        cause = f"has no {' and no '.join(missing)}, and the model's prompts were made of {trained}."
        without = found and f"answer without it: {flags(found, None)}"
        others = without or "name the columns in that order with --prompt."
        fix = f"Found: {', '.join(evidence.columns[:30])}. Add or rename the column, or {others}"
        return InputError(evidence.file, cause, fix, key="data.prompt")

    def _as_trained(self, evidence: Evidence) -> TrainedColumns:
        """The trained columns under this file's names. There are none if the user chose others, or it has none."""
        trained = self.trained
        if evidence.settings.prompt:
            return TrainedColumns()
        sought = [name for name in trained.prompts if not name.isdecimal() or name in evidence.columns]
        names = {name: columns[0] for name in sought if len(columns := evidence.find(name)) == 1}
        # One column may go under another name, and a file of one column holds whole prompts.
        is_whole = not names and (len(trained.prompts) < 2 or evidence.columns in (["prompt"], ["messages"]))
        is_whole &= not all(map(describes_the_row, evidence.columns))  # An id or a date is no prompt.
        missing = [] if is_whole else [name for name in trained.prompts if name not in names]
        missing += [name for name in self._needed_extras() if not evidence.find(name)]
        if missing:
            raise self._lacking(missing, list(names.values()), evidence)
        if not names:
            return TrainedColumns()
        labels = {names[name]: label for name, label in trained.labels.items() if name in names}
        return TrainedColumns(list(names.values()), None, labels)

    def _without_answers(self, evidence: Evidence) -> Evidence:
        """A file to score on has the answers too, and they must not be taken for part of the prompt."""
        if self.settings.answer:
            hidden = [evidence.chosen(self.settings.answer, "--answer")]
        else:
            answer = self.trained.answer
            hidden = evidence.find(answer) if answer and not answer.isdecimal() else []
        if not hidden or evidence.settings.prompt:
            return evidence
        if len(evidence.columns) == 1:
            cause = f"its only column, {hidden[0]}, is the one with the answers."
            raise InputError(evidence.file, cause, "If it does hold prompts, name it with --prompt.")
        return _without(evidence, hidden)

    def _shape(self, evidence: Evidence, columns: TrainedColumns) -> Shape:
        """A column called system or tools may be about something else, so it counts only as it did in training."""
        shape, trained = prompt_shape(evidence, columns), self.trained.extras
        found = shape.trained.extras or ()
        if trained is not None and (unknown := [each for each in found if not _is_among(each, trained)]):
            self.tally.warn(f"The model is not shown {' or '.join(unknown)}, since it was trained without.")
            shape = prompt_shape(_without(evidence, unknown), columns)
        if shape.trained.extras:
            self.tally.warn(f"The model is also shown each row's {' and '.join(shape.trained.extras)}.")
        return shape

    def _doubt_header(self, evidence: Evidence) -> None:
        """Nothing tells the top of a list of short prompts from a column's name."""
        if len(evidence.columns) != 1 or not evidence.file.endswith(TABLES):
            return
        name = evidence.columns[0]
        is_chosen = self.settings.prompt or self.settings.header is not None or _is_among(name, self.trained.prompts)
        if not (is_chosen or is_known_name(name) or name.isdecimal()):
            self.tally.warn(f"{name!r:.60} is read as the column's name. If it is a row: --set data.header=false")

    def _template_reader(self, evidence: Evidence, columns: TrainedColumns) -> ReadPrompt:
        template, system = self.prompting.template, self.prompting.system
        assert template is not None
        sources = {name: column for column, name in columns.labels.items() if name in template.variables}
        if not sources and len(evidence.columns) == 1 and "variables" not in evidence.columns:
            sources = {template.variables[0]: evidence.columns[0]}
        sources = sources or variable_columns(evidence, template, "")
        self.prompt_columns = list(sources.values()) or ["variables"]

        def read(fields: Fields, tally: Tally) -> list[int]:
            return self._tokens(filled_prompt(template, sources, system, fields, self.vocabulary, tally), tally)

        return read

    def _picture_reader(self, evidence: Evidence) -> PictureReader | None:
        if not self.vocabulary.sees_pictures:
            if has_pictures(evidence) and not self.trained.prompts:
                raise reads_only_text(evidence)
            return None
        trained, is_chosen = self.trained, bool(self.settings.prompt)
        named = [column for name in trained.pictures for column in evidence.find(name)]
        columns = named if named and not is_chosen else picture_columns(evidence, is_needed=bool(trained.pictures))
        if trained.pictures and not (is_chosen or columns or has_pictures(evidence)):
            fix = f"Found: {', '.join(evidence.columns[:30])}. Add a column of their paths, or name a folder of them."
            raise InputError(evidence.file, "has no pictures, and the model was trained on some.", fix)
        if is_chosen or not trained.pictures:
            return PictureReader(evidence, columns, are_alone=answer_to_pictures_alone(evidence, columns)[0])
        return PictureReader(evidence, columns, are_alone=not trained.prompts)

    def _reader(self, evidence: Evidence) -> ReadPrompt:
        self._doubt_header(evidence)
        pictures = self._picture_reader(evidence)
        evidence = pictures.evidence if pictures else evidence
        columns, evidence = self._as_trained(evidence), self._without_answers(evidence)
        if self.prompting.template:
            return self._template_reader(evidence, columns)
        shape = self._shape(evidence, columns)
        shape = pictures.around(shape) if pictures else shape
        self.prompt_columns = [*shape.trained.pictures, *shape.trained.prompts]
        for remark in shape.remarks:
            self.tally.warn(remark)

        def read(fields: Fields, tally: Tally) -> list[int]:
            (conversation,) = shape.convert(fields, tally)
            assert isinstance(conversation, Conversation)
            if ids := self.prompting.given_ids(conversation.turns, self.vocabulary):
                return ids
            tools = conversation.tools or self.prompting.tools
            return self._tokens(self.prompting.text(conversation.turns, self.vocabulary, tools), tally)

        return read

    def _question(self, row: Row, read: ReadPrompt | None) -> RowPrompt:
        self.tally.place, self.tally.pictures = row.place, []
        if row.problem or read is None:
            return RowPrompt(row, [], f"{row.place}: {row.problem}")
        try:
            prompt = read(row.fields, self.tally)
        except Drop:
            return RowPrompt(row, [], "the prompt is empty")
        except (BadRow, InputError) as error:
            return RowPrompt(row, [], str(error).rstrip("."))
        if len(prompt) > self.longest:
            return RowPrompt(row, [], f"the prompt has {len(prompt):,} tokens, and the limit is {self.longest:,}")
        return RowPrompt(row, prompt, pictures=self.tally.pictures)

    def questions(
        self, name: str, rows: Iterable[Row], columns: Iterable[str], skipped: int = 0, folder: Path = Path()
    ) -> Iterator[RowPrompt]:
        """One for each of a file's rows after the first `skipped`. `columns` are all that any of its rows has."""
        paths = [column for column in self.trained.prompts if "." in column]
        rows = (row._replace(fields=opened_along(row.fields, paths)) if paths else row for row in rows)
        top = list(islice(rows, EVIDENCE_ROWS))
        while all(row.problem for row in top[-EVIDENCE_ROWS:]) and (more := list(islice(rows, EVIDENCE_ROWS))):
            top += more
        sound = [row.fields for row in top if not row.problem]
        known = {column for fields in sound for column in fields}
        late = [each for each in columns if each not in known and _is_among(each, self.trained.prompts)]
        if sound and late:
            sound.append(dict.fromkeys(late))
        read = self._reader(Evidence(name, sound, self.settings, self.vocabulary, folder)) if sound else None
        return (self._question(row, read) for row in islice(chain(top, rows), skipped, None))
