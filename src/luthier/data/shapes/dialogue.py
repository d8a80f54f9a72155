"""Shapes that become a conversation: chats, prompts with answers, Alpaca and preferences."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from luthier.data.chat.vocabulary import TextBytes
from luthier.data.rows import BadRow, Drop, Tally, TrainedColumns, as_text, json_text, prompt_parts, require_valid_text
from luthier.data.samples import Conversation, Sample, Turn
from luthier.data.shapes import columns, names
from luthier.data.shapes.advice import ambiguous
from luthier.data.shapes.leftovers import with_needed_prose
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, Fields, Shape, embedded_json, field, has_content, optional_text
from luthier.data.shapes.turns import (
    has_speaker,
    holds_exchanges,
    holds_turns,
    parse_tools,
    parse_turn,
    parse_turns,
    parts_text,
    speaker_role,
    with_calls_joined,
    with_tags_read,
)
from luthier.data.shapes.values import PRINTED_BY_PYTHON, text_in

TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
PLURALS = ("answers", "outputs", "responses", "completions", "targets")
"""Such a column lists alternatives, as in SQuAD."""
ReadTurns = Callable[[Fields, Tally], list[Turn]]


class RowExtras:
    """The columns beside the turns: system prompt, earlier exchanges, tools and reasoning."""

    def __init__(self, evidence: Evidence, taken: list[str]) -> None:
        def first(*known: str) -> str | None:
            return next((column for column in evidence.named(known) if column not in taken), None)

        self.system, self.history = first(*names.SYSTEMS), first("history")
        self.tools, self.reasoning = first(*names.TOOLS), first(*names.REASONING)
        self.taken = taken
        self.columns = [*taken, self.system, self.history, self.tools, self.reasoning]
        self.system_text, self._settings = evidence.settings.system, evidence.resolved

    @property
    def before_the_prompt(self) -> list[str]:
        return [column for column in (self.system, self.history, self.tools) if column]

    def conversation(self, turns: list[Turn], fields: Fields, tally: Tally) -> Conversation:
        """A conversation to train on."""
        if not any(turn.is_trained for turn in turns):
            marked = any(turn.role == "assistant" and not turn.weight for turn in turns)
            raise Drop("every answer is marked as not to be trained" if marked else "no answer")
        if any(turn.role == "user" and turn.is_empty for turn in turns):
            tally.note("A user's turn is empty")
        if reasoning := optional_text(fields, self.reasoning, tally):
            last = next(turn for turn in reversed(turns) if turn.role == "assistant")
            if last.reasoning not in ("", reasoning):
                tally.note(f"The answer's own reasoning is used in place of the row's {self.reasoning} field")
            last.reasoning = last.reasoning or reasoning
        return self.around(turns, fields, tally)

    def around(self, turns: list[Turn], fields: Fields, tally: Tally) -> Conversation:
        """The turns, after the row's system prompt and earlier exchanges, with its tools."""
        systems = turns[:1] if turns[0].role == "system" else []
        column_text = parts_text(fields.get(self.system), self.system, tally) if self.system else ""
        if column_text.strip() and not systems:
            systems = [Turn("system", column_text)]
        elif column_text.strip() and column_text != systems[0].content:
            tally.note(f"The row's own system turn is used in place of its {self.system} field")
        if self.system_text is not None and not systems:
            systems = [Turn("system", self.system_text)]
        elif self.system_text is not None and self.system_text != systems[0].content:
            tally.note("The row has its own system prompt, which is used in place of --system")
        history = self._history(fields.get(self.history), tally) if self.history else []
        tools = parse_tools(fields[self.tools], self.tools) if self.tools and fields.get(self.tools) else []
        tools = tools or self._tools_beside_turns(fields)
        if self._settings.are_episodes or not tools:  # An episode is shown the tools that can be run, and no others.
            tools = list(self._settings.tools or ())
        turns = [*systems, *history, *(turns[1:] if turns[0].role == "system" else turns)]
        conversation = Conversation(with_calls_joined(with_tags_read(turns)), tools)
        if tools:
            require_valid_text(conversation.tools_text, str(self.tools))
        return conversation

    def _tools_beside_turns(self, fields: Fields) -> list[dict[str, Any]]:
        """Those of a column that holds a whole request, as {"messages": [...], "tools": [...]}."""
        for column in self.taken:
            value = fields.get(column)
            if isinstance(value, str) and value[:1] == "{" and '"tools"' in value:
                value = embedded_json(value)
            if isinstance(value, dict) and value.get("tools") and holds_turns(turns_in(value)):
                return parse_tools(value["tools"], f"{column}.tools")
        return []

    def _history(self, value: Any, tally: Tally) -> list[Turn]:
        value, name = embedded_json(value) or [], str(self.history)
        if holds_turns(value) or holds_exchanges(value):
            return parse_turns(value, name, tally)
        if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            raise BadRow(f"{name} should be a list of [prompt, answer] pairs")
        return [Turn(("user", "assistant")[at], as_text(pair[at], name, tally)) for pair in value for at in (0, 1)]


