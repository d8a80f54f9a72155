"""Writing into a turn's text what a chat template has no place for."""

import re
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from luthier.data.rows import Tally, json_text
from luthier.data.samples import Conversation, Turn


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


def _with_tools(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    listing = _tagged("tools", "\n".join(map(json_text, tools)))
    if turns[0].role == "system":
        return [replace(turns[0], content=_joined(turns[0].content, listing)), *turns[1:]]
    return [Turn("system", listing), *turns]


def _calls_as_text(turn: Turn) -> Turn:
    calls = [_tagged("tool_call", call["function"]) for call in turn.tool_calls]
    return replace(turn, content=_joined(turn.content, *calls, separator="\n"), tool_calls=[])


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


def _with_call_ids(turns: list[Turn], *, renumber: bool) -> list[Turn]:
    """Give each call an id, and each result the id and name of its call: the one that it names, or else the next."""
    linked, numbers = [], count(1)
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    for turn in turns:
        if turn.tool_calls:
            # Nine letters and digits are what the strictest templates accept.
            calls = [
                call | {"id": call["id"] if "id" in call and not renumber else f"call{next(numbers):05}"}
                for call in turn.tool_calls
            ]
            unanswered = [(given.get("id"), call) for given, call in zip(turn.tool_calls, calls, strict=True)]
            turn = replace(turn, tool_calls=calls)
        elif turn.role == "tool" and unanswered:
            identity, name = turn.extras.get("tool_call_id"), turn.extras.get("name")
            by_id = [at for at, (given, _) in enumerate(unanswered) if identity and str(given) == identity]
            by_name = [at for at, (_, call) in enumerate(unanswered) if call["function"]["name"] == name]
            _, call = unanswered.pop(next(iter(by_id + by_name), 0))
            turn = replace(turn, extras={"name": name or call["function"]["name"], "tool_call_id": call["id"]})
        linked.append(turn)
    return linked


def _fit_tool_use(turns: list[Turn], abilities: Abilities, tally: Tally) -> list[Turn]:
    most_calls = max(len(turn.tool_calls) for turn in turns)
    as_text = most_calls > 0 and not (abilities.tool_calls and (abilities.several_calls or most_calls == 1))
    if as_text:
        what = "several calls in one turn" if abilities.tool_calls else "tool calls"
        tally.note(f"The chat template has no place for {what}, so they are written in <tool_call> tags")
        turns = [_calls_as_text(turn) for turn in turns]
    elif most_calls and not abilities.calls_without_ids:
        ids = [call.get("id") for turn in turns for call in turn.tool_calls]
        renumber = not abilities.any_call_id and any(
            each and not re.fullmatch("[a-zA-Z0-9]{9}", str(each)) for each in ids
        )
        if renumber or None in ids:
            tally.note("The chat template needs ids for tool calls, so they are numbered")
        turns = _with_call_ids(turns, renumber=renumber)
    if (as_text or not abilities.tool_results) and any(turn.role == "tool" for turn in turns):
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
        turns, tools = _with_tools(turns, tools), []
    turns = _fit_tool_use(turns, abilities, tally)
    if not abilities.reasoning and any(turn.reasoning for turn in turns):
        tally.note("The chat template has no place for reasoning, so it is written in <think> tags")
        turns = [
            replace(turn, content=_joined(_tagged("think", turn.reasoning), turn.content), reasoning="")
            if turn.reasoning
            else turn
            for turn in turns
        ]
    if not abilities.system and any(turn.role == "system" for turn in turns):
        tally.note("The chat template has no system turn, so the system prompt opens the user's turn")
        turns = _system_in_user_turns(turns)
    return Conversation(turns, tools)
