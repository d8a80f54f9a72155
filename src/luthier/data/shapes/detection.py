"""Recognising a file's shape from its first rows. When two readings are plausible, the user is asked."""

from dataclasses import replace

from luthier.data.prompt_template import load_template
from luthier.data.rows import Drop, Tally
from luthier.data.samples import Sample
from luthier.data.shapes import columns, dialogue, token_ids
from luthier.data.shapes.plain_text import text_shape
from luthier.data.shapes.shape import Evidence, Fields, Shape, plain_name
from luthier.data.shapes.templated import pasted_shape, template_shape
from luthier.data.shapes.turns import holds_turns, is_false
from luthier.errors import InputError

VERDICTS = ("label", "ktotag", "isgood", "iscorrect", "correct", "accepted", "desirable")
REJECTIONS = ("rejected", "isrejected", "isbad")
YES_OR_NO = {"true", "false", "0", "1", "0.0", "1.0", "yes", "no", "-1"}


def _tokens(evidence: Evidence) -> Shape | None:
    if inputs := evidence.first("inputids"):
        return token_ids.ids_shape(evidence, inputs)
    for column in evidence.named(dialogue.CHATS):
        if token_ids.holds_token_turns(evidence.typical(column)):
            return token_ids.token_turns_shape(evidence, column)
    return None


def _preference(evidence: Evidence) -> Shape | None:
    chosen = evidence.first(*dialogue.CHOSEN)
    if chosen is None or isinstance(evidence.typical(chosen), bool | int):
        return None
    return dialogue.preference_shape(evidence, chosen)


def _chat(evidence: Evidence) -> Shape | None:
    found = columns.named_prompts(evidence) or dialogue.chat_columns(evidence)
    if not found and (named := evidence.named(dialogue.CHATS[:4])):
        # Reading such a column as turns gives the most exact message about what is wrong with it.
        found = named if evidence.settings.format == "chat" or not evidence.named(columns.ANSWERS) else []
    if len(found) > 1:
        raise InputError(f"{evidence.file}: {' and '.join(found)} hold conversations. Pick one: --prompt {found[0]}")
    if not found:
        return None
    turns = evidence.typical(found[0])
    last_speaker = (
        str(turns[-1].get("role") or turns[-1].get("from")) if holds_turns(turns[-1:] if turns else 0) else ""
    )
    answers = evidence.named(columns.ANSWERS)
    if len(answers) == 1 and last_speaker.lower() in ("user", "human", "tool"):
        return dialogue.pair_shape(evidence, columns.Pair(found, answers[0]))
    return dialogue.chat_shape(evidence, found[0])


def _pair(evidence: Evidence) -> Shape | None:
    pair = columns.guess_pair(evidence)
    return dialogue.pair_shape(evidence, pair) if pair else None


def _pasted(evidence: Evidence) -> Shape | None:
    return pasted_shape(evidence) if "variables" in evidence.columns else None


def _text(evidence: Evidence) -> Shape | None:
    settings = evidence.settings
    if name := settings.answer or settings.prompt:
        return text_shape(evidence, evidence.chosen(name, "--answer" if settings.answer else "--prompt"))
    column = evidence.first(*columns.TEXTS)
    if settings.format == "text":
        column = column or (evidence.columns[0] if len(evidence.columns) == 1 else None)
        return text_shape(evidence, column) if column else None
    if column is None:
        return None
    shape = text_shape(evidence, column)
    others = [other for other in evidence.columns if other not in [*shape.columns, settings.sort_field]]
    return shape if all(map(columns.describes_the_row, others)) else None


FORCED = {"chat": _chat, "alpaca": _pair, "prompt-answer": _pair, "preference": _preference, "text": _text}
FORCED |= {"pasted": _pasted, "pairs": _tokens, "tokens": _tokens}


def _recognise(evidence: Evidence) -> Shape:
    settings = evidence.settings
    if (column := evidence.first("instances")) and (flat := dialogue.with_instances(evidence, column)).rows:
        return dialogue.instances_shape(_recognise(flat), column)
    if settings.template and settings.format not in ("text", "pairs", "tokens"):
        return template_shape(evidence, load_template(settings.template))
    prompts = columns.named_prompts(evidence)
    if settings.format != "auto":
        readings = [FORCED[settings.format]]
    elif settings.answer:
        readings = [_pair]
    elif prompts:
        readings = [_preference, _chat if holds_turns(evidence.typical(prompts[0])) else _pair]
    else:
        readings = [_tokens, _preference, _chat, _pasted, _pair, _text]
    for reading in readings:
        if shape := reading(evidence):
            return shape
    raise columns.ambiguous(evidence, prompts, [], "" if settings.format == "auto" else f" as {settings.format}")


def _skipping_rows_marked_bad(shape: Shape, evidence: Evidence) -> Shape:
    def switches(names: tuple[str, ...]) -> list[str]:
        return [
            column
            for column in evidence.named(names)
            if column not in shape.columns
            and {str(value).strip().lower() for value in evidence.values(column)} <= YES_OR_NO
        ]

    verdicts = [] if shape.name == "text" else switches(VERDICTS)
    rejections, weights = (
        switches(REJECTIONS),
        [column for column in evidence.named(["weight"]) if column not in shape.columns],
    )
    # A mark may first appear far below the rows that were looked at.
    unseen = [name for name in ("label", "weight") if name not in evidence.columns and shape.name != "text"]

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        for column in (*verdicts, *weights, *unseen):
            if column in fields and is_false(fields[column]):
                raise Drop(f"marked as bad by {column}")
        for column in rejections:
            if str(fields.get(column)).strip().lower() in ("true", "1", "1.0", "yes"):
                raise Drop(f"marked as bad by {column}")
        for column in weights:
            if str(fields.get(column)) not in ("1", "1.0", "None", ""):
                tally.note(f"A row's {column} other than 0 has no effect; weigh single turns instead")
        return shape.convert(fields, tally)

    return replace(shape, convert=convert, columns=[*shape.columns, *verdicts, *rejections, *weights])


def detect(evidence: Evidence, tally: Tally) -> Shape:
    settings = evidence.settings
    shape = _skipping_rows_marked_bad(_recognise(evidence), evidence)
    unused = [column for column in evidence.columns if column not in [*shape.columns, settings.sort_field]]
    description = shape.description + (f"; not used: {', '.join(unused[:12])}" if unused else "")
    if (shape.name, description) not in tally.shapes:
        tally.shapes.append((shape.name, description))
    if shape.name == "preference":
        tally.warn("This is preference data: the chosen answer is trained, and the rejected one is not.")
    if shape.name in ("text", "tokens", "pairs"):
        idle = {"--system": settings.system, "--template": settings.template}
        idle |= {} if shape.name == "text" else {"--prompt": settings.prompt, "--answer": settings.answer}
        for flag in (flag for flag, value in idle.items() if value is not None):
            tally.warn(f"{flag} has no effect on rows of the shape '{shape.name}'.")
    if shape.name == "template" and (lost := [c for c in unused if plain_name(c) in (*columns.SYSTEMS, "history")]):
        tally.warn(f"The template has no place for {', '.join(lost)}, so that is left out.")
    return shape
