"""Rows whose prompts a model is to answer."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from luthier.data.chat.control_tokens import without_breaks
from luthier.data.chat.prompt_template import load_template
from luthier.data.rows import BadRow, Drop, Tally, TrainedColumns, json_text
from luthier.data.samples import Conversation, MarkedText, OpenPrompt, Sample, Turn, as_messages
from luthier.data.shapes import columns, dialogue, names
from luthier.data.shapes.detection import shape_of
from luthier.data.shapes.leftovers import with_needed_prose
from luthier.data.shapes.marks import without_weights
from luthier.data.shapes.nested import opened_along, with_objects_opened
from luthier.data.shapes.plain_text import filled_prompt, variable_columns
from luthier.data.shapes.shape import Evidence, Fields, Shape, UnknownColumns, embedded_json
from luthier.data.shapes.turns import holds_turns, speaker_role
from luthier.data.shapes.values import is_number, is_prose
from luthier.errors import InputError
from luthier.sequences.rows import Asked

MOSTLY, FEWEST_PROBLEMS = 0.9, 20
SURE_TRUTHS = ("expectedanswer", "groundtruth", "goldanswer")
TRUTHS = ("finalanswer", *SURE_TRUTHS, "correctanswer", "answer")


def _prompt_columns(evidence: Evidence) -> tuple[list[str], tuple[str, ...]]:
    """The columns that training would have shown the model, and remarks on them."""
    if named := columns.named_prompts(evidence):
        return named, ()
    labelled = list(columns.labels_among(evidence.columns))
    prompts = dialogue.chat_columns(evidence)[:1] or columns.guess_prompts(evidence, labelled)
    if not prompts and len(evidence.columns) == 1:
        return evidence.columns, ()
    if not prompts:
        cause = f"cannot tell which column holds the prompts. Found: {', '.join(evidence.columns)}."
        raise UnknownColumns(evidence.file, cause, "Name it with --prompt.")
    prompts += [column for column in labelled if not names.has_word(column, names.ANSWER_WORDS[1:])]
    return with_needed_prose(evidence, prompts, None, asks=False)


def prompt_shape(evidence: Evidence, known: TrainedColumns | None = None, *, is_trusted: bool = False) -> Shape:
    """The shape of rows to answer. Its columns are guessed, unless they are `known`.

    Only rows of training data, which `is_trusted`, may spell out turns of their own.
    """
    prompts, remarks = (list(known.prompts), ()) if known and known.prompts else _prompt_columns(evidence)
    extras = dialogue.RowExtras(evidence, prompts)
    read_prompt = dialogue.prompt_reader(evidence, prompts, (known and known.labels) or columns.labels_among(prompts))

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        turns = read_prompt(fields, tally)
        turns = (is_trusted and dialogue.split_from_template(evidence, turns, "?", tally)) or turns
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if all(turn.is_empty for turn in turns):
            raise Drop("no prompt")
        return [extras.around(turns, fields, tally)]

    used = [column for column in extras.columns if column != extras.reasoning]
    chosen = TrainedColumns(prompts, extras=extras.before_the_prompt)
    return Shape("prompts", f"prompt: {' + '.join(prompts)}", used, convert, remarks, chosen)


def _template_shape(evidence: Evidence, name: str, answer: str | None) -> Shape:
    template, system = load_template(name), evidence.settings.system
    sources = variable_columns(evidence, template, answer or "")

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        return [MarkedText(filled_prompt(template, sources, system, fields, evidence.vocabulary, tally), [])]

    trained = TrainedColumns(list(sources.values()), None, {column: name for name, column in sources.items()})
    used = [*sources.values(), "variables"]
    return Shape("template", f"template filled from {', '.join(sources.values())}", used, convert, trained=trained)


def _taken_apart(sample: Sample) -> tuple[Conversation | str, str | None]:
    """The prompt, and the answer if there is one."""
    if isinstance(sample, MarkedText):
        start = sample.spans[0].start if sample.spans else len(sample.text)
        return sample.text[:start], sample.text[start:] or None
    if not isinstance(sample, Conversation):
        raise Drop("no prompt")
    *earlier, last = sample.turns
    if last.role != "assistant":
        return sample, None
    if not earlier or earlier[-1].role not in ("user", "tool"):
        raise Drop("no prompt before its last answer")
    calls = (json_text(call.get("function", call)) for call in last.tool_calls)
    return Conversation(earlier, sample.tools), "\n".join([last.content, *calls]).strip() or None


def _episode_s_prompt(content: Conversation | str) -> Conversation:
    """Through the last message. The calls and results that a demonstration has after it are the model's to make."""
    if isinstance(content, str):
        raise BadRow("episodes need the model's chat template, and this row is filled into a prompt template")
    last = max((at for at, turn in enumerate(content.turns) if turn.role == "user"), default=len(content.turns))
    return Conversation(content.turns[: last + 1], content.tools)


