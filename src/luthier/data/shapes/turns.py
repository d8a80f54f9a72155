"""The turns of OpenAI, ShareGPT, Gemini and Anthropic conversations, in one form."""

import json
from typing import Any

from luthier.data.rows import BadRow, Tally, as_text, require_valid_text
from luthier.data.samples import Turn
from luthier.data.shapes.shape import embedded_json, plain_name

ROLE_KEYS = ("role", "from", "speaker", "author")
CONTENT_KEYS = ("content", "value", "parts", "text", "message")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SWITCH_KEYS = ("train", "training", "loss", "label")
SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing", "claude"),
    "tool": ("tool", "function", "observation", "ipython", "functionresponse", "toolresponse", "toolresult"),
    "call": ("functioncall", "toolcall"),
}
ROLES = {alias: role for role, aliases in SPEAKERS.items() for alias in aliases}
EXCHANGE_KEYS = (("human", "assistant"), ("user", "assistant"), ("input", "output"), ("user", "bot"))


def _first_key(item: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if item.get(key) is not None), None)


def _exchange_keys(item: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in EXCHANGE_KEYS if pair[0] in item and pair[1] in item), None)


def has_speaker(item: Any) -> bool:
    return isinstance(item, dict) and bool(_first_key(item, ROLE_KEYS) or "parts" in item)


def holds_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and has_speaker(value[0])


def holds_exchanges(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and bool(_exchange_keys(value[0]))


def is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0", "no", "-1")


def _json_text(value: Any, where: str) -> str:
    return require_valid_text(json.dumps(value, ensure_ascii=False, default=str), where)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{where} should be a tool call with a name and arguments")
    key = _first_key(function, ("arguments", "args", "input", "parameters"))
    arguments = embedded_json(function[key] or {}) if key else {}
    if not isinstance(arguments, dict):
        raise BadRow(f"{where} has arguments that are not a JSON object: {arguments!r:.60}")
    _json_text(call, where)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    calls = embedded_json(calls)
    return [_tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]


def _part_text(part: Any, where: str, tally: Tally) -> str:
    if isinstance(part, str):
        return as_text(part, where, tally)
    key = _first_key(part, ("text", "refusal")) if isinstance(part, dict) else None
    if key is None:
        kind = part.get("type") or ", ".join(part) if isinstance(part, dict) else type(part).__name__
        raise BadRow(f"{where} is not text but {kind}; only text can be trained")
    return as_text(part[key], where, tally)


def parts_text(parts: Any, where: str, tally: Tally) -> str:
    parts = parts.get("parts", [parts]) if isinstance(parts, dict) else parts
    if not isinstance(parts, list):
        return as_text(parts, where, tally)
    return "".join(_part_text(part, f"{where}[{index}]", tally) for index, part in enumerate(parts))


def _add_parts(turn: Turn, parts: list[Any], where: str, tally: Tally) -> list[Turn]:
    """Fill `turn`, and return the tool results that some formats nest inside a user's turn."""
    results = []
    for index, part in enumerate(parts):
        place, details = f"{where}[{index}]", part if isinstance(part, dict) else {}
        if key := _first_key(details, ("functionCall", "function_call")):
            turn.tool_calls += _tool_calls(details[key], place)
        elif details.get("type") == "tool_use":
            turn.tool_calls += _tool_calls(details, place)
        elif (key := _first_key(details, ("functionResponse", "function_response"))) and isinstance(details[key], dict):
            name = {"name": str(details[key].get("name", ""))}
            results.append(Turn("tool", _json_text(details[key].get("response"), place), extras=name))
        elif details.get("type") == "tool_result":
            call = {"tool_call_id": str(details.get("tool_use_id", ""))}
            results.append(Turn("tool", parts_text(details.get("content"), place, tally), extras=call))
        elif details.get("type") in ("thinking", "reasoning") or details.get("thought"):
            turn.reasoning += as_text(details.get("thinking") or details.get("text"), place, tally)
        else:
            turn.content += _part_text(part, place, tally)
    return results


def _weight(item: dict[str, Any], where: str) -> float:
    if any(is_false(item[key]) for key in SWITCH_KEYS if key in item):
        return 0.0
    weight = item.get("weight")
    try:
        if weight is None or 0 <= float(weight) <= 1e6:
            return 1.0 if weight is None else float(weight)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"{where}.weight should be 0, 1 or another positive number, but is {weight!r:.40}")


