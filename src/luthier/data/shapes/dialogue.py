"""Shapes that become a conversation: chats, prompts with answers, Alpaca and preferences."""

import re
from typing import Any

from luthier.data.rows import BadRow, Drop, Tally, as_text
from luthier.data.samples import Conversation, Sample, Turn
from luthier.data.shapes import columns
from luthier.data.shapes.shape import Evidence, Fields, Shape, embedded_json, field, optional_text, plain_name
from luthier.data.shapes.turns import (
    has_speaker,
    holds_exchanges,
    holds_turns,
    parse_tools,
    parse_turn,
    parse_turns,
    parts_text,
)

CHATS = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue", "turns")
CHOSEN = ("chosen", "preferred", "chosenresponse", "responsechosen", "preferredoutput", "chosenanswer")
REASONING = ("reasoning", "reasoningcontent", "thinking", "cot", "complexcot")
TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class _Surroundings:
    """The columns beside the turns: system prompt, earlier exchanges, tools and reasoning."""

    def __init__(self, evidence: Evidence, taken: list[str]) -> None:
        def first(*names: str) -> str | None:
            return next((column for column in evidence.named(names) if column not in taken), None)

        self.system, self.history = first(*columns.SYSTEMS), first("history")
        self.tools, self.reasoning = first("tools", "functions"), first(*REASONING)
        self.columns = [*taken, self.system, self.history, self.tools, self.reasoning]
        self.system_text = evidence.settings.system

    def conversation(self, turns: list[Turn], fields: Fields, tally: Tally) -> Conversation:
        if not any(turn.is_trained for turn in turns):
            marked = any(turn.role == "assistant" and not turn.weight for turn in turns)
            raise Drop("every answer is marked as not to be trained" if marked else "no answer")
        turns[-1].reasoning = turns[-1].reasoning or optional_text(fields, self.reasoning, tally)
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
        return Conversation([*systems, *history, *turns[turns[0].role == "system" :]], tools)

    def _history(self, value: Any, tally: Tally) -> list[Turn]:
        value, name = embedded_json(value) or [], str(self.history)
        if holds_turns(value) or holds_exchanges(value):
            return parse_turns(value, name, tally)
        if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            raise BadRow(f"{name} should be a list of [prompt, answer] pairs")
        roles = ("user", "assistant")
        return [
            Turn(role, as_text(text, name, tally)) for pair in value for role, text in zip(roles, pair, strict=True)
        ]


def chat_columns(evidence: Evidence) -> list[str]:
    def is_chat(column: str) -> bool:
        value = evidence.typical(column)
        return holds_turns(value) or (plain_name(column) in CHATS and holds_exchanges(value))

    others = {*CHOSEN, "rejected", "history", "nonpreferredoutput", *columns.ANSWERS}
    found = [column for column in evidence.columns if plain_name(column) not in others and is_chat(column)]
    return [column for column in found if plain_name(column) in CHATS] or found


def chat_shape(evidence: Evidence, column: str) -> Shape:
    surroundings = _Surroundings(evidence, [column])

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        return [surroundings.conversation(parse_turns(field(fields, column), column, tally), fields, tally)]

    return Shape("chat", f"conversations in {column}", surroundings.columns, convert)


def _prompt_turns(fields: Fields, prompts: list[str], tally: Tally, *, as_json: bool) -> list[Turn]:
    value = embedded_json(field(fields, prompts[0])) if as_json else field(fields, prompts[0])
    value = value["messages"] if isinstance(value, dict) and "messages" in value else value
    if holds_turns(value):
        turns = parse_turns(value, prompts[0], tally)
        for turn in turns:
            turn.weight = 0.0 if turn.role == "assistant" else turn.weight  # They are part of the prompt.
        return turns
    texts = [optional_text(fields, column, tally) for column in prompts]
    return [Turn("user", "\n\n".join(text for text in texts if text.strip()))]


def answer_text(value: Any, column: str, tally: Tally) -> str:
    if plain_name(column) in ("answers", "outputs", "responses", "completions", "targets"):
        # A plural column lists alternatives, as in SQuAD.
        value = value["text"] if isinstance(value, dict) and "text" in value else value
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            if len(set(value)) > 1:
                tally.note(f"{column} lists several answers, and only the first is trained")
            value = value[0] if value else None
    return as_text(value, column, tally)