def _problem_columns(evidence: Evidence) -> list[str]:
    """What tells an environment's problems apart. An id does so only where next to nothing else does."""
    kept = [column for column in evidence.columns if not names.describes_the_row(column)]
    problems = {str([row.get(column) for column in kept]) for row in evidence.rows}
    return kept if len(problems) >= min(FEWEST_PROBLEMS, len(evidence.rows) / 2) else evidence.columns


def _shape_without_prompts(evidence: Evidence) -> Shape:
    """The environment's `reset` writes the prompt, from the row or by itself."""
    extras, telling = dialogue.RowExtras(evidence, []), _problem_columns(evidence)

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        content = extras.around([Turn("user", "")], fields, tally)
        cells = as_json(dict.fromkeys(evidence.columns) | fields)
        row = Asked(tally.place, "", None, cells, as_messages(content.turns))
        return [OpenPrompt(content, row, json_text([cells[column] for column in telling]))]

    return Shape("prompts", f"for the environment: {', '.join(evidence.columns[:30])}", evidence.columns, convert)


def _answered_shape(evidence: Evidence) -> Shape | None:
    """How supervised training would read the rows, if they have answers."""
    try:
        shape = shape_of(evidence)
    except UnknownColumns:
        if evidence.settings.answer:
            raise
        if evidence.settings.prompt or len(evidence.named(names.ANSWERS)) != 1:
            return None
        # Other prose is left out of a prompt for rewards, with a remark and no question.
        settings = evidence.settings.replace(prompt=",".join(_prompt_columns(evidence)[0]))
        return _answered_shape(replace(evidence, settings=settings))
    if shape.name in ("tokens", "pairs") or evidence.settings.format == "text":
        cause = "is read without prompts, which rewards need."
        raise InputError(evidence.file, cause, "Give prompts as text or turns.")
    for fields in evidence.rows if shape.name != "text" else ():
        with suppress(BadRow, Drop):
            if _taken_apart(shape.convert(fields, Tally())[-1])[1]:
                return shape
    return None


def _only_item(value: Any) -> Any:
    """Many data sets keep a result in a list, to leave room for others."""
    with suppress(BadRow):
        items = embedded_json(value)
        if isinstance(items, list) and len(items) == 1 and isinstance(items[0], str | int | float):
            return items[0]
    return value


def _truth_column(evidence: Evidence) -> str | None:
    """The column with the bare result. A worked solution beside it is what supervised training would take."""
    opened = replace(evidence, rows=[with_objects_opened(row, depth=1) for row in evidence.rows])
    # Inside an object, an answer may be some model's.
    inner = [each for each in opened.columns if names.plain_name(each.rpartition(".")[2]) in SURE_TRUTHS]
    for column in (*evidence.named(TRUTHS), *inner):
        values = list(map(_only_item, (evidence if column in evidence.columns else opened).values(column)))
        are_results = all(isinstance(each, str | int | float) and not isinstance(each, bool) for each in values)
        if values and are_results and not is_prose(values):
            return None if [*evidence.named(names.ANSWERS), *dialogue.chat_columns(evidence)] == [column] else column
    return None


def _shape_with_truth(evidence: Evidence, column: str) -> Shape | None:
    chat = next(iter(dialogue.chat_columns(evidence)), None)

    def asking(fields: Fields) -> Fields:
        turns: Any = fields.get(chat) if chat and chat != "prompt" else None
        is_answered = chat and holds_turns(turns) and speaker_role(turns[-1]) == "assistant"
        return opened_along(fields | {chat: turns[:-1]} if chat and is_answered else fields, [column])

    settings = evidence.settings.replace(answer=column, prompt=evidence.settings.prompt or chat)
    try:
        shape = shape_of(replace(evidence, rows=list(map(asking, evidence.rows)), settings=settings))
    except UnknownColumns:
        return None
    return replace(shape, convert=lambda fields, tally: shape.convert(asking(fields), tally))


