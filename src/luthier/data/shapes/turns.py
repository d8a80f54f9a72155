"""The turns of OpenAI, ShareGPT, Gemini, Anthropic and Bedrock, with their weights and tool calls, in one form."""

import json
import math
import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from luthier.data.rows import BadRow, Tally, as_text, json_text, require_valid_text
from luthier.data.samples import Span, Turn
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import embedded_json, has_content
from luthier.data.shapes.values import is_false, is_true

SWITCHES = ("train", "training", "trainable", "loss", "label", "loss_mask", "step_loss_mask")
FACTORS = ("weight", "loss_weight", "loss_scale")
MASKS = ("masked",)
RANGES = ("train_detail", "training_detail")
ENDINGS = ("finish_reason", "stop_reason")
WEIGHT_KEYS = frozenset((*SWITCHES, *FACTORS, *MASKS, *ENDINGS))


def is_cut_short(reason: Any) -> bool:
    """Whether a server's reason for ending an answer is other than that the answer was done."""
    return str(reason).lower().replace("_", "") in ("length", "maxtokens", "maxoutputtokens", "contentfilter")


def weight_factor(value: Any, where: str) -> float:
    try:
        if 0 <= float(value) <= 1e6:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"{where} should be 0, 1 or another positive number, but is {value!r:.40}")


def weight_of(item: dict[str, Any], where: str) -> float:
    """The weight of a turn, or of a part of one."""
    if WEIGHT_KEYS.isdisjoint(item):
        return 1.0
    if any(is_false(item.get(key)) for key in SWITCHES) or any(is_true(item.get(key)) for key in MASKS):
        return 0.0
    if any(is_cut_short(item.get(key)) for key in ENDINGS):
        return 0.0
    factors = (weight_factor(item[key], f"{where}.{key}") for key in FACTORS if item.get(key) is not None)
    return math.prod(factors, start=1.0)


def _offset(item: Any, key: str) -> int:
    """A range's offset in the content, or -1 if it gives none."""
    whole = re.fullmatch(r"(\d{1,9})(\.0)?", str(item.get(key))) if isinstance(item, dict) else None
    return int(whole[1]) if whole else -1


def weighted_ranges(ranges: Any, content: str, where: str) -> list[Span]:
    """The content cut into parts by Axolotl's ranges, whose ends are inclusive. What no range covers is not trained."""
    spans = []
    for index, item in enumerate(ranges if isinstance(ranges, list) else [ranges]):
        first, last = (_offset(item, key) for key in ("begin_offset", "end_offset"))
        if not (0 <= first <= last and first < len(content)):
            offsets = f"a begin_offset and an end_offset within {len(content)} characters"
            raise BadRow(f"{where}[{index}] should have {offsets}")
        spans.append(Span(first, min(last + 1, len(content)), weight_of(item, f"{where}[{index}]")))
    edges = sorted({0, len(content), *(edge for span in spans for edge in span[:2])})
    return [
        Span(start, end, next((span.weight for span in reversed(spans) if span.start <= start < span.end), 0.0))
        for start, end in pairwise(edges)
    ]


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
        is_a_result = answers_a_call and turn.role == "user" and turn.content
        read += _untagged(replace(turn, role="tool") if is_a_result else turn)
    return read


def with_calls_joined(turns: list[Turn]) -> list[Turn]:
    """Join calls to the assistant's turn before them. Apart, the model would learn to stop before them."""
    joined = turns[:1]
    for turn in turns[1:]:
        earlier = joined[-1]
        has_parts_to_move = turn.parts or (earlier.parts and turn.content)
        if turn.tool_calls and (earlier.role, earlier.weight) == (turn.role, turn.weight) and not has_parts_to_move:
            joined[-1] = replace(
                earlier,
                content="\n".join(filter(None, [earlier.content, turn.content])),
                reasoning="\n".join(filter(None, [earlier.reasoning, turn.reasoning])),
                tool_calls=[*earlier.tool_calls, *turn.tool_calls],
            )
        else:
            joined.append(turn)
    return joined


TEXT_TYPES = (None, "text", "input_text", "output_text", "summary_text")
TEXT_KEYS = ("text", "value", "content")


def _part_text(part: Any, where: str, tally: Tally) -> str:
    if isinstance(part, str):
        return as_text(part, where, tally)
    if not isinstance(part, dict):
        raise BadRow(f"{where} is not text but {type(part).__name__}; only text can be trained")
    if part.keys() == {"json"}:
        return require_valid_text(json_text(part["json"]), where)
    # A picture's address may be under `value` too, so the part's type counts.
    key = first_key(part, ("text", "refusal", *(TEXT_KEYS if part.get("type") in TEXT_TYPES else ())))
    if key is None and part.get("type") == "text":
        raise BadRow(f"{where} has no text, only {', '.join(part)}; put it under the key text")
    if key is None:
        kind = str(part.get("type") or ", ".join(part))
        advice = "use a --model that sees pictures" if "image" in kind else "only text and pictures can be trained"
        raise BadRow(f"{where} is not text but {kind}; {advice}")
    tally.leave_out(name for name, value in part.items() if value and name not in (key, "type", *WEIGHT_KEYS))
    return as_text(part[key], where, tally)


