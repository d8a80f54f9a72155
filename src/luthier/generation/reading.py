"""What an answer says: its JSON fields, its tool calls, its final number."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

NUMBER = re.compile(
    r"""(?<![\w.]) (?P<minus>[-\u2212])? [$€£]?
    (?P<amount> (?:\d{1,3}(?:,\d{3})+(?!\d) | \d+) (?:\.\d+)? | \.\d+ )
    (?: (?P<exponent>[eE][-+]?\d{1,3}) (?!\w) | /(?P<divisor>[1-9]\d*) (?!\.?\d) )?""",
    re.VERBOSE,
)
ANNOUNCEMENT = re.compile(r"(?i)\banswer(?: is:?|:) *(.+?)\.?\Z")
CALL_START = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')
Fields = Counter[tuple[tuple[str, ...], str]]


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, dict) and (value or not path):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and (value or not path):
        for item in value:
            yield from _leaves(item, (*path, "[]"))
    else:
        yield path, repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def fields_of(text: str) -> Fields | None:
    """Each value with its path, in no order. `None` unless the text is a JSON object or array."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return Counter(_leaves(value))
    return None


def calls_in(text: str) -> list[tuple[str, Fields]]:
    """The name and arguments of each call that is written as JSON, whatever a template puts around it."""
    calls, end = [], 0
    while start := CALL_START.search(text, end):
        end = start.end()
        with suppress(ValueError, RecursionError):
            call, after = json.JSONDecoder().raw_decode(text, start.start())
            arguments = call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                calls.append((call["name"], Counter(_leaves(arguments))))
                end = after
    return calls


def boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds, which is how a worked solution marks its result."""
    text = re.sub(r"\\boxed +([^\s${}]+)", r"\\boxed{\1}", text.replace("\\fbox{", "\\boxed{"))
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:at].strip()
    return None


def stated_result(text: str) -> str | None:
    """The result of a worked solution, if it is boxed, follows "####" or is announced at the end."""
    if (inside := boxed(text)) is not None:
        return inside
    if "####" in text:
        return text.rpartition("####")[2].strip()
    announced = ANNOUNCEMENT.search(text[-200:].strip())
    return announced[1] if announced else None


def _without_latex(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    return text.replace("{,}", ",").replace(",\\!", ",").replace("\\$", "$")


def is_one_number(text: str) -> bool:
    return NUMBER.fullmatch(_without_latex(text).strip()) is not None


def final_number(text: str) -> Decimal | None:
    """The boxed number, the first after a "####", or else the last. 1,000 and 1000.0 are equal, as are 1/2 and .5."""
    text = _without_latex(boxed(text) or text)
    numbers = NUMBER.findall(text.partition("####")[2])[:1] or NUMBER.findall(text)[-1:]
    if not numbers:
        return None
    minus, amount, exponent, divisor = numbers[0]
    value = Decimal(("-" if minus else "") + amount.replace(",", "") + exponent)
    return value / Decimal(divisor) if divisor else value


def ends_in_number(text: str) -> bool:
    """Not in a date, a time or a code, of which the last digits would say little."""
    last_word = re.split(r"[\s=#({*]|:(?<!\d:)", text.rstrip(" \n.%)}*$"))[-1]
    return NUMBER.fullmatch(last_word.removeprefix("\\")) is not None


def field_f1(answer: str, expected: str) -> float:
    found, wanted = fields_of(answer), fields_of(expected)
    if found is None or wanted is None:
        return answer == expected
    return 2 * (found & wanted).total() / (found.total() + wanted.total()) if found or wanted else 1.0


def same_number(answer: str, expected: str) -> float:
    wanted = final_number(expected)
    return answer == expected if wanted is None else final_number(answer) == wanted
