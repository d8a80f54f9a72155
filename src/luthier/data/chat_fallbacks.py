"""Writing into a turn's text what a chat template has no place for."""

import json
from dataclasses import dataclass, replace
from typing import Any

from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Turn


@dataclass(frozen=True)
class Abilities:
    system: bool = True
    tools: bool = True
    tool_calls: bool = True
    tool_results: bool = True
    reasoning: bool = True


def _tagged(tag: str, value: Any) -> str:
    return f"<{tag}>\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n</{tag}>"


def _joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _with_tools(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    listing = _tagged("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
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
    if not abilities.tool_calls and any(turn.tool_calls for turn in turns):
        tally.note("The chat template has no place for tool calls, so they are written in <tool_call> tags")
        turns = [_calls_as_text(turn) for turn in turns]
    if not abilities.tool_results and any(turn.role == "tool" for turn in turns):
        tally.note("The chat template has no place for tool results, so they are user turns in <tool_response> tags")
        turns = _results_as_user_turns(turns)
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
