"""Tool calls and tool definitions, as the different formats write them, in one form."""

import json
import re
from dataclasses import replace
from typing import Any

from luthier.data.rows import BadRow, require_valid_text
from luthier.data.samples import Turn
from luthier.data.shapes.shape import embedded_json

TAGGED_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
TAGGED_RESULTS = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)


def first_key(item: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if item.get(key) is not None), None)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{where} should be a tool call with a name and arguments")
    key = first_key(function, ("arguments", "args", "input", "parameters"))
    arguments = embedded_json(function[key] or {}) if key else {}
    if isinstance(arguments, str) and arguments.strip() in ("", "null", "None"):  # As clients write "no arguments".
        arguments = {}
    if not isinstance(arguments, dict):
        raise BadRow(f"{where} has arguments that are not a JSON object: {arguments!r:.60}")
    if key is None and (unread := [name for name, value in function.items() if value and isinstance(value, dict)]):
        raise BadRow(f"{where} has {unread[0]}, but no arguments; rename it if that is what it holds")
    require_valid_text(json.dumps(call, ensure_ascii=False, default=str), where)
    id_key = first_key(call, ("call_id", "toolUseId", "id"))
    identity = {"id": call[id_key]} if id_key and call[id_key] else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def parse_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    calls = embedded_json(calls)
    return [_tool_call(embedded_json(call), where) for call in (calls if isinstance(calls, list) else [calls])]


def _definition(tool: Any, column: str) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise BadRow(f"{column} should be a list of tool definitions, but holds {tool!r:.40}")
    if isinstance(spec := tool.get("toolSpec"), dict):  # Bedrock's.
        tool = {key: value for key, value in spec.items() if key != "inputSchema"}
        schema = spec.get("inputSchema") or {}
        tool["parameters"] = schema.get("json", schema) if isinstance(schema, dict) else schema
    return tool if "function" in tool else {"type": "function", "function": tool}


def parse_tools(value: Any, column: str) -> list[dict[str, Any]]:
    items = embedded_json(value) or []
    tools = []
    for item in items if isinstance(items, list) else [items]:
        lists = ("functionDeclarations", "function_declarations", "tools")
        key = first_key(item, lists) if isinstance(item, dict) else None
        listed = item[key] if key and isinstance(item[key], list) else [embedded_json(item)]
        tools += [_definition(tool, column) for tool in listed]
    return tools


def _untagged(turn: Turn) -> list[Turn]:
    if turn.role == "tool" and turn.content.lstrip().startswith("<tool_response>"):
        results = TAGGED_RESULTS.findall(turn.content)
        if not TAGGED_RESULTS.sub("", turn.content).strip():
            return [replace(turn, content=result.strip()) for result in results]
    if turn.role == "assistant" and "<tool_call>" in turn.content and not (turn.tool_calls or turn.parts):
        text, tag, rest = turn.content.partition("<tool_call>")
        # Text between or after the calls has no place in a turn with calls, so such a turn stays as it is.
        if not TAGGED_CALLS.sub("", tag + rest).strip():
            try:
                calls = [call for each in TAGGED_CALLS.findall(tag + rest) for call in parse_calls(each, "tool_call")]
            except BadRow:
                return [turn]
            return [replace(turn, content=text.rstrip(), tool_calls=calls)]
    return [turn]


def with_tags_read(turns: list[Turn]) -> list[Turn]:
    """The turns, with calls and results that are written as Hermes's tags read as such."""
    read: list[Turn] = []
    for turn in turns:
        answers_a_call = bool(read and read[-1].tool_calls) and not TAGGED_RESULTS.sub("", turn.content).strip()
        read += _untagged(
            replace(turn, role="tool") if answers_a_call and turn.role == "user" and turn.content else turn
        )
    return read


def _goes_on(earlier: Turn, turn: Turn) -> bool:
    has_parts_to_move = turn.parts or (earlier.parts and turn.content)
    return (
        bool(turn.tool_calls) and (earlier.role, earlier.weight) == (turn.role, turn.weight) and not has_parts_to_move
    )


def with_calls_joined(turns: list[Turn]) -> list[Turn]:
    """Join calls to the assistant's turn before them. Apart, the model would learn to stop before them."""
    joined = turns[:1]
    for turn in turns[1:]:
        if _goes_on(earlier := joined[-1], turn):
            joined[-1] = replace(
                earlier,
                content="\n".join(filter(None, [earlier.content, turn.content])),
                reasoning="\n".join(filter(None, [earlier.reasoning, turn.reasoning])),
                tool_calls=[*earlier.tool_calls, *turn.tool_calls],
            )
        else:
            joined.append(turn)
    return joined
