"""The turns of OpenAI, ShareGPT, Gemini, Anthropic and Bedrock conversations, in one form."""

from typing import Any

from luthier.data.rows import BadRow, Tally, as_text, json_text, require_valid_text
from luthier.data.samples import Span, Turn
from luthier.data.shapes.calls import first_key, parse_calls
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import embedded_json, has_content
from luthier.data.shapes.weights import RANGES, WEIGHT_KEYS, weight_of, weighted_ranges

TEXT_TYPES = (None, "text", "input_text", "output_text", "summary_text")
TEXT_KEYS = ("text", "value", "content")


def _text_key(part: dict[str, Any]) -> str | None:
    """The key of a part's text. A picture's address may be under `value` too, so the part's type counts."""
    return first_key(part, ("text", "refusal", *(TEXT_KEYS if part.get("type") in TEXT_TYPES else ())))


def _part_text(part: Any, where: str, tally: Tally) -> str:
    if isinstance(part, str):
        return as_text(part, where, tally)
    if not isinstance(part, dict):
        raise BadRow(f"{where} is not text but {type(part).__name__}; only text can be trained")
    if part.keys() == {"json"}:
        return require_valid_text(json_text(part["json"]), where)
    key = _text_key(part)
    if key is None and part.get("type") == "text":
        raise BadRow(f"{where} has no text, only {', '.join(part)}; put it under the key text")
    if key is None:
        raise BadRow(f"{where} is not text but {part.get('type') or ', '.join(part)}; only text can be trained")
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


def is_speaker(value: Any) -> bool:
    return role_of(value) is not None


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


def _exchange(item: dict[str, Any], pair: tuple[str, str], where: str, tally: Tally) -> list[Turn]:
    roles = zip(("system", "user", "assistant"), ("system", *pair), strict=True)
    turns = [Turn(role, as_text(item.get(key), f"{where}.{key}", tally)) for role, key in roles]
    turns[-1].weight = weight_of(item, where)
    _name_unused(item, ("system", *pair), tally)
    return turns if turns[0].content else turns[1:]


def _without_speaker(item: dict[str, Any], where: str, tally: Tally) -> list[Turn] | None:
    """A question with its answer in one object, or a call or result as OpenAI's Responses API lists them."""
    if pair := _exchange_keys(item):
        return _exchange(item, pair, where, tally)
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