def chat_columns(evidence: Evidence) -> list[str]:
    def is_chat(column: str) -> bool:
        value = evidence.typical(column)
        value = value if evidence.named(names.ANSWERS) else turns_in(value)
        return holds_turns(value) or (plain_name(column) in names.CHATS and holds_exchanges(value))

    others = {*names.CHOSEN, "rejected", "history", "nonpreferredoutput", *names.ANSWERS}
    found = [column for column in evidence.columns if plain_name(column) not in others and is_chat(column)]
    return [column for column in found if plain_name(column) in names.CHATS] or found


def _with_texts(turns: list[Turn], before: list[str], after: list[str]) -> list[Turn]:
    """The turns, with other columns' text around the first question."""
    first = next((at for at, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None:
        raise BadRow("has no user's turn for its other prompt columns to join")
    content = "\n\n".join([*before, turns[first].content, *after])
    return [*turns[:first], replace(turns[first], content=content, parts=[]), *turns[first + 1 :]]


def turns_in(value: Any) -> Any:
    """The value's turns if it plainly holds some, also as text; and otherwise the value."""
    with suppress(BadRow):
        inner: Any = embedded_json(value)
        inner = inner.get("messages", inner.get("conversations", [])) if isinstance(inner, dict) else inner
        if holds_turns(inner) and (not isinstance(value, str) or speaker_role(inner[0]) or "parts" in inner[0]):
            return inner
    return value


def prompt_reader(evidence: Evidence, prompts: list[str], labels: Mapping[str, str]) -> ReadTurns:
    """A function from a row to the turns in its prompt columns. One may hold turns, and the others join them."""
    with_turns = [column for column in prompts if holds_turns(turns_in(evidence.typical(column)))]
    main = next(iter(with_turns), None)
    # The other columns may be missing from a row, as a context often is.
    required = main or max(prompts, key=lambda each: (plain_name(each) in names.PROMPTS, len(evidence.values(each))))
    empty_cell = TextBytes.EMPTY_CELL if isinstance(evidence.vocabulary, TextBytes) else None

    def joined_texts(fields: Fields, columns: list[str], tally: Tally) -> list[str]:
        return prompt_parts([(each, optional_text(fields, each, tally)) for each in columns], labels, empty_cell)

    def read(fields: Fields, tally: Tally) -> list[Turn]:
        value = turns_in(field(fields, required))
        if not holds_turns(value):
            if main and isinstance(value, str) and value.lstrip().startswith("[{"):
                raise BadRow(f"{main} should be a list of turns, but is {value!r:.40}")
            texts = joined_texts(fields, prompts, tally)
            if texts and not has_content(value):
                tally.note(f"The row's {required} is empty, so its prompt is only the other columns")
            return [Turn("user", "\n\n".join(texts))]
        turns, at = parse_turns(value, required, tally), prompts.index(required)
        before, after = joined_texts(fields, prompts[:at], tally), joined_texts(fields, prompts[at + 1 :], tally)
        return _with_texts(turns, before, after) if before or after else turns

    return read


def as_context(turns: list[Turn]) -> list[Turn]:
    """The turns with their answers left untrained, as those inside a prompt are."""
    return [replace(turn, weight=0.0) if turn.role == "assistant" else turn for turn in turns]


def only_last_answer_trained(turns: list[Turn]) -> list[Turn]:
    last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    return as_context(turns[:last_question]) + turns[last_question:]


def chat_shape(evidence: Evidence, column: str, prompts: list[str]) -> Shape:
    """The shape of rows with a conversation. `prompts` is its column, and any that join its first question."""
    remarks: tuple[str, ...] = ()
    if not evidence.settings.prompt:
        prompts, remarks = with_needed_prose(evidence, prompts, None, asks=False, by_name_only=True)
    extras, read_turns = RowExtras(evidence, prompts), prompt_reader(evidence, prompts, {})

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        value = field(fields, column)
        joins = len(prompts) > 1 and holds_turns(turns_in(value))
        turns = read_turns(fields, tally) if joins else parse_turns(turns_in(value), column, tally)
        return [extras.conversation(turns, fields, tally)]

    return Shape("chat", f"conversations in {' + '.join(prompts)}", extras.columns, convert, remarks)


def answer_text(value: Any, column: str, tally: Tally) -> str:
    if not isinstance(value, str) and plain_name(column) in PLURALS:
        value = value["text"] if isinstance(value, dict) and "text" in value else value
        if isinstance(value, list) and all(isinstance(item, dict) and "answer_start" in item for item in value):
            value = [item.get("text") for item in value]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            if len(set(value)) > 1:
                tally.note(f"{column} lists several answers, and only the first is trained")
            value = value[0] if value else None
    return as_text(value, column, tally)


def _exchange(prompt: list[Turn], answer: Any, column: str, tally: Tally) -> list[Turn]:
    if holds_turns(answer):
        turns = parse_turns(answer, column, tally)
        if turns[0].role != "assistant":  # The answer column repeats the whole conversation.
            said = {turn.content.strip() for turn in turns}
            asked = {turn.content.strip() for turn in prompt if turn.role != "assistant" and not turn.is_empty}
            if not asked <= said:
                tally.note(f"{column} holds a whole conversation, which is used in place of the row's different prompt")
            return turns
    elif has_speaker(answer) and ("content" in answer or "value" in answer):
        turns = parse_turn(answer, column, tally)
    else:
        turns = [Turn("assistant", answer_text(answer, column, tally))]
    if all(turn.is_empty for turn in prompt) and not turns[0].is_empty:
        raise Drop("no prompt")
    return as_context(prompt) + turns


def _answer_value(value: Any, prompt_has_turns: bool) -> Any:
    """An answer's value. Text that holds turns is read as turns, unless the model may be meant to write it."""
    if not isinstance(value, str) or value.lstrip()[:1] != "[" or not holds_turns(turns := turns_in(value)):
        return value
    return turns if prompt_has_turns or all(speaker_role(turn) == "assistant" for turn in turns) else value


def _unprinted(answer: str, column: str, tally: Tally) -> Any:
    """A list of answers that pandas has saved as text. Under another name it may be what the model should say."""
    value = embedded_json(answer)
    if plain_name(column) in PLURALS:
        return value
    if value is not answer:
        tally.note(f"{column} holds a list or object as Python prints it, and is trained as it is written")
    return answer


def split_from_template(evidence: Evidence, prompt: list[Turn], answer: Any, tally: Tally) -> list[Turn] | None:
    """The turns of a prompt and its answer, if the prompt is written in the model's chat template."""
    if not (isinstance(answer, str | int | float) and len(prompt) == 1):
        return None
    said = answer if isinstance(answer, str) else json_text(answer)
    if not (turns := evidence.vocabulary.split_chat(prompt[0].content + said)):
        return None
    tally.note("The prompt is in the model's chat template already, and is split back into turns")
    return [*as_context(turns[:-1]), turns[-1]]


def pair_shape(evidence: Evidence, pair: columns.ColumnChoice) -> Shape:
    extras = RowExtras(evidence, [*pair.prompts, pair.answer])
    read_prompt = prompt_reader(evidence, pair.prompts, pair.labels)
    prompt_has_turns = any(holds_turns(evidence.typical(column)) for column in pair.prompts)
    answers_have_turns = any(map(holds_turns, evidence.values(pair.answer)))
    answers_are_data = not answers_have_turns and plain_name(pair.answer) not in PLURALS

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        prompt = read_prompt(fields, tally)
        answer = _answer_value(field(fields, pair.answer), prompt_has_turns)
        if isinstance(answer, str) and PRINTED_BY_PYTHON.match(answer):
            answer = _unprinted(answer, pair.answer, tally)
        if answer in ({}, []) and answers_are_data:
            answer = json_text(answer)  # That there is nothing to extract is an answer too.
        turns = split_from_template(evidence, prompt, answer, tally) or _exchange(prompt, answer, pair.answer, tally)
        return [extras.conversation(turns, fields, tally)]

    name = "alpaca" if "instruction" in map(plain_name, pair.prompts) else "prompt-answer"
    description = f"prompt: {' + '.join(pair.prompts)}, answer: {pair.answer}"
    trained = TrainedColumns(pair.prompts, pair.answer, dict(pair.labels), extras.before_the_prompt)
    return Shape(name, description, extras.columns, convert, pair.remarks, trained)


def with_instances(evidence: Evidence, column: str) -> Evidence:
    """The rows as they are once each of their instances is a row."""
    listing = [row for row in evidence.rows if isinstance(row.get(column), list)]
    return replace(evidence, rows=[flat for row in listing for flat in _flatten(row, column)])


def _flatten(fields: Fields, column: str) -> list[Fields]:
    shared = {key: value for key, value in fields.items() if key != column}
    return [shared | instance for instance in fields[column] or [] if isinstance(instance, dict)]


def instances_shape(inner: Shape, column: str) -> Shape:
    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        instances = fields.get(column) or []
        if not (isinstance(instances, list) and all(isinstance(item, dict) for item in instances)):
            raise BadRow(f"{column} should be a list of objects with an input and an output")
        samples: list[Sample] = []
        reasons = []
        for flat in _flatten(fields, column) if column in fields else [fields]:
            try:
                samples += inner.convert(flat, tally)
            except Drop as drop:
                reasons.append(str(drop))
        if not samples:
            raise Drop(reasons[0] if reasons else "no answer")
        for reason in set(reasons):
            tally.note(f"One of the {column} is left out: {reason}")
        return samples

    description = f"{inner.description}; each of the {column}"
    return replace(inner, description=description, columns=[*inner.columns, column], convert=convert)


def transcript_turns(text: str) -> list[Turn]:
    _, *parts = TRANSCRIPT_TURN.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [Turn(roles[speaker], said) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def preference_shape(evidence: Evidence, chosen: str) -> Shape:
    prompts = columns.named_prompts(evidence) or chat_columns(evidence)[:1] or columns.guess_prompts(evidence, [chosen])
    example = turns_in(value := evidence.typical(chosen))
    if isinstance(value, dict) and prompts and isinstance(asked := evidence.typical(prompts[0]), str):
        # An object with turns that lack the row's prompt is what the model was asked to write.
        example = example if asked.strip() in text_in(value) else value
    if not (prompts or holds_turns(example) or TRANSCRIPT_TURN.match(str(example))):
        raise ambiguous(evidence, [], [chosen])
    remarks: tuple[str, ...] = ()
    repeats_prompt = holds_turns(example) and speaker_role(example[0]) != "assistant"
    has_plain_prompt = bool(prompts) and not (holds_turns(example) and holds_turns(evidence.typical(prompts[0])))
    if has_plain_prompt and not evidence.settings.prompt and not repeats_prompt:
        prompts, remarks = with_needed_prose(evidence, prompts, chosen)
    extras = RowExtras(evidence, [*prompts, chosen])
    read_prompt = prompt_reader(evidence, prompts, {}) if prompts else None

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        answer = turns_in(embedded_json(field(fields, chosen))) if holds_turns(example) else field(fields, chosen)
        if isinstance(answer, str) and TRANSCRIPT_TURN.match(answer):
            turns = transcript_turns(as_text(answer, chosen, tally))
        else:
            prompt = read_prompt(fields, tally) if read_prompt else []
            turns = split_from_template(evidence, prompt, answer, tally) or _exchange(prompt, answer, chosen, tally)
        # The preference is about the last answer; the rejected conversation has the earlier ones too.
        return [extras.conversation(only_last_answer_trained(turns), fields, tally)]

    description = (f"prompt: {' + '.join(prompts)}, " if prompts else "") + f"answer: {chosen}"
    return Shape("preference", description, extras.columns, convert, remarks, TrainedColumns(prompts, chosen))