def _results_are_listed(evidence: Evidence, column: str | None) -> bool:
    """Under a plain name such as answer, a list of words may be what the model should write."""
    if column is None:
        return False
    values = [opened_along(row, [column]).get(column) for row in evidence.rows]
    items = [item for value in values if (item := _only_item(value)) is not value]
    is_a_result = names.plain_name(column.rpartition(".")[2]) in TRUTHS[:-1] or all(map(is_number, items))
    return is_a_result and len(items) > MOSTLY * len(values)


def as_json(fields: Fields) -> Fields:
    return dict(json.loads(json.dumps(fields, default=str)))


def recognise_asked(evidence: Evidence) -> Shape:
    """Each row's prompt, with its expected answer if it has one, and all its columns for the rewards."""
    settings = evidence.resolved
    has_prompts = settings.prompt or any(evidence.values("prompt")) or dialogue.chat_columns(evidence)
    if settings.has_environment and not has_prompts:
        return _shape_without_prompts(evidence)  # As in TRL. Any other column may be the environment's secret.
    stands_alone = settings.has_environment or not evidence.first(*names.INPUTS, *names.CONTEXTS)
    if not settings.prompt and "prompt" in evidence.columns and stands_alone:
        # As in TRL, where any other column may give the answer away.
        evidence = replace(evidence, settings=settings.replace(prompt="prompt"))
    truth = None if settings.answer else _truth_column(evidence)
    answered = (truth and _shape_with_truth(evidence, truth)) or _answered_shape(evidence)
    known = answered.trained if answered else None
    if settings.prompt_template:
        bare = _template_shape(evidence, settings.prompt_template, known.answer if known else None)
    else:
        bare = answered if answered and not answered.trained.prompts else prompt_shape(evidence, known, is_trusted=True)
    shape = answered or bare
    has_turns = not shape.trained.prompts or any(holds_turns(evidence.typical(each)) for each in shape.trained.prompts)

    asked = {str([row.get(str(column)) for column in shape.trained.prompts or shape.columns]) for row in evidence.rows}
    telling = _problem_columns(evidence) if settings.has_environment and len(asked) <= len(evidence.rows) / 2 else []
    are_listed = _results_are_listed(evidence, shape.trained.answer)

    def samples_of(fields: Fields, tally: Tally) -> list[Sample]:
        if holds_turns(turns := embedded_json(fields.get("prompt"))) and speaker_role(turns[-1]) == "assistant":
            raise BadRow("its prompt ends in an assistant's turn, and Luthier does not go on with a begun answer")
        try:
            return shape.convert(fields, tally)
        except (BadRow, Drop) as error:
            if isinstance(error, BadRow) and shape.trained.answer in (*fields, None):
                raise
            return bare.convert(fields, tally)

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        cells = as_json(dict.fromkeys(evidence.columns) | fields)
        prompts: list[Sample] = []
        for content, said in map(_taken_apart, samples_of(fields, tally)):
            expected = str(_only_item(said)) if are_listed and said else said
            if answered and expected is None:
                tally.note("The row has no expected answer")
            if settings.are_episodes:
                turns = as_messages((content := _episode_s_prompt(content)).turns)
                row = Asked(tally.place, turns if has_turns else turns[-1]["content"], expected, cells, turns)
                prompts.append(OpenPrompt(content, row, json_text([cells[x] for x in telling]) if telling else ""))
            elif isinstance(content, str):
                prompts.append(OpenPrompt(content, Asked(tally.place, without_breaks(content), expected, cells)))
            else:
                shown = as_messages(content.turns) if has_turns else content.turns[-1].content
                prompts.append(OpenPrompt(content, Asked(tally.place, shown, expected, cells)))
        return prompts

    others = [column for column in evidence.columns if column not in shape.columns]
    description = shape.description.replace("answer: ", "expected: ")
    description += f"; only for rewards: {', '.join(others[:30])}" if others else ""
    name = "template" if settings.prompt_template else "prompts"
    return without_weights(Shape(name, description, evidence.columns, convert, shape.remarks, shape.trained), evidence)
