"""The turns of OpenAI, ShareGPT, Gemini, Anthropic and Bedrock conversations, in one form."""

from typing import Any

from luthier.data.rows import BadRow, Tally, as_text
from luthier.data.samples import Turn
from luthier.data.shapes.calls import first_key, parse_calls
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.parts import add_parts, is_parts
from luthier.data.shapes.shape import embedded_json, has_content
from luthier.data.shapes.weights import RANGES, WEIGHT_KEYS, weight_of, weighted_ranges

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
