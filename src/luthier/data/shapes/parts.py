"""A turn's content given as a list of parts: text, reasoning, tool calls and their results."""

from typing import Any

from luthier.data.rows import BadRow, Tally, as_text, json_text, require_valid_text
from luthier.data.samples import Span, Turn
from luthier.data.shapes.calls import first_key, parse_calls
from luthier.data.shapes.weights import WEIGHT_KEYS, weight_of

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