def _exchange(prompt: list[Turn], answer: Any, column: str, tally: Tally) -> list[Turn]:
    if holds_turns(answer):
        turns = parse_turns(answer, column, tally)
        if turns[0].role != "assistant":
            return turns  # The answer column repeats the whole conversation.
    elif has_speaker(answer) and ("content" in answer or "value" in answer):
        turns = parse_turn(answer, column, tally)
    else:
        turns = [Turn("assistant", answer_text(answer, column, tally))]
    if all(turn.is_empty for turn in prompt) and not turns[0].is_empty:
        raise Drop("no prompt")
    return prompt + turns


def pair_shape(evidence: Evidence, pair: columns.Pair) -> Shape:
    surroundings = _Surroundings(evidence, [*pair.prompts, pair.answer])
    turns_as_json = holds_turns(evidence.typical(pair.prompts[0]))

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        prompt = _prompt_turns(fields, pair.prompts, tally, as_json=turns_as_json)
        answer = embedded_json(field(fields, pair.answer)) if turns_as_json else field(fields, pair.answer)
        answer = answer if holds_turns(answer) else fields[pair.answer]
        return [surroundings.conversation(_exchange(prompt, answer, pair.answer, tally), fields, tally)]

    name = "alpaca" if plain_name(pair.prompts[0]) == "instruction" else "prompt-answer"
    return Shape(name, f"prompt: {' + '.join(pair.prompts)}, answer: {pair.answer}", surroundings.columns, convert)


def with_instances(evidence: Evidence, column: str) -> Evidence:
    """The rows as they are once each of their instances is a row."""
    rows = [
        flat
        for row in evidence.rows
        if isinstance(row.get(column), list)
        for flat in _flatten(row, column, check=False)
    ]
    return Evidence(evidence.file, rows, evidence.settings, evidence.tokenize)


def _flatten(fields: Fields, column: str, *, check: bool) -> list[Fields]:
    if column not in fields:
        return [fields]
    instances = fields[column] or []
    if check and not (isinstance(instances, list) and all(isinstance(item, dict) for item in instances)):
        raise BadRow(f"{column} should be a list of objects with an input and an output")
    shared = {key: value for key, value in fields.items() if key != column}
    return [shared | instance for instance in instances if isinstance(instance, dict)]


def instances_shape(inner: Shape, column: str) -> Shape:
    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        samples: list[Sample] = []
        reasons = []
        for flat in _flatten(fields, column, check=True):
            try:
                samples += inner.convert(flat, tally)
            except Drop as drop:
                reasons.append(str(drop))
        if not samples:
            raise Drop(reasons[0] if reasons else "no answer")
        for reason in set(reasons):
            tally.note(f"One of the {column} is left out: {reason}")
        return samples

    return Shape(inner.name, f"{inner.description}; each of the {column}", [*inner.columns, column], convert)


def _transcript(text: str) -> list[Turn]:
    _, *parts = TRANSCRIPT_TURN.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [Turn(roles[speaker], said) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def preference_shape(evidence: Evidence, chosen: str) -> Shape:
    prompts = columns.named_prompts(evidence) or chat_columns(evidence)[:1] or columns.guess_prompts(evidence, [chosen])
    example = evidence.typical(chosen)
    if not (prompts or holds_turns(example) or TRANSCRIPT_TURN.match(str(example))):
        raise columns.ambiguous(evidence, [], [chosen])
    surroundings = _Surroundings(evidence, [*prompts, chosen])
    turns_as_json = bool(prompts) and holds_turns(evidence.typical(prompts[0]))

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        answer = embedded_json(field(fields, chosen)) if holds_turns(example) else field(fields, chosen)
        if isinstance(answer, str) and TRANSCRIPT_TURN.match(answer):
            turns = _transcript(as_text(answer, chosen, tally))
        else:
            prompt = _prompt_turns(fields, prompts, tally, as_json=turns_as_json) if prompts else []
            turns = _exchange(prompt, answer, chosen, tally)
        # The preference is about the last answer; the rejected conversation has the earlier ones too.
        last_prompt = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        for turn in turns[:last_prompt]:
            turn.weight = 0.0 if turn.role == "assistant" else turn.weight
        return [surroundings.conversation(turns, fields, tally)]

    description = (f"prompt: {' + '.join(prompts)}, " if prompts else "") + f"answer: {chosen}"
    return Shape("preference", description, surroundings.columns, convert)