def parts_text(parts: Any, where: str, tally: Tally) -> str:
    parts = parts.get("parts", [parts]) if isinstance(parts, dict) else parts
    if not isinstance(parts, list):
        return as_text(parts, where, tally)
    return "".join(_part_text(part, f"{where}[{index}]", tally) for index, part in enumerate(parts))


def is_parts(items: list[Any]) -> bool:
    """Whether a tool's result is a list of parts, and not data that happens to be a list."""
    kinds = ("text", "tool_result")
    return all(
        isinstance(item, dict) and (item.get("type") in kinds or item.keys() == {"toolResult"}) for item in items
    )


def _calls(part: dict[str, Any], where: str) -> list[dict[str, Any]] | None:
    if key := first_key(part, ("functionCall", "function_call", "toolUse")):
        return parse_calls(part[key], where)
    if part.get("type") in ("tool_use", "tool_call", "function_call"):
        key = None if "name" in part else first_key(part, (*TEXT_KEYS, "tool_call"))
        return parse_calls(part[key] if key else part, where)
    return None


def _result(part: dict[str, Any], where: str, tally: Tally) -> Turn | None:
    key = first_key(part, ("functionResponse", "function_response"))
    if key and isinstance(part[key], dict):
        response = require_valid_text(json_text(part[key].get("response")), where)
        return Turn("tool", response, extras={"name": str(part[key].get("name", ""))})
    result = part if part.get("type") == "tool_result" else part.get("toolResult")
    if not isinstance(result, dict):
        return None
    tally.leave_out(name for name in ("is_error", "status") if result.get(name) in (True, "error"))
    call = {"tool_call_id": str(result.get("tool_use_id") or result.get("toolUseId") or "")}
    return Turn("tool", parts_text(result.get("content"), where, tally), extras=call)


def _reasoning(part: dict[str, Any], where: str, tally: Tally) -> str | None:
    if isinstance(inner := part.get("reasoningContent"), dict):
        text = inner.get("reasoningText")
        return as_text(text.get("text") if isinstance(text, dict) else text, where, tally)
    if part.get("type") in ("thinking", "reasoning") or part.get("thought"):
        key = first_key(part, ("thinking", "reasoning", *TEXT_KEYS))
        return parts_text(part[key], where, tally) if key else ""
    return None


def add_parts(turn: Turn, parts: list[Any], where: str, tally: Tally) -> list[Turn]:
    """Fill `turn`, and return the tool results that some formats nest inside a user's turn."""
    results, spans = [], []
    for index, part in enumerate(parts):
        place, details = f"{where}[{index}]", part if isinstance(part, dict) else {}
        if (calls := _calls(details, place)) is not None:
            turn.tool_calls += calls
        elif result := _result(details, place, tally):
            results.append(result)
        elif (reasoning := _reasoning(details, place, tally)) is not None:
            turn.reasoning += reasoning
        else:
            start, turn.content = len(turn.content), turn.content + _part_text(part, place, tally)
            spans.append(Span(start, len(turn.content), weight_of(details, place)))
            continue
        tally.leave_out(f"{key} on a part that is not text" for key in details if key in WEIGHT_KEYS)
    if any(span.weight != 1 for span in spans):
        turn.parts = spans
    return results


ROLE_KEYS = ("role", "from", "speaker", "author")
CONTENT_KEYS = ("content", "value", "parts", "text", "message")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
EXTRA_KEYS = ("name", "tool_call_id")
SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing", "claude"),
    "tool": ("tool", "function", "observation", "ipython", "functionresponse", "toolresponse", "toolresult"),
    "call": ("functioncall", "toolcall"),
}
ROLES = {alias: role for role, aliases in SPEAKERS.items() for alias in aliases}
EXCHANGE_KEYS = (("human", "assistant"), ("user", "assistant"), ("input", "output"), ("user", "bot"))


def role_of(speaker: Any) -> str | None:
    return (ROLES.get(speaker) or ROLES.get(plain_name(speaker[:50]))) if isinstance(speaker, str) else None


def _exchange_keys(item: dict[str, Any]) -> tuple[str, str] | None:
    return next((pair for pair in EXCHANGE_KEYS if pair[0] in item and pair[1] in item), None)