def _role(item: dict[str, Any], where: str) -> str:
    key = _first_key(item, ROLE_KEYS)
    if key is None and "parts" in item:
        return "user"
    if key is None:
        raise BadRow(f"{where} has no role")
    role = isinstance(item[key], str) and (ROLES.get(item[key]) or ROLES.get(plain_name(item[key])))
    if not role:
        raise BadRow(f"{where} has the unknown speaker {item[key]!r:.40}; rename it to system, user, assistant or tool")
    return role


def parse_turn(item: Any, where: str, tally: Tally) -> list[Turn]:
    if not isinstance(item, dict):
        raise BadRow(f"{where} should be an object with a role and content, but is {item!r:.40}")
    if not has_speaker(item) and (pair := _exchange_keys(item)):
        roles = zip(("system", "user", "assistant"), ("system", *pair), strict=True)
        turns = [Turn(role, as_text(item.get(key), f"{where}.{key}", tally)) for role, key in roles]
        turns[-1].weight = _weight(item, where)
        return turns if turns[0].content else turns[1:]
    role, key = _role(item, where), _first_key(item, (*CONTENT_KEYS, "refusal"))
    turn = Turn("assistant" if role == "call" else role, "", _weight(item, where))
    turn.extras = {name: as_text(item[name], where, tally) for name in ("name", "tool_call_id") if item.get(name)}
    if calls := _first_key(item, ("tool_calls", "function_call")):
        turn.tool_calls = _tool_calls(item[calls] or [], f"{where}.{calls}")
    if reasoning := _first_key(item, REASONING_KEYS):
        turn.reasoning = as_text(item[reasoning], f"{where}.{reasoning}", tally)
    if key is None:
        if not (calls or reasoning or any(name in item for name in CONTENT_KEYS)):
            raise BadRow(f"{where} has no content, only {', '.join(item)}")
    elif role == "call":
        turn.tool_calls = _tool_calls(item[key], f"{where}.{key}")
    elif isinstance(item[key], list) and (role != "tool" or key == "parts" or _all_text_parts(item[key])):
        results = _add_parts(turn, item[key], f"{where}.{key}", tally)
        return results if results and turn.is_empty else [*results, turn]
    else:
        turn.content = as_text(item[key], f"{where}.{key}", tally)
    return [turn]


def _all_text_parts(parts: list[Any]) -> bool:
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


def parse_turns(value: Any, column: str, tally: Tally) -> list[Turn]:
    items = embedded_json(value)
    if items is None or items == "":
        return []
    if not isinstance(items, list):
        raise BadRow(f"{column} should be a list of turns, but is {items!r:.40}")
    return [turn for index, item in enumerate(items) for turn in parse_turn(item, f"{column}[{index}]", tally)]


def parse_tools(value: Any, column: str) -> list[dict[str, Any]]:
    items = embedded_json(value) or []
    tools = []
    for item in items if isinstance(items, list) else [items]:
        key = _first_key(item, ("functionDeclarations", "function_declarations")) if isinstance(item, dict) else None
        for tool in item[key] if key and isinstance(item[key], list) else [embedded_json(item)]:
            if not isinstance(tool, dict):
                raise BadRow(f"{column} should be a list of tool definitions, but holds {tool!r:.40}")
            tools.append(tool if "function" in tool else {"type": "function", "function": tool})
    _json_text(tools, column)
    return tools
