"""Recognising a file's shape from its rows. When two readings are plausible, the user is asked."""

import shlex
from dataclasses import replace

from luthier.data.chat.prompt_template import load_template
from luthier.data.rows import MOST_NAMED, Tally
from luthier.data.shapes import columns, dialogue, names, spellings, tags, token_ids
from luthier.data.shapes.advice import ambiguous
from luthier.data.shapes.leftovers import with_needed_prose
from luthier.data.shapes.marks import with_marks_read
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.plain_text import pasted_shape, template_shape, text_shape
from luthier.data.shapes.ratings import find_ratings
from luthier.data.shapes.shape import Evidence, Shape, UnknownColumns
from luthier.data.shapes.threads import tree_shape
from luthier.data.shapes.turns import holds_turns, speaker_role
from luthier.data.shapes.values import is_prose
from luthier.errors import InputError

ONLY_THE_CHOSEN = "This is preference data: the chosen answer is trained, and the rejected one is not."


def _tokens(evidence: Evidence) -> Shape | None:
    if inputs := evidence.first("inputids"):
        return token_ids.ids_shape(evidence, inputs)
    for column in evidence.named(names.CHATS):
        if token_ids.holds_token_turns(evidence.typical(column)):
            return token_ids.token_turns_shape(evidence, column)
    return None


def _preference(evidence: Evidence) -> Shape | None:
    chosen = evidence.first(*names.CHOSEN)
    if chosen is None or isinstance(evidence.typical(chosen), bool | int):
        return None
    return dialogue.preference_shape(evidence, chosen)


def _chat(evidence: Evidence) -> Shape | None:
    prompts = columns.named_prompts(evidence)
    found = [column for column in prompts if holds_turns(evidence.typical(column))] or prompts[:1]
    found = found or dialogue.chat_columns(evidence)
    if not found and (named := evidence.named(names.CHATS[:4])):
        # Reading such a column as turns gives the most exact message about what is wrong with it.
        found = named if evidence.settings.format == "chat" or not evidence.named(names.ANSWERS) else []
    if len(found) > 1:
        raise InputError(evidence.file, f"{' and '.join(found)} hold conversations.", f"Pick one: --prompt {found[0]}")
    if not found:
        return None
    turns, answers = evidence.typical(found[0]), evidence.named(names.ANSWERS)
    if len(answers) == 1 and holds_turns(turns) and speaker_role(turns[-1]) in ("user", "tool"):
        remarks: tuple[str, ...] = ()
        if not prompts:
            prompts, remarks = with_needed_prose(evidence, found, answers[0], asks=False, by_name_only=True)
        return dialogue.pair_shape(evidence, columns.ColumnChoice(prompts or found, answers[0], remarks=remarks))
    return dialogue.chat_shape(evidence, found[0], prompts or found)


def _pair(evidence: Evidence) -> Shape | None:
    pair = columns.guess_pair(evidence)
    return dialogue.pair_shape(evidence, pair) if pair else None


def _pasted(evidence: Evidence) -> Shape | None:
    return pasted_shape(evidence) if "variables" in evidence.columns else None


def _text(evidence: Evidence) -> Shape | None:
    settings = evidence.settings
    if name := settings.answer or settings.prompt:
        return text_shape(evidence, evidence.chosen(name, "--answer" if settings.answer else "--prompt"))
    column = evidence.first(*names.TEXTS)
    if settings.format == "text":
        column = column or (evidence.columns[0] if len(evidence.columns) == 1 else None)
        return text_shape(evidence, column) if column else None
    if column is None:
        return None
    shape = text_shape(evidence, column)
    others = [other for other in evidence.columns if other not in [*shape.columns, settings.sort_field]]
    return shape if all(map(evidence.is_bookkeeping, others)) else None


def _tree_or_chat(evidence: Evidence) -> Shape | None:
    return tree_shape(evidence) or _chat(evidence)


FORCED = {"chat": _tree_or_chat, "alpaca": _pair, "prompt-answer": _pair, "preference": _preference, "text": _text}
FORCED |= {"pasted": _pasted, "pairs": _tokens, "tokens": _tokens}


def shape_of(evidence: Evidence) -> Shape:
    settings = evidence.settings
    if (column := evidence.first("instances")) and (flat := dialogue.with_instances(evidence, column)).rows:
        return dialogue.instances_shape(shape_of(flat), column)
    if settings.prompt_template and settings.format not in ("text", "pairs", "tokens"):
        return template_shape(evidence, load_template(settings.prompt_template))
    prompts = columns.named_prompts(evidence)
    if settings.format != "auto":
        readings = [FORCED[settings.format]]
    elif settings.answer:
        readings = [_pair]
    elif prompts:
        readings = [_preference, _chat if any(holds_turns(evidence.typical(each)) for each in prompts) else _pair]
    else:
        readings = [_tokens, _preference, _tree_or_chat, _pasted, _pair, _text]
    for reading in readings:
        if shape := reading(evidence):
            return shape
    raise ambiguous(evidence, prompts, [], "" if settings.format == "auto" else f" as {settings.format}")