def has_speaker(item: Any) -> bool:
    return isinstance(item, dict) and bool(first_key(item, ROLE_KEYS) or "parts" in item)


def speaker_role(item: Any) -> str | None:
    """The role of a turn whose speaker is a known one."""
    key = first_key(item, ROLE_KEYS) if isinstance(item, dict) else None
    return role_of(item[key]) if key else None


def holds_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and has_speaker(value[0])


def answer_as_turn(answer: Any) -> Any:
    """A table holds ShareGPT's one turn as text."""
    inner = embedded_json(answer)
    return inner if isinstance(inner, dict) and speaker_role(inner) == "assistant" else answer


def holds_exchanges(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and bool(_exchange_keys(value[0]))


def _role(item: dict[str, Any], key: str | None, where: str) -> str:
    if key is None and "parts" in item:
        return "user"
    if key is None:
        raise BadRow(f"{where} has no role")
    if not (role := role_of(item[key])):
        raise BadRow(f"{where} has the unknown speaker {item[key]!r:.40}; rename it to system, user, assistant or tool")
    return role


def _name_unused(item: dict[str, Any], used: tuple[str | None, ...], tally: Tally) -> None:
    tally.leave_out(key for key in item if key not in used and key not in WEIGHT_KEYS and has_content(item[key]))


def _without_speaker(item: dict[str, Any], where: str, tally: Tally) -> list[Turn] | None:
    """A question with its answer in one object, or a call or result as OpenAI's Responses API lists them."""
    if pair := _exchange_keys(item):
        roles = zip(("system", "user", "assistant"), ("system", *pair), strict=True)
        turns = [Turn(role, as_text(item.get(key), f"{where}.{key}", tally)) for role, key in roles]
        turns[-1].weight = weight_of(item, where)
        _name_unused(item, ("system", *pair), tally)
        return turns if turns[0].content else turns[1:]
    if item.get("type") == "function_call":
        return [Turn("assistant", "", weight_of(item, where), tool_calls=parse_calls(item, where))]
    if item.get("type") == "function_call_output":
        call = {"tool_call_id": str(item.get("call_id", ""))}
        return [Turn("tool", as_text(item.get("output"), where, tally), extras=call)]
    return None


def parse_turn(item: Any, where: str, tally: Tally) -> list[Turn]:
    if not isinstance(item, dict):
        raise BadRow(f"{where} should be an object with a role and content, but is {item!r:.40}")
    speaker = first_key(item, ROLE_KEYS)
    if speaker is None and "parts" not in item and (turns := _without_speaker(item, where, tally)):
        return turns
    role, key = _role(item, speaker, where), first_key(item, (*CONTENT_KEYS, "refusal"))
    turn, results = Turn("assistant" if role == "call" else role, "", weight_of(item, where)), []
    calls = reasoning = ranges = None
    if len(item) > 2 or key is None:  # Most turns have only a speaker and content.
        calls, reasoning = first_key(item, ("tool_calls", "function_call")), first_key(item, REASONING_KEYS)
        ranges = first_key(item, RANGES)
        turn.extras = {name: as_text(item[name], where, tally) for name in EXTRA_KEYS if item.get(name)}
        turn.tool_calls = parse_calls(item[calls] or [], f"{where}.{calls}") if calls else []
        turn.reasoning = as_text(item[reasoning], f"{where}.{reasoning}", tally) if reasoning else ""
        _name_unused(item, (speaker, key, calls, reasoning, ranges, *EXTRA_KEYS), tally)
    if key is None:
        if not (calls or reasoning or any(name in item for name in CONTENT_KEYS)):
            raise BadRow(f"{where} has no content, only {', '.join(item)}")
    elif role == "call":
        turn.tool_calls = parse_calls(item[key], f"{where}.{key}")
    elif isinstance(item[key], list) and (role != "tool" or key == "parts" or is_parts(item[key])):
        results = add_parts(turn, item[key], f"{where}.{key}", tally)
    else:
        turn.content = as_text(item[key], f"{where}.{key}", tally)
    if ranges and item[ranges]:
        turn.parts = weighted_ranges(item[ranges], turn.content, f"{where}.{ranges}")
    if turn.parts and not any(part.weight for part in turn.parts) and not turn.tool_calls:
        turn.weight = 0.0
    return results if results and turn.is_empty else [*results, turn]


def parse_turns(value: Any, column: str, tally: Tally) -> list[Turn]:
    items = embedded_json(value)
    if items is None or items == "":
        return []
    if not isinstance(items, list):
        raise BadRow(f"{column} should be a list of turns, but is {items!r:.40}")
    return [turn for index, item in enumerate(items) for turn in parse_turn(item, f"{column}[{index}]", tally)]
