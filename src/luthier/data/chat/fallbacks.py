"""Writing into a turn's text what a chat template has no place for."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from luthier.data.rows import Tally, json_text
from luthier.data.samples import Conversation, Turn

STRICTEST_ID = re.compile("[a-zA-Z0-9]{9}")


@dataclass(frozen=True)
class Abilities:
    system: bool = True
    tools: bool = True
    tool_calls: bool = True
    several_calls: bool = True
    tool_results: bool = True
    calls_without_ids: bool = True
    """It reads neither a call's id, nor the id or name that links a result to its call."""
    any_call_id: bool = True
    reasoning: bool = True


def _tagged(tag: str, value: Any) -> str:
    return f"<{tag}>\n{value if isinstance(value, str) else json_text(value)}\n</{tag}>"


def _joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _with_tools(turns: list[Turn], tools_text: str) -> list[Turn]:
    listing = _tagged("tools", tools_text)
    if turns[0].role == "system":
        return [replace(turns[0], content=_joined(turns[0].content, listing)), *turns[1:]]
    return [Turn("system", listing), *turns]


def _calls_as_text(turn: Turn) -> Turn:
    calls = [_tagged("tool_call", call["function"]) for call in turn.tool_calls]
    return replace(turn, content=_joined(turn.content, *calls, separator="\n"), tool_calls=[])


def _reasoning_as_text(turn: Turn) -> Turn:
    return replace(turn, content=_joined(_tagged("think", turn.reasoning), turn.content), reasoning="")


def _results_as_user_turns(turns: list[Turn]) -> list[Turn]:
    rewritten: list[Turn] = []
    for previous, turn in zip([None, *turns], turns, strict=False):
        if turn.role != "tool":
            rewritten.append(turn)
        elif previous and previous.role == "tool":
            rewritten[-1].content += "\n" + _tagged("tool_response", turn.content)
        else:
            rewritten.append(Turn("user", _tagged("tool_response", turn.content)))
    return rewritten


def _call_answered_by(result: Turn, calls: list[dict[str, Any]]) -> int:
    """The index of the call that a result names, by id or by function; or else of the first."""
    identity, name = result.extras.get("tool_call_id"), result.extras.get("name")
    by_id = [at for at, call in enumerate(calls) if identity and str(call.get("id")) == identity]
    by_name = [at for at, call in enumerate(calls) if call["function"]["name"] == name]
    return next(iter(by_id + by_name), 0)


def _with_call_ids(turns: list[Turn], takes_any_id: bool, tally: Tally) -> list[Turn]:
    """Give each call an id that the template takes, and each result the id and name of its call."""
    linked, supplied = [], 0
    unanswered: list[dict[str, Any]] = []
    ids: list[Any] = []
    for turn in turns:
        if turn.tool_calls:
            unanswered, ids = list(turn.tool_calls), [call.get("id") for call in turn.tool_calls]
            for at, identity in enumerate(ids):
                if not identity or not (takes_any_id or STRICTEST_ID.fullmatch(str(identity))):
                    supplied += 1
                    ids[at] = f"call{supplied:05}"
            turn = replace(turn, tool_calls=[call | {"id": each} for call, each in zip(unanswered, ids, strict=True)])
        elif turn.role == "tool" and unanswered:
            at = _call_answered_by(turn, unanswered)
            name = unanswered.pop(at)["function"]["name"]
            turn = replace(turn, extras={"name": turn.extras.get("name") or name, "tool_call_id": ids.pop(at)})
        linked.append(turn)
    if supplied:
        tally.note("The chat template needs ids for tool calls, so they are numbered")
    return linked


def _one_call_a_turn(turns: list[Turn], tally: Tally) -> list[Turn]:
    """Several calls become a turn each, followed by its result. Without a result for each, they are written out."""
    rewritten, index = [], 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        if len(turn.tool_calls) < 2:
            rewritten.append(turn)
            continue
        results = list(takewhile(lambda each: each.role == "tool", turns[index:]))
        index += len(results)
        if len(results) != len(turn.tool_calls):
            tally.note("The chat template has no place for several calls in a turn, so they are in <tool_call> tags")
            rewritten += [_calls_as_text(turn), *_results_as_user_turns(results)]
            continue
        tally.note("The chat template has no place for several calls in a turn, so each gets a turn of its own")
        unanswered = list(turn.tool_calls)
        for number, result in enumerate(results):
            call = unanswered.pop(_call_answered_by(result, unanswered))
            said = Turn("assistant", "", turn.weight) if number else turn
            rewritten += [replace(said, tool_calls=[call]), result]
    return rewritten


def _fit_tool_use(turns: list[Turn], abilities: Abilities, tally: Tally) -> list[Turn]:
    has_calls = any(turn.tool_calls for turn in turns)
    if has_calls and not abilities.tool_calls:
        tally.note("The chat template has no place for tool calls, so they are written in <tool_call> tags")
        turns = [_calls_as_text(turn) for turn in turns]
    elif has_calls:
        turns = turns if abilities.several_calls else _one_call_a_turn(turns, tally)
        if not abilities.calls_without_ids:
            turns = _with_call_ids(turns, abilities.any_call_id, tally)
    if not abilities.tool_results and any(turn.role == "tool" for turn in turns):
        tally.note("The chat template has no place for tool results, so they are user turns in <tool_response> tags")
        turns = _results_as_user_turns(turns)
    return turns


def _system_in_user_turns(turns: list[Turn]) -> list[Turn]:
    rewritten: list[Turn] = []
    for previous, turn in zip([None, *turns], turns, strict=False):
        if previous and previous.role == "system" and turn.role in ("system", "user"):
            rewritten[-1] = replace(turn, role="user", content=_joined(rewritten[-1].content, turn.content))
        else:
            rewritten.append(replace(turn, role="user") if turn.role == "system" else turn)
    return rewritten


def fit_to_template(conversation: Conversation, abilities: Abilities, tally: Tally) -> Conversation:
    turns, tools = conversation.turns, conversation.tools
    if tools and not abilities.tools:
        tally.note("The chat template has no place for tools, so they are listed in the system turn")
        turns, tools = _with_tools(turns, conversation.tools_text), []
    turns = _fit_tool_use(turns, abilities, tally)
    if not abilities.reasoning and any(turn.reasoning for turn in turns):
        tally.note("The chat template has no place for reasoning, so it is written in <think> tags")
        turns = [_reasoning_as_text(turn) if turn.reasoning else turn for turn in turns]
    if not abilities.system and any(turn.role == "system" for turn in turns):
        tally.note("The chat template has no system turn, so the system prompt opens the user's turn")
        turns = _system_in_user_turns(turns)
    return Conversation(turns, tools)