def _named_tagging(evidence: Evidence) -> tags.Tagging | None:
    """The tags, where the settings or the columns' names leave no other reading."""
    settings = evidence.settings
    if settings.answer and "," in settings.answer and settings.answer not in evidence.columns:
        return tags.in_flag_columns([evidence.chosen(each.strip(), "--answer") for each in settings.answer.split(",")])
    if settings.task == "tags" and not settings.answer and len(flags := tags.flag_columns(evidence)) > 1:
        return tags.in_flag_columns(flags)
    named = evidence.named(tags.TAG_NAMES)
    others = [each for each in evidence.columns if each not in named and not evidence.is_bookkeeping(each)]
    others = [each for each in others if plain_name(each) not in names.HEADINGS] or others
    is_beside_a_text = len(named) == len(others) == 1 and not holds_turns(evidence.typical(others[0]))
    is_open = settings.format == "auto" and not settings.answer and settings.detection == "full"
    if is_open and is_beside_a_text and settings.task in (None, "tags") and tags.holds_tags(evidence, named[0]):
        return tags.in_one_column(evidence, named[0])
    return None


def _with_tags(evidence: Evidence) -> Shape:
    settings = evidence.settings
    if tagging := _named_tagging(evidence):
        return tags.tags_shape(evidence, tagging, shape_of)
    shape = shape_of(evidence)
    answer = shape.trained.answer
    if answer is None or shape.name == "preference":
        return shape
    is_detected = settings.task is None and settings.detection == "full" and tags.holds_tags(evidence, answer)
    if not (is_detected or settings.task == "tags"):
        if settings.detection == "full" and settings.task in (None, "labels"):
            shape = spellings.with_one_spelling(shape, evidence, answer)
        if settings.detection == "full" and settings.task in (None, "regression"):
            shape = spellings.with_plain_numbers(shape, evidence, answer)
        return shape
    same_prompt = replace(evidence, settings=settings.replace(prompt=",".join(shape.trained.prompts) or None))
    tagged = tags.tags_shape(same_prompt, tags.in_one_column(evidence, answer), shape_of)
    return replace(tagged, remarks=shape.remarks)


def recognise(evidence: Evidence) -> Shape:
    try:
        return with_marks_read(_with_tags(evidence), evidence)
    except UnknownColumns as error:
        if evidence.settings.answer:
            raise
        if not (ratings := find_ratings(evidence)):
            if len(flags := tags.flag_columns(evidence)) < 2:
                raise
            named = ",".join(str(evidence.columns.index(each) + 1) if "," in each else each for each in flags)
            fix = f"\n{error.fix}\nTo learn the 0/1 columns as tags: --answer {shlex.quote(named)}"
            raise UnknownColumns(error.place, error.cause, fix) from None
        fix = "\nIts rows say which answer is better. To learn from that: --objective dpo"
        # Other advice would train one answer whether or not it won, or take the worse one for the prompt.
        if ratings.description.startswith("chosen") and ratings.columns[1] not in error.fix:
            fix = f"\n{error.fix}{fix}"
        raise UnknownColumns(error.place, error.cause, fix) from None


def _unused_columns(shape: Shape, evidence: Evidence) -> list[str]:
    rows = evidence.rows
    if instances := evidence.first("instances"):
        rows = [*rows, *dialogue.with_instances(evidence, instances).rows]
    used = {*shape.columns, evidence.settings.sort_field}
    return list(dict.fromkeys(column for row in rows for column in row if column not in used))


def announce(shape: Shape, evidence: Evidence, tally: Tally) -> None:
    """Record how a file is read, with every column and setting that this leaves out."""
    settings, unused = evidence.settings, _unused_columns(shape, evidence)
    more = f" and {len(unused) - MOST_NAMED:,} more" if len(unused) > MOST_NAMED else ""
    description = shape.description + (f"; not used: {', '.join(unused[:MOST_NAMED])}{more}" if unused else "")
    tally.has_unused_columns |= bool(unused)
    tally.columns = tally.columns if tally.shapes else shape.trained
    for remark in shape.remarks:
        tally.warn(remark)
    if (shape.name, description) not in tally.shapes:
        tally.shapes.append((shape.name, description))
    if shape.name == "preference":
        tally.warn(ONLY_THE_CHOSEN)
    if shape.name in ("text", "tokens", "pairs"):
        idle = {"--system": settings.system, "--template": settings.template}
        idle |= {} if shape.name == "text" else {"--prompt": settings.prompt, "--answer": settings.answer}
        for flag in (flag for flag, value in idle.items() if value is not None):
            tally.warn(f"{flag} has no effect on rows of the shape '{shape.name}'.")
    if shape.name == "template":
        others = [column for column in unused if not names.has_word(column, names.ANSWER_WORDS)]
        needed = (*names.SYSTEMS, "history")
        if lost := [each for each in others if plain_name(each) in needed or is_prose(evidence.values(each))]:
            tally.warn(f"The template has no place for {', '.join(lost)}, so that is left out.")
